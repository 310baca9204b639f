"""The script in bench/ that needs a GPU, on the CPU and with a stand-in for its timer."""

import importlib
from pathlib import Path

import torch

from linfuse._bench.cases import Layer
from linfuse._bench.timing import Timing


def test_compat_speed_checks_and_times_each_replacement(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "bench")
    script = importlib.import_module("compat_speed")
    monkeypatch.setattr(script, "DEVICE", torch.device("cpu"))
    monkeypatch.setattr(script, "COLD_BYTES", 2**16)

    def timer(rotation, large):
        return Timing.of([float(len(rotation.call(rotation.copies + 1)))])

    layer = Layer("tiny", 64, (48,))
    rows = [script.punica_row(timer), script.matmul_row(timer, layer, 5)]
    rows += script.allspark_rows(timer, layer)
    assert [row["us"] for row in rows] == [32, 5, 1, 32, 256, 2048]
