"""bench/fit_cost_models.py on made-up timings.

h100_tilings.csv has some of the library's candidate tilings for an H100, for the calls of --short.
"""

import csv
import importlib
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from linfuse._bench.cases import OPS, Case, Layer
from linfuse._bench.workbench import KernelRefused, Workbench

sys.path.insert(0, str(Path(__file__).parents[3] / "bench"))
script, constants, fitting, measuring, samples = map(
    importlib.import_module,
    ["fit_cost_models"]
    + [f"cost_models.{name}" for name in ("constants", "fitting", "measuring", "samples")],
)
sys.path.pop(0)

H100 = samples.Card("H100", 132, 227 * 1024)
LAUNCH_US = 1.5
FACTORS = {
    "stream": {"kMemoryBytesPerUs": 0.8, "kWideStepUs": 0.6, "kFinishUs": 0.4, "kTileUs": 3.0},
    "sm90": {"kRefillUs": 1.3, "issue_4bit": 1.5, "join": 2.0, "expand_step": 1.6},
}
each_model = pytest.mark.parametrize("model", script.MODELS, ids=lambda model: model.name)


def other_card(model):
    factors = FACTORS[model.name]
    return {name: x * factors.get(name, 1) for name, x in script.current_values(model).items()}


def made_up(model, noise=0.0):
    """Ranked by the current constants, and timed by those of `other_card`."""
    with Path(__file__).with_name("h100_tilings.csv").open(newline="") as file:
        found = [
            samples.Sample(samples.Call(*map(int, call)), kernel, 0, tiling, 0.0)
            for *call, kernel, tiling in csv.reader(file)
            if kernel in model.kernels
        ]
    columns = samples.Columns(H100, found)
    ranks = model.planned_us(columns, script.current_values(model)).argsort().argsort() + 1
    times = model.call_us(columns, other_card(model)) + LAUNCH_US
    times *= 1 + np.random.default_rng(0).normal(0, noise, len(found))
    return [
        replace(sample, rank=int(rank), us=float(us))
        for sample, rank, us in zip(found, ranks, times, strict=True)
    ]


def saved(path, found):
    values = {model.name: script.current_values(model) for model in script.MODELS}
    samples.Timings(H100, values, found).save(path)
    return str(path)


@each_model
def test_the_fit_recovers_known_constants(model):
    data = fitting.Dataset(model, H100, made_up(model))
    fitted = data.fit(script.current_values(model), pull=1e-4)
    assert fitted == pytest.approx(other_card(model), rel=0.02)
    assert data.errors(fitted).max() < 1e-3


@each_model
def test_a_fit_to_noisy_timings_chooses_better_tilings(model):
    noisy, exact = (fitting.Dataset(model, H100, made_up(model, noise)) for noise in (0.01, 0))
    current = script.current_values(model)
    fitted = noisy.fit(current)
    assert exact.errors(fitted).mean() < exact.errors(current).mean() / 3
    assert exact.regrets(fitted).mean() < exact.regrets(current).mean() / 2


def test_a_refit_prints_every_constant_and_needs_no_gpu(tmp_path, capsys):
    found = [sample for model in script.MODELS for sample in made_up(model)]
    script.main([saved(tmp_path / "timings.json", found), "--refit"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    for model in script.MODELS:
        for name, value in script.current_values(model).items():
            assert [name, f"{value:g}"] in [row[:2] for row in rows]
    assert sum(row[:3] == ["fitted,", "held", "out"] for row in rows) == 2


@each_model
def test_a_copy_that_ranks_otherwise_than_the_library_is_refused(model, tmp_path):
    found = [replace(sample, rank=1000 - sample.rank) for sample in made_up(model)]
    with pytest.raises(SystemExit, match=rf"{model.name}\.py and the library rank \d+ pairs"):
        script.main([saved(tmp_path / "timings.json", found), "--refit"])


@each_model
def test_the_copy_uses_every_constant_of_the_source(model):
    used = set()

    class Watched(dict):
        def __getitem__(self, name):
            used.add(name)
            return super().__getitem__(name)

    values = Watched(script.current_values(model))
    model.planned_us(samples.Columns(H100, made_up(model)), values)
    assert used == set(values)


def test_constants_come_with_their_lines_and_a_changed_formula_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "ROOT", tmp_path)
    (tmp_path / "a.cpp").write_text("constexpr double kRate = 24'500;\nreturn 1.5 +\n  3e6 * x;")
    found = constants.read_constants("a.cpp", ["return {start} + {slope} * x;"])
    assert {name: (c.value, c.place) for name, c in found.items()} == {
        "kRate": (24500, "a.cpp:1"),
        "start": (1.5, "a.cpp:2"),
        "slope": (3e6, "a.cpp:3"),
    }
    with pytest.raises(ValueError, match="0 times, expected once"):
        constants.read_constants("a.cpp", ["return {start} + {slope} * y;"])


def test_bad_files_are_refused_and_timings_are_never_overwritten(tmp_path):
    path = tmp_path / "other.json"
    path.write_text("[]")
    with pytest.raises(SystemExit, match="does not hold this script's timings"):
        script.main([str(path), "--refit"])
    with pytest.raises(SystemExit, match="expected a new file"):
        script.main([str(path), "--short"])
    assert path.read_text() == "[]"


def test_measuring_takes_each_rank_until_the_kernel_refuses(monkeypatch):
    bench = Workbench(torch.device("cpu"), 2**12)
    measure = bench.measure

    def two_tilings(case, kernel):
        if kernel not in ("cpu_decode", "cpu_decode#2"):
            raise KernelRefused(kernel)
        return measure(case, "cpu_decode")

    monkeypatch.setattr(bench, "measure", two_tilings)
    case = Case(OPS["layer_w8a16"], Layer("tiny", 64, (32, 32), has_gate=True), 4, 2, 16)
    found = list(measuring.measure(bench, [case], ["cpu_decode", "cpu_prefill"], [1, 2, 3]))
    assert [(sample.kernel, sample.rank) for sample in found] == [("cpu_decode", r) for r in (1, 2)]
    assert found[0].call == samples.Call(8, 64, 64, True, 4, slices=2, adapters=2)
