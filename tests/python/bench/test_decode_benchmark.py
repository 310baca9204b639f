"""`linfuse bench --decode-step`, on a tiny model."""

import json

import pytest
import torch
from recorders import Counted
from transformers import AutoModelForCausalLM

from linfuse._bench import decode_comparison, random_model
from linfuse._cli import main
from linfuse._hf.adapter_store import AdapterStore


@pytest.fixture
def run_bench(llama, device, tmp_path, monkeypatch):
    monkeypatch.setattr(decode_comparison, "PROMPT_TOKENS", 5)
    monkeypatch.setattr(decode_comparison, "NEW_TOKENS", 6)

    def run(folder=llama.folder):
        path = tmp_path / "results.json"
        options = ["--device", device, "--tokens", "9", "--json", str(path)]
        status = main(["bench", "--decode-step", str(folder), *options])
        return status, json.loads(path.read_text())

    return run


def test_every_contender_is_checked_and_timed(run_bench, monkeypatch, capsys):
    recorder, filled, fill = Counted(monkeypatch), [], AdapterStore.fill
    monkeypatch.setattr(AdapterStore, "fill", lambda *a: (filled.append(a[1]), fill(*a)))
    status, results = run_bench()
    assert (status, results["wrong"]) == (0, [])
    assert [(row["model"], row["replayed"]) for row in results["cases"]] == [
        ("Transformers", True),
        ("PEFT, mixed batch", False),
        ("linfuse int8", True),
        ("linfuse int8, adapters", True),
    ]
    assert (recorder.records, recorder.replays) == (4, 4 * 4)
    adapted = results["cases"][-1]
    for row in results["cases"]:
        assert 0 < row["lowest_ms"] <= row["ms"] <= row["highest_ms"]
        assert row["adapted_speed"] == pytest.approx(row["ms"] / adapted["ms"])
    assert 0 < adapted["logit_error"] < 0.05
    [loading] = results["loading"]
    assert filled[9:] == [8] * loading["loads"]
    assert "delay_ms" in capsys.readouterr().out


def test_adapters_that_do_nothing_are_a_wrong_result(run_bench, monkeypatch):
    monkeypatch.setattr("linfuse._hf.layers.running_ids", lambda *_: None)
    status, results = run_bench()
    assert (status, [row["model"] for row in results["wrong"]]) == (1, ["linfuse int8, adapters"])


def test_a_quantised_checkpoint_lends_only_its_shapes(run_bench, llama, tmp_path):
    config = json.loads((llama.folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "gptq", "bits": 4}
    (tmp_path / "config.json").write_text(json.dumps(config))
    status, results = run_bench(tmp_path)
    assert (status, len(results["cases"])) == (0, 4)


def test_the_default_has_the_size_of_llama_3_8b():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(random_model.llama_3_8b())
    assert model.num_parameters() == 8_030_261_248


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "needs a GPU"),
        ("./missing", "does not exist"),
        ("model --sweep", "--sweep is for single layers"),
        ("model --between", "--between is for single layers"),
        ("model --dtype fp16", "--dtype is for single layers"),
        ("model --tokens 1 2", "expected one count"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    assert main(["bench", "--device", "cpu", "--decode-step", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
