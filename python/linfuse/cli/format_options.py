"""The options that `generate` and `quantize` share: those of `pack`."""

from __future__ import annotations

import argparse
from typing import Any

FORMATS = ("int8", "int4", "fp8")
_PER_CHANNEL = "channel"
# int4 needs groups to be of use. This size divides widths, such as 576 and 960, that 128 does not.
_INT4_GROUP_SIZE = 64


def add_format_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--group-size",
        type=_group_size,
        metavar="N",
        help=f"how many inputs share a scale: a multiple of 32, or `{_PER_CHANNEL}` for all "
        f"(default: {_INT4_GROUP_SIZE} for int4, otherwise {_PER_CHANNEL})",
    )
    parser.add_argument(
        "--zero-point", action="store_true", help="give int4 or int8 a zero point for each scale"
    )
    parser.add_argument(
        "--activations",
        choices=["int8", "fp8"],
        help="also quantise each token's activations, to the weights' format (W8A8)",
    )


def pack_options(args: argparse.Namespace, format: str | None) -> dict[str, Any]:
    size = args.group_size or (_INT4_GROUP_SIZE if format == "int4" else _PER_CHANNEL)
    return {
        "group_size": None if size == _PER_CHANNEL else size,
        "zero_point": args.zero_point,
        "activations": args.activations,
    }


def _group_size(text: str) -> int | str:
    if text == _PER_CHANNEL:
        return text
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"got {text!r}, expected a positive integer or `channel`")
    return int(text)
