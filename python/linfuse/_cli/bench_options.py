"""The options of `linfuse bench`."""

import argparse
import re
from pathlib import Path

from linfuse._bench.cases import BANDS, OPS, ROUTINGS, Layer
from linfuse._bench.operands import MOST_COPIES
from linfuse._bench.workbench import COLD_BYTES
from linfuse._cli.argument_types import dtype_name, positive_integer

DECODE_ROWS = 32
_MOST_WEIGHTS = 2**32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add(
        "--shape",
        nargs="+",
        type=_layer,
        default=[],
        metavar="KxN",
        help="your own layers, such as 4096x11008, or 4096x4096+1024+1024 for one in slices",
    )
    add("--model", help="the layers of this folder or Hub name, of which it reads only the config")
    add("--op", nargs="+", choices=OPS, metavar="OP", help=f"any of {', '.join(OPS)}")
    add("--band", nargs="+", choices=BANDS, help="up to 32 tokens, up to 512, or more")
    add(
        "--layer",
        nargs="+",
        help="such as qkv, o, gate_up or down; with --sweep, also a model, such as qwen2.5-7b",
    )
    add(
        "--tokens",
        nargs="+",
        type=positive_integer,
        metavar="COUNT",
        help="the batch sizes to time",
    )
    add("--kernel", help="force a kernel, and skip the cases that it refuses")
    add("--no-unfused", action="store_true", help="leave out the unfused PyTorch layer")
    add("--sweep", action="store_true", help="look for cliffs, on other models' layers")
    add(
        "--decode-step",
        nargs="?",
        const="",
        metavar="MODEL",
        help=f"time a batch of --tokens rows (default: {DECODE_ROWS}) through Llama-3-8B, or "
        "through a model with the config of this folder or Hub name",
    )
    add(
        "--routing",
        choices=ROUTINGS,
        help="the adapter ids (default: shuffled up to 256 tokens, and "
        "in runs above; with --sweep, shuffled)",
    )
    add(
        "--dtype",
        type=dtype_name,
        choices=["fp16", "bf16"],
        help="time the 16-bit ops in this type; on a GPU, only with --shape, --model or --sweep",
    )
    add(
        "--between",
        action="store_true",
        help="on a GPU, keep calls from overlapping: put a small kernel between them, as a "
        "model's norms do, and take its time off",
    )
    add(
        "--cold-mib",
        type=positive_integer,
        default=COLD_BYTES // 2**20,
        metavar="MIB",
        help=f"how much to read before a weight is used again, in at most {MOST_COPIES} copies "
        "of it (default: %(default)s)",
    )
    add(
        "--json",
        type=Path,
        default=Path("linfuse-bench.json"),
        metavar="FILE",
        help="where to write the results (default: %(default)s)",
    )
    add("--chart", type=Path, metavar="FILE", help="draw them too, as PNG, SVG or PDF")


def _layer(text: str) -> Layer:
    if not re.fullmatch(r"[0-9]+x[0-9]+(\+[0-9]+)*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 4096x4096+1024+1024")
    k, *widths = map(positive_integer, re.split("[x+]", text))
    if k * sum(widths) > _MOST_WEIGHTS:
        raise argparse.ArgumentTypeError(f"{text!r} has more than 2^32 weights")
    return Layer(text, k, tuple(widths))
