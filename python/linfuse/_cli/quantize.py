"""Round a model's linear layers and experts, and write a checkpoint that Transformers opens."""

from __future__ import annotations

import argparse
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from linfuse._cli.format_options import add_format_options
from linfuse._formats import QUANTIZED_FORMATS
from linfuse._group_size import group_size_for


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face Hub name, or a folder")
    parser.add_argument("--format", required=True, choices=QUANTIZED_FORMATS, help="of the weights")
    add_format_options(parser)
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="a new folder")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace DIR, and all in it, if it is a checkpoint"
    )


def run(args: argparse.Namespace) -> int:
    # Transformers takes seconds to import, which --help and the other commands don't need.
    from linfuse._checkpoint.stored_layers import PackScheme
    from linfuse._hf.checkpoint.writer import write_quantized

    group_size = group_size_for(args.format, args.group_size)
    scheme = PackScheme(args.format, group_size, args.zero_point, args.activations)
    with _termination_as_interrupt():
        report = write_quantized(args.model, scheme, args.output, overwrite=args.overwrite)
    worst = max(report.layers, key=lambda name: report.layers[name].relative)
    print(f"Wrote {args.output}: {len(report.layers)} layers in {scheme}")
    print(
        f"Size: {report.bytes_after / 2**20:.1f} MiB, from {report.bytes_before / 2**20:.1f} MiB "
        f"({report.bytes_after / report.bytes_before:.0%})"
    )
    print(
        f"Error: {report.error.relative:.2%} of the weights' norm; at most "
        f"{report.layers[worst].relative:.2%}, in {worst}"
    )
    if report.has_dense_experts:
        print(
            "The experts stay unquantised, as Transformers could not open them in this format; "
            f"to quantise them, give load_model the original, with weights={args.format!r}"
        )
    if not report.has_tokenizer:
        print(f"No tokenizer was found in {args.model}; copy its files to {args.output} yourself")
    return 0


@contextmanager
def _termination_as_interrupt() -> Iterator[None]:
    """So that `kill` or a closed terminal, like Ctrl-C, lets the unfinished files be removed."""
    previous = {
        number: signal.signal(number, signal.default_int_handler)
        for number in (signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) != signal.SIG_IGN  # as under nohup
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
