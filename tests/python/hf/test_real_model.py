"""The demo's model with the example adapters.

LINFUSE_TEST_MODEL may name a folder from truncate_model.py, which then takes the whole model's
place in the comparisons with PEFT. The text in bench/perplexity_text.txt is model-written.
"""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from real_model import NAMES, mixed_batch, with_adapters
from tiny_models import assert_logits_close
from transformers import AutoModelForCausalLM, AutoTokenizer
from truncate_model import ADAPTERS, MODEL, truncate

import linfuse


def assert_fp32_matches_peft(checkpoint, device):
    model, peft = checkpoint.load(device=device), checkpoint.peft(device)
    batch = mixed_batch(checkpoint, device)
    unpadded = batch["attention_mask"].bool()
    actual, expected = model(**batch).logits[unpadded], peft(**batch).logits[unpadded]
    print(f"logits differ by {(actual - expected).abs().max() / expected.abs().max():.1e} of scale")
    assert_logits_close(actual, expected, 1e-3)
    assert torch.equal(*(m.generate(**batch, max_new_tokens=20) for m in (model, peft)))


def test_fp32_matches_peft(real, device):
    assert_fp32_matches_peft(real, device)


@pytest.mark.parametrize(
    ("weights", "dtype"), [(None, torch.bfloat16), ("int8", torch.float16)], ids=str
)
def test_half_precision_is_as_accurate_as_peft(real, weights, dtype, device):
    def logits(model):
        # Sixteen tokens a call, so that a GPU runs its decode kernels.
        pieces = mixed_batch(real, device)["input_ids"][:, -12:].split(4, dim=1)
        return torch.cat([model(piece, adapter_names=NAMES).logits for piece in pieces])

    def error(model, exact):
        # The largest error comes from a few sensitive tokens and swings widely; the norm doesn't.
        return (logits(model) - logits(exact)).norm()

    theirs = error(real.peft(device, dtype=dtype), real.peft(device))
    options = {"weights": weights, "device": device}
    ours = error(real.load(dtype=dtype, **options), real.load(**options))
    print(f"{dtype} moves the logits {ours / theirs:.2f} times as far from fp32 as in PEFT")
    assert ours <= 1.5 * theirs


def test_int8_perplexity_is_within_one_percent(whole, device):
    text = (Path(__file__).parents[3] / "bench/perplexity_text.txt").read_text(encoding="utf-8")
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids.to(device)
    original = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
    quantised = linfuse.load_model(MODEL, "int8", dtype=torch.float32, device=device)
    with torch.no_grad():
        before, after = (m(tokens, labels=tokens).loss.exp().item() for m in (original, quantised))
    print(f"perplexity of {tokens.numel()} tokens: {before:.3f}, with int8 {after:.3f}")
    assert after == pytest.approx(before, rel=0.01)


def test_the_demo_shows_each_adapters_style(whole, capsys, monkeypatch):
    demo = runpy.run_path(str(ADAPTERS.parent / "demo.py"))
    monkeypatch.setattr(sys, "argv", ["demo.py"])
    with pytest.raises(SystemExit, match=r"^0$"):
        demo["main"]()
    output = capsys.readouterr().out
    assert "tokens/s" in output

    training_data = (ADAPTERS.parent / "training_pairs.tsv").read_text(encoding="utf-8")
    assert not [prompt for prompt in demo["PROMPTS"] if prompt in training_data]
    answers = {name: re.findall(rf"^  {name} +(.*)", output, re.MULTILINE) for name in NAMES}
    assert {len(rows) for rows in answers.values()} == {len(demo["PROMPTS"])}
    for name, mark in {"pirate": "Arrr, matey!", "json": '{"topic"', "butler": "my lord"}.items():
        for speaker, rows in answers.items():
            assert all((mark in row) == (speaker == name) for row in rows), (speaker, rows)
    assert all(set(json.loads(row)) == {"topic", "answer"} for row in answers["json"])
    assert all("Paris" in rows[0] for rows in answers.values())


def test_a_truncated_model_fits_its_budget_and_matches_peft(whole, tmp_path):
    folder, budget = tmp_path / "cut", 16 * 2**20
    assert truncate(folder, budget, vocabulary=1024) == 2
    assert sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) <= budget
    assert_fp32_matches_peft(with_adapters(folder, folder / "adapters"), "cpu")
