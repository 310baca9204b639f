"""Check each result against fp32, then time it with cold weights beside PyTorch.

On a GPU it runs Llama-3-8B's layers against other libraries' recorded times. On the CPU it runs a
square layer. --shape and --model give it yours. With --decode-step it times a whole model with
random weights, beside Transformers and PEFT. The exit status is 1 if a result is wrong or nothing
could be timed.
"""

import argparse
import importlib.util
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from linfuse import _native
from linfuse.bench import live_comparison, peer_comparison, sweep
from linfuse.bench.cases import BANDS, OPS, ROUTINGS, Case, Layer, grid_of_cases
from linfuse.bench.report import Row, Tables, case_row, format_table
from linfuse.bench.workbench import COLD_BYTES, Workbench

_DECODE_ROWS = 32
_CPU_LAYER = Layer("4096x4096", 4096, (4096,))
_CHART_SUFFIXES = (".png", ".svg", ".pdf")
_MOST_WEIGHTS = 2**32
_DTYPES = {
    "fp16": torch.float16,
    "float16": torch.float16,
    "bf16": torch.bfloat16,
    "bfloat16": torch.bfloat16,
}
_LAYER_OPTIONS = (
    *("op", "band", "layer", "kernel", "sweep", "shape", "model"),
    *("routing", "dtype", "between", "chart"),
)
_BETWEEN_LEGEND = """\
--between: each timed call follows a small PyTorch kernel, whose own time is taken off. Recorded
peers were timed back to back, so no band is judged against its targets."""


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
    add("--layer", nargs="+", help="such as qkv, o, gate_up or down; with --sweep, or a model")
    add("--tokens", nargs="+", type=_positive, metavar="COUNT")
    add("--kernel", help="force a kernel, and skip the cases that it refuses")
    add("--no-unfused", action="store_true", help="leave out the unfused PyTorch layer")
    add("--sweep", action="store_true", help="look for cliffs, on other models' layers")
    add(
        "--decode-step",
        nargs="?",
        const="",
        metavar="MODEL",
        help=f"time a batch of --tokens rows (default: {_DECODE_ROWS}) through Llama-3-8B, or "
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
        choices=_DTYPES,
        metavar="TYPE",
        help="time the 16-bit ops in fp16 or bf16; on a GPU, with --shape, --model or --sweep",
    )
    add(
        "--between",
        action="store_true",
        help="on a GPU, keep calls from overlapping: put a small kernel between them, as a "
        "model's norms do, and take its time off",
    )
    add(
        "--cold-mib",
        type=_positive,
        default=COLD_BYTES // 2**20,
        help="how much to read before a weight is used again (default: %(default)s)",
    )
    add(
        "--json",
        type=Path,
        default=Path("linfuse-bench.json"),
        metavar="FILE",
        help="where to write the results (default: %(default)s)",
    )
    add("--chart", type=Path, metavar="FILE", help="draw them too, as PNG, SVG or PDF")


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

    print(", ".join(f"{name}: {value}" for name, value in machine.items()))
    _print_tables({**tables, "WRONG RESULTS": wrong} if wrong else tables)
    print("", *outcome.notes, f"Wrote {args.json}", sep="\n")
    if args.chart and tables.get("bands", tables["cases"]):
        from linfuse.bench import charts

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
    chosen = _choose_cases(args, device)
    if args.dtype:
        chosen = _in_type(chosen, args)
    bench = Workbench(device, args.cold_mib * 2**20, between=args.between)
    if args.sweep:
        tables, notes = sweep.run(bench, chosen, args.kernel), [sweep.LEGEND]
    elif _has_recorded_peers(args, device):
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
    rows, *others = args.tokens or [_DECODE_ROWS]
    if others:
        raise ValueError(f"bench: --tokens is {args.tokens}, expected one count for --decode-step")
    if device.type == "cpu" and not args.decode_step:
        raise ValueError("bench: Llama-3-8B needs a GPU; on the CPU, give --decode-step a MODEL")
    from linfuse.bench import decode_comparison  # Transformers takes seconds to import

    tables, wrong = decode_comparison.compare(args.decode_step or None, rows, device)
    return _Outcome(tables, wrong, [], [decode_comparison.LEGEND])


