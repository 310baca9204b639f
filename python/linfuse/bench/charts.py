"""The benchmark's tables as a picture."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from linfuse.bench.report import Row, Tables

_OURS = "#0072b2"
_PEER = "#999999"
_LINES = {
    "us": ("linfuse", _OURS),
    "unfused_us": ("the same layer in PyTorch", "#d55e00"),
    "cublas_us": ("cuBLAS, the product alone", _PEER),
    "fp32_linear_us": ("F.linear in fp32, the product alone", _PEER),
    "int8pack_us": ("PyTorch's int8 product alone", "#009e73"),
}
_BAND_TITLES = {"decode": "1 to 32 tokens", "batch": "33 to 512 tokens", "prefill": "More tokens"}
_OP_TITLES = {
    "layer_w8a16": "int8 layer with adapters",
    "layer_bf16": "bf16 layer with adapters",
    "lora": "adapters alone",
    "w8a16": "int8 product alone",
    "w4a16": "int4 product alone",
    "dense_bf16": "bf16 product alone",
    "dense_fp16": "fp16 product alone",
    "gated_bf16": "bf16 with a gate",
    "fp8": "fp8 matmul",
    "int8": "int8 matmul",
}
_COLUMNS = 4


def draw(tables: Tables, title: str, path: Path) -> None:
    figure = band_bars(tables["bands"]) if "bands" in tables else time_curves(tables["cases"])
    figure.suptitle(title, fontweight="bold")
    series = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(series.values(), series, loc="outside lower center", ncols=2, frameon=False)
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
            places = [ops.index(row["op"]) + shift for row in rows]
            bars = axes.barh(places, [row[key] for row in rows], 0.38, color=color, label=label)
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8, linestyle=":", zorder=0)
        axes.set_title(_BAND_TITLES[band])
        axes.set_xlabel("time / floor (lower is better)")
        axes.margins(x=0.18)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(ops)), [_OP_TITLES.get(op, op) for op in ops])
    panels[0].invert_yaxis()
    return figure


def time_curves(cases: Sequence[Row]) -> Figure:
    """A panel for each op and layer, with time against tokens."""
    curves = defaultdict(list)
    for row in sorted(cases, key=lambda row: row["tokens"]):
        curves[f"{row['op']}, {row['layer']}"].append(row)
    columns = min(len(curves), _COLUMNS)
    rows = math.ceil(len(curves) / columns)
    figure = Figure(figsize=(max(3.2 * columns, 6.4), 1.2 + 2.6 * rows), layout="constrained")
    for index, (title, points) in enumerate(curves.items(), start=1):
        _draw_curves(figure.add_subplot(rows, columns, index, title=title), points)
    return figure


def _draw_curves(axes: Axes, points: Sequence[Row]) -> None:
    for key, (label, color) in _LINES.items():
        if pairs := [(row["tokens"], row[key]) for row in points if row.get(key)]:
            tokens, times = zip(*pairs, strict=True)
            axes.plot(tokens, times, ".-", color=color, label=label, zorder=3 + (key == "us"))
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axis.set_minor_formatter(NullFormatter())
    axes.set(xlabel="tokens", ylabel="µs a call")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
