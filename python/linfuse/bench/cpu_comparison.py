"""A square layer on the CPU, beside PyTorch's fp32 product and its int8 one."""

from collections.abc import Sequence

from linfuse.bench.cases import OPS, Case, Layer
from linfuse.bench.report import Tables, measurement_row
from linfuse.bench.workbench import Workbench

TOKENS = (1, 4, 16, 64, 256)

LEGEND = """\
fp32_linear: F.linear alone, in fp32. int8pack: torch._weight_int8pack_mm alone, in the op's type.
unfused: the layer in plain PyTorch, with unquantised weights. vs_*: that time / linfuse's."""

_OPS = ("w8a32", "w4a32", "dense_fp32", "w8a16", "w4a16", "dense_bf16", "layer_w8a32", "layer_fp32")


def cases(size: int, token_counts: Sequence[int]) -> list[Case]:
    layer = Layer(f"{size}x{size}", size, (size,))
    return [
        Case(op, layer, tokens, min(tokens, 8), 16) if op.adapted else Case(op, layer, tokens)
        for tokens in token_counts
        for op in (OPS[name] for name in _OPS)
    ]


def compare(bench: Workbench, chosen: Sequence[Case], kernel: str | None, unfused: bool) -> Tables:
    rows = []
    for measurement in bench.measure_all(chosen, kernel):
        case, us = measurement.case, measurement.timing.median_us
        fp32_us = bench.base_product_us(Case(OPS["dense_fp32"], case.layer, case.tokens))
        int8pack_us = bench.int8pack_us(case) if case.op.format == "int8" else None
        rows.append(
            measurement_row(
                measurement,
                fp32_linear_us=fp32_us,
                vs_fp32_linear=fp32_us / us,
                int8pack_us=int8pack_us,
                vs_int8pack=int8pack_us and int8pack_us / us,
                unfused_us=bench.unfused_us(case) if unfused and case.adapters else None,
            )
        )
    return {"cases": sorted(rows, key=lambda row: _OPS.index(row["op"]))}
