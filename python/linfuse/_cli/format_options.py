"""The options that `generate` and `quantize` share: how weights are quantised."""

from __future__ import annotations

import argparse
from typing import Any

from linfuse._formats import ACTIVATION_FORMATS, FORMATS
from linfuse._group_size import DEFAULT_GROUP_SIZE, GROUPED_FORMATS, PER_CHANNEL


def add_format_options(parser: argparse.ArgumentParser) -> None:
    grouped = " or ".join(GROUPED_FORMATS)
    asymmetric = " or ".join(sorted(name for name, info in FORMATS.items() if info.zero_points))
    parser.add_argument(
        "--group-size",
        type=_group_size,
        metavar="N",
        help=f"how many inputs share a scale: a multiple of 32, or `{PER_CHANNEL}` for all "
        f"(default: {DEFAULT_GROUP_SIZE} for {grouped}, a 4-bit float's own, "
        f"otherwise {PER_CHANNEL})",
    )
    parser.add_argument(
        "--zero-point", action="store_true", help=f"give {asymmetric} a zero point for each scale"
    )
    parser.add_argument(
        "--activations",
        choices=ACTIVATION_FORMATS,
        help="also quantise each token's activations, to the weights' format (W8A8)",
    )


def format_options(args: argparse.Namespace) -> dict[str, Any]:
    """As arguments of `load_model`."""
    return {
        "group_size": args.group_size,
        "zero_point": args.zero_point,
        "activations": args.activations,
    }


def _group_size(text: str) -> int | str:
    if text == PER_CHANNEL:
        return text
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"got {text!r}, expected a positive integer or `channel`")
    return int(text)
