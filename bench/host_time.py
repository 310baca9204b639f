"""Time the host's share of an eager call, on a layer so small that the device never holds it up."""

import statistics
import time
from collections.abc import Callable

import torch
from torch.nn import functional

import linfuse
from linfuse._cli.table import format_table

ROUNDS, CALLS = 100, 200
WIDTH, RANK = 64, 8


def microseconds_a_call(call: Callable[[], torch.Tensor]) -> float:
    start = time.perf_counter()
    for _ in range(CALLS):
        y = call()
    elapsed = time.perf_counter() - start
    y.cpu()  # so that the next round finds the GPU's queue empty
    return elapsed / CALLS * 1e6


def main() -> None:
    on_gpu = torch.cuda.is_available()
    torch.set_default_device("cuda" if on_gpu else "cpu")
    torch.set_default_dtype(torch.bfloat16 if on_gpu else torch.float32)
    matrix, x = torch.randn(WIDTH, WIDTH), torch.randn(1, WIDTH)
    ids = torch.zeros(1, dtype=torch.int32)
    w, pool = linfuse.pack(matrix, "int8"), linfuse.AdapterPool(WIDTH, WIDTH, device=x.device)
    pool.load(0, torch.randn(RANK, WIDTH), torch.randn(WIDTH, RANK))
    torch.set_default_device(None)  # it would send every call through Python

    calls: dict[str, Callable[[], torch.Tensor]] = {
        "F.linear": lambda: functional.linear(x, matrix),
        "linear, int8": lambda: linfuse.linear(x, w),
        "linear, int8 with an adapter": lambda: linfuse.linear(
            x, w, adapters=pool, adapter_ids=ids
        ),
    }
    with torch.no_grad():
        rounds = [[microseconds_a_call(call) for call in calls.values()] for _ in range(ROUNDS)]
    medians = map(statistics.median, zip(*rounds, strict=True))
    print(torch.cuda.get_device_name() if on_gpu else "CPU")
    print(format_table([{"call": n, "us": us} for n, us in zip(calls, medians, strict=True)]))


if __name__ == "__main__":
    main()
