"""The `linfuse` command."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Container, Sequence
from typing import NoReturn

from linfuse import __version__

__all__ = ["main"]

_COMMANDS = {
    "generate": "answer prompts in one batch, each with its own LoRA adapter",
    "quantize": "write a quantised checkpoint that Transformers opens too",
    "inspect": "show an adapter's ranks, modules and size, and whether it fits a model",
    "bench": "check and time the kernels beside PyTorch",
    "info": "show the build, the devices and the kernels",
}
_FAILED = 1
_BAD_USAGE = 2
_INTERRUPTED = 130


class _OneLineErrorParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_BAD_USAGE, f"linfuse: error: {message} (see `{self.prog} --help`)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    words = sys.argv[1:] if argv is None else argv
    try:
        args = _parser(words[:1]).parse_args(words)
        status: int = args.run_command(args)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        if os.environ.get("LINFUSE_TRACEBACK"):
            raise
        message = " ".join(str(error).split()) or type(error).__name__
        print(f"linfuse: error: {message}", file=sys.stderr)
        return _FAILED
    return status


def _parser(wanted: Container[str] = _COMMANDS) -> argparse.ArgumentParser:
    """Only the `wanted` commands get their options, as their modules import PyTorch."""
    parser = _OneLineErrorParser(
        prog="linfuse",
        description="Quantised linear layers with a LoRA adapter for each token, in one call.",
        epilog="Set LINFUSE_TRACEBACK=1 to see where an error came from.",
    )
    parser.add_argument("--version", action="version", version=f"linfuse {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary)
        if name in wanted:
            module = importlib.import_module(f"linfuse._cli.{name}")
            command.description = module.__doc__
            module.add_arguments(command)
            command.set_defaults(run_command=module.run)
    return parser
