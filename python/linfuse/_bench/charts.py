"""The benchmark's tables as a picture."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, StrMethodFormatter

from linfuse._bench.report import Row, Tables

_OURS = "#0072b2"
_PEER = "#999999"
_LINES = {
    "us": ("linfuse", _OURS),
    "unfused_us": ("the same layer in PyTorch", "#d55e00"),
    "cublas_us": ("cuBLAS, the product alone", _PEER),
    "fp32_linear_us": ("F.linear in fp32, the product alone", _PEER),
    "int8pack_us": ("PyTorch's int8 product alone", "#009e73"),
}
_BAND_TITLES = {
    "decode": "1 to 32 tokens",
    "batch": "33 to 512 tokens",
    "prefill": "Over 512 tokens",
}
_OP_TITLES = {
    "layer_w8a16": "int8 layer with adapters",
    "layer_w8a16_between": "int8 layer after another kernel",
    "layer_w8a16_invariant": "int8 layer, batch-invariant",
    "layer_w4a16": "int4 layer with adapters",
    "layer_w8a8": "fp8 W8A8 layer with adapters",
    "layer_w8a8block": "block fp8 layer with adapters",
    "layer_bf16": "bf16 layer with adapters",
    "lora": "adapters alone",
    "w8a16": "int8 product alone",
    "w4a16": "int4 product alone",
    "mxfp4": "MXFP4 product alone",
    "nvfp4": "NVFP4 product alone",
    "nf4": "NF4 product alone",
    "dense_bf16": "bf16 product alone",
    "dense_fp16": "fp16 product alone",
    "gated_bf16": "bf16 with a gate",
    "fp8": "fp8 matmul",
    "int8": "int8 matmul",
    "w8a8": "int8 product, x quantised",
    "layer_fp16": "fp16 layer with adapters",
    "gated_fp16": "fp16 with a gate",
    "layer_w8a32": "int8 layer with adapters, fp32 x",
    "layer_fp32": "fp32 layer with adapters",
    "w8a32": "int8 product alone, fp32 x",
    "w4a32": "int4 product alone, fp32 x",
    "dense_fp32": "fp32 product alone",
}
_ON_TOP = {"unfused_us": 3, "us": 4}
_COLUMNS = 4
_MOST_TOKEN_TICKS = 6
_FLOOR = "the floor: the least time that memory and arithmetic allow"


def draw(tables: Tables, title: str, path: Path) -> None:
    figure = band_bars(tables["bands"]) if "bands" in tables else time_curves(tables["cases"])
    figure.suptitle(title, fontweight="bold")
    series = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    labels = sorted(series, key=lambda label: (label != "linfuse", label == _FLOOR))
    handles = [series[label] for label in labels]
    columns = 2 if figure.get_figwidth() > 8 else 1
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)
    figure.savefig(path, dpi=150)


def band_bars(bands: Sequence[Row]) -> Figure:
    """A panel for each band, with a pair of bars for each op."""
    ops = list(dict.fromkeys(row["op"] for row in bands))
    shown = [band for band in _BAND_TITLES if any(row["band"] == band for row in bands)]
    figure = Figure(figsize=(2.5 + 2.7 * len(shown), 1.9 + 0.5 * len(ops)), layout="constrained")
    panels = figure.subplots(1, len(shown), sharex=True, sharey=True, squeeze=False)[0]
    for axes, band in zip(panels, shown, strict=True):
        rows = [row for row in bands if row["band"] == band]
        for key, label, color, shift in (
            ("raw", "linfuse", _OURS, -0.2),
            ("best_peer", "the best other library for each case (recorded)", _PEER, 0.2),
        ):
            known = {ops.index(row["op"]) + shift: row[key] for row in rows if row[key]}
            bars = axes.barh(list(known), list(known.values()), 0.38, color=color, label=label)
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8, linestyle=":", zorder=0, label=_FLOOR)
        axes.set_title(_BAND_TITLES[band])
        axes.set_xlabel("time / floor (lower is better)")
        axes.margins(x=0.18)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(ops)), [_OP_TITLES[op] for op in ops])
    panels[0].invert_yaxis()
    return figure


def time_curves(cases: Sequence[Row]) -> Figure:
    """A panel for each op and layer, with time against tokens. All have the same axes."""
    curves = defaultdict(list)
    for row in sorted(cases, key=lambda row: row["tokens"]):
        curves[f"{_OP_TITLES[row['op']]}\n{row['op']}, {row['layer']}"].append(row)
    columns = min(len(curves), _COLUMNS)
    rows = math.ceil(len(curves) / columns)
    figure = Figure(figsize=(max(3.2 * columns, 6.4), 1.4 + 2.8 * rows), layout="constrained")
    unit, size = ("ms", 1e3) if max(row["us"] for row in cases) >= 1e3 else ("µs", 1)
    first = None
    for index, (title, points) in enumerate(curves.items()):
        axes = figure.add_subplot(rows, columns, index + 1, sharex=first, sharey=first)
        first = first or axes
        _draw_curves(axes, points)
        axes.set_title(title, fontsize=10)
        axes.yaxis.set_major_formatter(FuncFormatter(lambda us, _: f"{us / size:,g}"))
        if index % columns == 0:
            axes.set_ylabel(f"{unit} a call (lower is better)")
    return figure


def _draw_curves(axes: Axes, points: Sequence[Row]) -> None:
    for key, (label, color) in _LINES.items():
        if pairs := [(row["tokens"], row[key]) for row in points if row.get(key)]:
            tokens, times = zip(*pairs, strict=True)
            # The whole layer often lies on the product alone, which must show through.
            style = ".--" if key == "unfused_us" else ".-"
            axes.plot(tokens, times, style, color=color, label=label, zorder=_ON_TOP.get(key, 2))
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    if len(counts := {row["tokens"] for row in points}) <= _MOST_TOKEN_TICKS:
        axes.set_xticks(sorted(counts))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.minorticks_off()
    axes.set_xlabel("tokens")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
