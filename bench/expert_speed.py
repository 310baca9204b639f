"""Times `linfuse.moe` on the expert blocks of Qwen3-30B-A3B and GPT-OSS-20B.

Each result is first checked against fp32. A call has its own uniform routing, and calls take turns
with two copies of the weights and adapters. On a GPU they are replayed from a CUDA graph. Floors,
peers and targets were recorded on an H100 80GB HBM3. A band's figure is the geometric mean of
time / floor.
"""

import argparse
import csv
import itertools
import math
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch
from experts.block import FORMATS, SLOTS, Block, Shape

from linfuse import _native
from linfuse._bench.cases import band_of
from linfuse._bench.timing import GraphTimer, WallTimer, least_calls
from linfuse._cli.table import format_table

Row = dict[str, Any]

# A card slows down under a longer load.
_GRAPH_US = 3500
_LEAST_CALLS = 4


def _recorded(name: str) -> list[dict[str, str]]:
    with (Path(__file__).parent / "experts" / name).open(newline="") as file:
        return list(csv.DictReader(file))


def _cases(args: argparse.Namespace) -> list[Row]:
    if args.shape:
        return [
            {"op": f"moe_{'lora_' * lora}{format}", "model": "yours", "shape": Shape(*args.shape)}
            | {"tokens": tokens, "adapters": lora * min(tokens, SLOTS)}
            for format in args.format
            for lora in (False, True)
            for tokens in args.tokens or (1, 32, 512)
        ]
    cases: list[Row] = [
        {
            "op": row["op"],
            "model": row["model"],
            "shape": Shape(*(int(row[name]) for name in ("hidden", "width", "experts", "top_k"))),
            **{name: int(row[name]) for name in ("tokens", "adapters")},
            **{name: float(row[name]) for name in ("floor_us", "best_us")},
        }
        for row in _recorded("h100_peers.csv")
    ]
    chosen = [
        case
        for case in cases
        if _format_of(case) in args.format and case["tokens"] in (args.tokens or [case["tokens"]])
    ]
    return sorted(chosen, key=lambda case: (case["model"], _format_of(case)))


def _format_of(case: Row) -> str:
    return str(case["op"]).rpartition("_")[2]


def _measure(cases: list[Row], device: torch.device) -> None:
    for shape, of_shape in itertools.groupby(cases, lambda case: case.pop("shape")):
        block = Block(shape, device)
        for format, of_format in itertools.groupby(of_shape, _format_of):
            block.use(format)
            for case in of_format:
                large = case["tokens"] > 256
                fitting = math.ceil(_GRAPH_US / case.get("floor_us", 1))
                calls = max(min(fitting, least_calls(large)), _LEAST_CALLS)
                rotation = block.checked_calls(case["tokens"], case["adapters"], calls)
                timer = GraphTimer(device, calls) if device.type == "cuda" else WallTimer()
                case["us"] = timer(rotation, large).median_us


def _bands(cases: list[Row]) -> list[Row]:
    rows = []
    for target in _recorded("h100_targets.csv"):
        ratios = [
            case["us"] / case["floor_us"]
            for case in cases
            if (case["op"], band_of(case["tokens"])) == (target["op"], target["band"])
        ]
        if ratios:
            rows.append(target | {"cases": len(ratios), "raw": geometric_mean(ratios)})
    return rows


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    parser.add_argument("--format", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--tokens", nargs="+", type=int, metavar="COUNT")
    parser.add_argument(
        "--shape", nargs=4, type=int, metavar=("H", "I", "E", "TOP_K"), help="your own block"
    )
    args = parser.parse_args(arguments)
    device = _native.resolve_device("expert_speed", args.device or _native.default_device())
    if not (cases := _cases(args)):
        parser.error("no recorded case has that format and token count; give --shape")
    _measure(cases, device)
    print(format_table(cases))
    if not args.shape and (bands := _bands(cases)):
        print(f"\n{format_table(bands)}")


if __name__ == "__main__":
    main()
