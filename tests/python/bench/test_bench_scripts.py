"""The scripts in bench/ that are meant for a GPU, on the CPU."""

import argparse
import importlib
from pathlib import Path

import pytest
import torch

import linfuse
from linfuse._bench.cases import Layer
from linfuse._bench.timing import Timing
from linfuse._bench.workload import WrongResult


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


def test_expert_speed_checks_and_times_each_format(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "bench")
    script = importlib.import_module("expert_speed")
    arguments = ["--device", "cpu", "--shape", "128", "64", "4", "2", "--tokens", "9"]
    script.main(arguments)
    assert capsys.readouterr().out.count(" yours ") == 2 * len(script.FORMATS)

    moe = linfuse.moe
    monkeypatch.setattr(linfuse, "moe", lambda *operands, **adapters: moe(*operands))
    with pytest.raises(WrongResult):
        script.main(arguments)


def test_expert_speed_has_every_case_of_each_band_with_a_target(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "bench")
    script = importlib.import_module("expert_speed")
    cases = script._cases(argparse.Namespace(shape=None, format=script.FORMATS, tokens=None))
    bands = script._bands([case | {"us": case["best_us"]} for case in cases])
    assert len(bands) == 21
    for band in bands:
        assert band["raw"] == pytest.approx(float(band["best_peer"]), abs=0.006)
