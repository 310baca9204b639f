"""Draws the mixed decode steps that serving_speed.py measured."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from serving.workload import MODELS, SCHEMES

# Each bar is the quickest of its back ends that was measured.
_BARS = {
    "stock vLLM": (("stock",), "#999999"),
    "stock vLLM with its LoRA options for speed": (("dual", "both"), "#e69f00"),
    "LINFUSE_VLLM=1": (("linfuse",), "#0072b2"),
}
_WIDTH = 0.28


def draw_batch(axes: Axes, results: dict[str, Any], index: int) -> None:
    formats = [each for each in SCHEMES if f"{each}-on-linfuse" in results]
    for place, (label, (backends, color)) in enumerate(_BARS.items(), -1):
        steps = {}
        for column, weights in enumerate(formats):
            names = {f"{weights}-on-{backend}" for backend in backends} & results.keys()
            if times := [results[name]["mixed_step_ms"][index] for name in names]:
                steps[column + place * _WIDTH] = min(times)
        bars = axes.bar(list(steps), list(steps.values()), _WIDTH, color=color, label=label)
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=7.5)
    axes.set_xticks(range(len(formats)), formats)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--title", default="Llama-3-8B in vLLM, with 8 adapters in the batch")
    arguments = parser.parse_args()
    results = json.loads(arguments.json.read_text())
    batches = MODELS["8b"].batches
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    panels = figure.subplots(1, len(batches), sharey=True)
    for index, (axes, batch) in enumerate(zip(panels, batches, strict=True)):
        draw_batch(axes, results, index)
        axes.set_title(f"Batch of {batch}")
    panels[0].set_ylabel("ms a decode step (lower is better)")
    figure.suptitle(arguments.title, fontweight="bold")
    series = panels[0].get_legend_handles_labels()
    figure.legend(*series, loc="outside lower center", ncols=len(_BARS), frameon=False)
    figure.savefig(arguments.picture, dpi=150)


if __name__ == "__main__":
    main()