def _has_recorded_peers(args: argparse.Namespace, device: torch.device) -> bool:
    return device.type == "cuda" and not (args.sweep or args.shape or args.model)


def _all_cases(args: argparse.Namespace, device: torch.device) -> list[Case]:
    if _has_recorded_peers(args, device):
        for option in "routing", "dtype":
            if getattr(args, option):
                raise ValueError(f"bench: --{option} needs --sweep, --shape or --model on a GPU")
        return peer_comparison.cases()
    layers: list[Layer] = list(args.shape)
    if args.model:
        from linfuse.bench.model_layers import layers_of  # Transformers takes seconds to import

        layers += layers_of(args.model)
    if args.sweep:
        return grid_of_cases(
            args.op or ["layer_w8a16"],
            layers or list(sweep.LAYERS.values()),
            args.tokens or sweep.TOKENS,
            args.routing or "shuffled",
        )
    return grid_of_cases(
        args.op or live_comparison.DEFAULT_OPS[device.type],
        layers or [_CPU_LAYER],
        args.tokens or live_comparison.TOKENS[device.type],
        args.routing,
    )


def _choose_cases(args: argparse.Namespace, device: torch.device) -> list[Case]:
    cases = _all_cases(args, device)
    chosen = [
        case
        for case in cases
        if _passes(args.op, case.op.name)
        and _passes(args.band, case.band)
        and _passes(args.tokens, case.tokens)
        and _passes(args.layer, case.layer.name, *case.layer.name.rsplit(".", 1))
    ]
    if not chosen:
        ops = sorted({case.op.name for case in cases})
        names = sorted({case.layer.name for case in cases})
        counts = sorted({case.tokens for case in cases})
        raise ValueError(
            f"bench: no case passes the filters; on {device.type} the ops are {ops}, the layers "
            f"{names} and the token counts {counts}"
        )
    return chosen


def _in_type(cases: Sequence[Case], args: argparse.Namespace) -> list[Case]:
    """Leaves out the fp32 ops among the defaults, and refuses those that were asked for."""
    if wide := [name for name in args.op or () if OPS[name].dtype == torch.float32]:
        raise ValueError(f"bench: --op has {wide[0]}, which is fp32; --dtype is for 16-bit ops")
    narrow = (case for case in cases if case.op.dtype != torch.float32)
    dtype = _DTYPES[args.dtype]
    # dense_bf16 and dense_fp16 become the same op.
    return list(dict.fromkeys(replace(case, op=case.op.in_type(dtype)) for case in narrow))


def _passes(wanted: Sequence[object] | None, *values: object) -> bool:
    return wanted is None or any(value in wanted for value in values)


def _reasons(by_case: dict[Case, str]) -> list[Row]:
    return [{**case_row(case), "reason": reason} for case, reason in by_case.items()]


def _describe_machine(device: torch.device) -> dict[str, str]:
    name = (
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"CPU with {torch.get_num_threads()} threads"
    )
    return {"device": name, "torch": str(torch.__version__), **_native.build_info()}


def _print_tables(tables: Tables) -> None:
    for title, rows in tables.items():
        print(f"\n{title}:\n{format_table(rows)}" if rows else f"\n{title}: none")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _layer(text: str) -> Layer:
    if not re.fullmatch(r"[0-9]+x[0-9]+(\+[0-9]+)*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 4096x4096+1024+1024")
    k, *widths = map(_positive, re.split("[x+]", text))
    if k * sum(widths) > _MOST_WEIGHTS:
        raise argparse.ArgumentTypeError(f"{text!r} has more than 2^32 weights")
    return Layer(text, k, tuple(widths))
