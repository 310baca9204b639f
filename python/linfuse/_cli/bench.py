"""Check each result against fp32, then time it with cold weights beside PyTorch.

On a GPU it runs Llama-3-8B's layers against other libraries' recorded times. On the CPU it runs a
square layer. --shape and --model give it yours. With --decode-step it times a whole model with
random weights, beside Transformers and PEFT. The exit status is 1 if a result is wrong or nothing
could be timed.
"""

import argparse
import importlib.util
import json
import textwrap
from dataclasses import dataclass
from pathlib import Path

import torch

from linfuse import _native
from linfuse._bench import live_comparison, peer_comparison, sweep
from linfuse._bench.cases import Case
from linfuse._bench.report import Row, Tables, case_row, printed_row
from linfuse._bench.workbench import Workbench
from linfuse._cli.bench_cases import choose_cases, has_recorded_peers
from linfuse._cli.bench_options import DECODE_ROWS, add_arguments
from linfuse._cli.table import format_table

__all__ = ["add_arguments", "run"]

_WIDTH = 100
_CHART_SUFFIXES = (".png", ".svg", ".pdf")
_LAYER_OPTIONS = (
    *("op", "band", "layer", "kernel", "sweep", "shape", "model"),
    *("routing", "dtype", "between", "chart"),
)
_BETWEEN_LEGEND = """\
--between: each timed call follows a small PyTorch kernel, whose own time is taken off. Recorded
peers were timed back to back, so no band is judged against its targets."""


def run(args: argparse.Namespace) -> int:
    device = _native.resolve_device("bench", args.device or _native.default_device())
    _check_destination("--json", args.json)
    if args.chart:
        _check_chart(args.chart)
    measure = _measure_kernels if args.decode_step is None else _measure_decode_step
    outcome = measure(args, device)
    tables, wrong, machine = outcome.tables, outcome.wrong, _describe_machine(device)
    results = {"machine": machine, "between": args.between, **tables}
    results |= {"wrong": wrong, "skipped": outcome.skipped}
    args.json.write_text(json.dumps(results, indent=1) + "\n")

    print(textwrap.fill(", ".join(f"{name}: {value}" for name, value in machine.items()), _WIDTH))
    _print_tables({**tables, "WRONG RESULTS": wrong} if wrong else tables)
    print("", *outcome.notes, f"Wrote {args.json}", sep="\n")
    if args.chart and tables.get("bands", tables["cases"]):
        from linfuse._bench import charts

        title = [
            "linfuse",
            machine["device"],
            args.dtype,
            args.between and "a kernel between calls",
        ]
        charts.draw(tables, ", ".join(filter(None, title)), args.chart)
        print(f"Drew {args.chart}")
    return 0 if tables["cases"] and not wrong else 1


def _check_destination(option: str, path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"bench: {option} is {path}, expected a file in an existing folder")


def _check_chart(path: Path) -> None:
    _check_destination("--chart", path)
    if path.suffix.lower() not in _CHART_SUFFIXES:
        raise ValueError(f"bench: --chart is {path}, expected a name ending in {_CHART_SUFFIXES}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("bench: --chart needs Matplotlib; run `pip install matplotlib`")


@dataclass(frozen=True)
class _Outcome:
    tables: Tables
    wrong: list[Row]
    skipped: list[Row]
    notes: list[str]


def _measure_kernels(args: argparse.Namespace, device: torch.device) -> _Outcome:
    chosen = choose_cases(args, device)
    bench = Workbench(device, args.cold_mib * 2**20, between=args.between)
    if args.sweep:
        tables, notes = sweep.run(bench, chosen, args.kernel), [sweep.LEGEND]
    elif has_recorded_peers(args, device):
        tables = peer_comparison.compare(bench, chosen, args.kernel, not args.no_unfused)
        notes = [peer_comparison.LEGEND]
    else:
        tables = live_comparison.compare(bench, chosen, args.kernel, not args.no_unfused)
        notes = [live_comparison.legend(device)]
    if args.dtype:
        notes.append(f"--dtype: every op's 16-bit values are {args.dtype}.")
    if args.between:
        notes.append(_BETWEEN_LEGEND)
    if device.type == "cuda" and not peer_comparison.is_recorded_card(device):
        notes.append(
            "Floors, peers and targets are for an H100 80GB HBM3, and do not apply to this card."
        )
    if bench.refusals:
        notes.append(f"{args.kernel} refused {len(bench.refusals)} of {len(chosen)} cases.")
    return _Outcome(tables, _reasons(bench.failures), _reasons(bench.refusals), notes)


def _measure_decode_step(args: argparse.Namespace, device: torch.device) -> _Outcome:
    for option in _LAYER_OPTIONS:
        if getattr(args, option):
            raise ValueError(f"bench: --{option} is for single layers, so not with --decode-step")
    rows, *others = args.tokens or [DECODE_ROWS]
    if others:
        raise ValueError(f"bench: --tokens is {args.tokens}, expected one count for --decode-step")
    if device.type == "cpu" and not args.decode_step:
        raise ValueError("bench: Llama-3-8B needs a GPU; on the CPU, give --decode-step a MODEL")
    from linfuse._bench import decode_comparison  # Transformers takes seconds to import

    tables, wrong = decode_comparison.compare(args.decode_step or None, rows, device)
    return _Outcome(tables, wrong, [], [decode_comparison.LEGEND])


def _reasons(by_case: dict[Case, str]) -> list[Row]:
    return [{**case_row(case), "reason": reason} for case, reason in by_case.items()]


def _describe_machine(device: torch.device) -> dict[str, str]:
    threads = torch.get_num_threads()
    cpu = f"CPU with {threads} thread{'s' * (threads > 1)}"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu
    return {"device": name, "torch": str(torch.__version__), **_native.build_info()}


def _print_tables(tables: Tables) -> None:
    for title, rows in tables.items():
        shown = list(map(printed_row, rows))
        print(f"\n{title}:\n{format_table(shown)}" if rows else f"\n{title}: none")
