"""Time the partitioner and, on a GPU, an MLP with a PEFT adapter under both compile back ends."""

import statistics
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import peft
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaMLP

from linfuse._bench.report import Row
from linfuse._cli.table import format_table
from linfuse.graph import Graph, Program, Value
from linfuse.graph._backend import compile_graph

HIDDEN, INTERMEDIATE, RANK = 4096, 14336, 16
BACKENDS: dict[str, Any] = {"default_us": "inductor", "linfuse_us": compile_graph}


def stack_of_layers(nodes: int) -> Graph:
    """Three sibling layers, a gated one with an adapter, and one with a residual, over and over."""
    graph = Graph()
    x = graph.input("x", ("tokens", 64), torch.float16)

    def linear(operand: Value, n: int = 64, k: int = 64) -> Value:
        return graph.matmul(operand, graph.transpose(graph.input("w", (n, k), torch.float16)))

    while x.index < nodes:
        mixed = graph.opaque("attention", [linear(x) for _ in range(3)], x.shape, x.dtype)
        gate = graph.add(linear(mixed), linear(linear(mixed, n=8), k=8))
        x = graph.add(linear(graph.multiply(graph.activation(gate, "silu"), linear(mixed))), x)
    graph.output(x)
    return graph


def partition_row(nodes: int) -> Row:
    graph = stack_of_layers(nodes)
    seconds = statistics.median(timeit.repeat(lambda: Program(graph), number=1, repeat=5))
    return {"nodes": nodes, "partitions": len(Program(graph).partitions), "ms": 1e3 * seconds}


def gpu_us(call: Callable[[], object], calls: int) -> float:
    """The median of 9 runs, each queued behind a pause so that the host is not timed."""
    samples: list[float] = []
    for _ in range(9):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(60_000_000)
        start.record()
        for _ in range(calls):
            call()
        end.record()
        end.synchronize()
        samples.append(1e3 * start.elapsed_time(end) / calls)
    return statistics.median(samples)


def mlp_rows(float32_adapter: bool) -> Iterator[Row]:
    with torch.device("cuda"):
        base = LlamaMLP(LlamaConfig(hidden_size=HIDDEN, intermediate_size=INTERMEDIATE)).bfloat16()
    config = peft.LoraConfig(r=RANK, target_modules=".*_proj", init_lora_weights=False)
    mlp = peft.get_peft_model(base, config, autocast_adapter_dtype=float32_adapter).eval()
    for tokens in 16, 2048:
        x = torch.randn(tokens, HIDDEN, dtype=torch.bfloat16, device="cuda")
        expected = mlp(x)
        row: Row = {"adapter": "float32" if float32_adapter else "bfloat16", "tokens": tokens}
        for column, backend in BACKENDS.items():
            torch.compiler.reset()
            compiled = torch.compile(mlp, backend=backend, mode="reduce-overhead", fullgraph=True)
            for _ in range(3):  # it compiles, then captures, then replays
                error = (compiled(x) - expected).abs().max() / expected.abs().max()
                if not error < 0.03:
                    raise SystemExit(f"{column} is off by {error:.3g} of the result's range")
            row[column] = gpu_us(partial(compiled, x), 40 if tokens < 256 else 10)
        yield {**row, "speedup": row["default_us"] / row["linfuse_us"]}


@torch.no_grad()
def main() -> None:
    print(format_table([partition_row(nodes) for nodes in (10_000, 20_000, 40_000, 80_000)]))
    if torch.cuda.is_available():
        print(f"\n{torch.cuda.get_device_name()}", flush=True)
        print(format_table([row for wide in (True, False) for row in mlp_rows(wide)]))


if __name__ == "__main__":
    main()
