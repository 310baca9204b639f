"""Any layers, beside what PyTorch takes for them in the same run."""

from collections.abc import Sequence

import torch

from linfuse._bench.cases import OPS, Case
from linfuse._bench.report import Row, Tables, measurement_row
from linfuse._bench.workbench import Workbench

TOKENS = {"cpu": (1, 4, 16, 64, 256), "cuda": (1, 8, 32, 128, 512, 2048)}
DEFAULT_OPS = {
    "cpu": ("w8a32", "w4a32", "dense_fp32", "w8a16", "w4a16", "w8a8", "dense_bf16", "layer_w8a32"),
    "cuda": ("layer_w8a16", "layer_bf16", "w8a16"),
}

_UNFUSED = "unfused: the layer in plain PyTorch, with unquantised weights."
_LEGENDS = {
    "cpu": f"""\
vs_fp32: the time of F.linear alone, in fp32, over linfuse's. vs_int8: the same for
torch._weight_int8pack_mm, in the op's type. read: one pass over as many bytes as the weight has.
{_UNFUSED}""",
    "cuda": f"""\
cublas: F.linear alone, with 16-bit weights. vs_cublas: that time / linfuse's.
over_floor: against an H100's floor. {_UNFUSED}""",
}


def legend(device: torch.device) -> str:
    return _LEGENDS[device.type]


def compare(bench: Workbench, chosen: Sequence[Case], kernel: str | None, unfused: bool) -> Tables:
    baselines = _cpu_baselines if bench.device.type == "cpu" else _gpu_baselines
    rows = []
    for measurement in bench.measure_all(chosen, kernel):
        case = measurement.case
        figures = baselines(bench, case, measurement.timing.median_us)
        unfused_us = bench.unfused_us(case) if unfused and case.adapters else None
        rows.append(measurement_row(measurement, **figures, unfused_us=unfused_us))
    return {"cases": rows}


def _cpu_baselines(bench: Workbench, case: Case, us: float) -> Row:
    fp32_us = bench.base_product_us(Case(OPS["dense_fp32"], case.layer, case.tokens))
    # PyTorch's kernel crashes on some other lengths.
    takes_int8 = case.op.format == "int8" and case.layer.k % 16 == 0
    int8pack_us = bench.int8pack_us(case) if takes_int8 else None
    return {
        "read_us": bench.read_us(case) if case.tokens == 1 and case.op.format else None,
        "fp32_linear_us": fp32_us,
        "vs_fp32_linear": fp32_us / us,
        "int8pack_us": int8pack_us,
        "vs_int8pack": int8pack_us and int8pack_us / us,
    }


def _gpu_baselines(bench: Workbench, case: Case, us: float) -> Row:
    cublas_us = bench.base_product_us(case)
    return {"over_floor": us / case.floor_us, "cublas_us": cublas_us, "vs_cublas": cublas_us / us}
