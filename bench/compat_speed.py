"""Time the replacements on a GPU, with cold operands, by the method of `linfuse bench`."""

from collections.abc import Iterator

import torch

import linfuse
from linfuse._bench.cases import LLAMA_3_8B, OPS, Layer
from linfuse._bench.operands import Operands
from linfuse._bench.recorded import recorded_peers
from linfuse._bench.report import Row
from linfuse._bench.timing import GraphTimer
from linfuse._bench.workbench import COLD_BYTES
from linfuse._bench.workload import Rotation
from linfuse._cli.table import format_table
from linfuse.compat import allspark, punica

DEVICE = torch.device("cuda", 0)


def punica_row(timer: GraphTimer) -> Row:
    """The shape of Punica's own test."""
    tokens, width, slots, rank = 32, 4096, 4, 8
    operands = Operands(Layer("punica", width, (width,)), torch.float16, DEVICE, COLD_BYTES)
    a, b = (
        operands.normal(slots, 1, rank, width, terms=width),
        operands.normal(slots, 1, width, rank),
    )
    a_copies, b_copies = operands.cold_copies(a), operands.cold_copies(b)
    x, y = operands.normal(tokens, width), operands.normal(tokens, width)
    ids = torch.randint(slots, (tokens,), device=DEVICE)

    def call(i: int) -> torch.Tensor:
        punica.add_lora(y, x, a_copies[i % len(a_copies)], b_copies[i % len(b_copies)], ids, 0, 0.1)
        return y

    expected = y + 0.1 * (b[ids, 0].float() @ (a[ids, 0].float() @ x.float()[..., None]))[..., 0]
    check(call(0), expected)
    return {"tokens": tokens, "us": timer(Rotation(call, len(a_copies)), False).median_us}


def allspark_rows(timer: GraphTimer, layer: Layer) -> Iterator[Row]:
    operands = Operands(layer, torch.bfloat16, DEVICE, COLD_BYTES)
    codes, scales = operands.quantized("int8")
    stored = (codes.T.int() + 128).to(torch.uint8)
    packed, row, _ = allspark.allspark_repack_weight(stored, scales.T.bfloat16())
    copies = [(copy, row.clone()) for copy in operands.cold_copies(packed)]
    weights = operands.weights(OPS["w8a16"], None)
    for tokens in 1, 32, 256, 2048:
        x = operands.normal(tokens, layer.k)

        def through_compat(i: int, x: torch.Tensor = x) -> torch.Tensor:
            weight, scale = copies[i % len(copies)]
            options = layer.n, -1, 0, 0, 0, False, True
            return allspark.allspark_w8a16_gemm(x, weight, scale, None, *options)

        def direct(i: int, x: torch.Tensor = x) -> torch.Tensor:
            return linfuse.linear(x, weights[i % len(weights)])

        check(through_compat(0), direct(0))
        ours, other = (
            timer(Rotation(call, len(copies)), tokens > 256).median_us
            for call in (through_compat, direct)
        )
        yield {"layer": layer.name, "tokens": tokens, **compared(ours, "linear_us", other)}


def matmul_row(timer: GraphTimer, layer: Layer, tokens: int) -> Row:
    operands = Operands(layer, torch.float16, DEVICE, COLD_BYTES)
    x, matrices = operands.normal(tokens, layer.k), operands.matrices
    calls = [
        lambda i: linfuse.matmul(x, matrices[i % len(matrices)].T),
        lambda i: torch.matmul(x, matrices[i % len(matrices)].T),
    ]
    check(calls[0](0), x.float() @ matrices[0].float().T)
    ours, other = (timer(Rotation(call, len(matrices)), tokens > 256).median_us for call in calls)
    return {"tokens": tokens, "k": layer.k, "n": layer.n, **compared(ours, "cublas_us", other)}


def compared(us: float, name: str, other_us: float) -> Row:
    return {"us": us, name: other_us, "ratio": us / other_us}


def check(actual: torch.Tensor, expected: torch.Tensor) -> None:
    torch.testing.assert_close(actual.float(), expected.float(), rtol=2e-2, atol=2e-2)


def main() -> None:
    timer = GraphTimer(DEVICE)
    dense = [case for case in recorded_peers() if case.op.name == "dense_fp16"]
    tables = {
        "compat.punica": [punica_row(timer)],
        "compat.allspark": [
            r for layer in LLAMA_3_8B.values() for r in allspark_rows(timer, layer)
        ],
        "matmul in float16": [matmul_row(timer, case.layer, case.tokens) for case in dense],
    }
    print(torch.cuda.get_device_name(DEVICE))
    for title, rows in tables.items():
        print(f"\n{title}:\n{format_table(rows)}")


if __name__ == "__main__":
    main()
