"""Qwen2-Audio's clips get the adapter of the row that has their placeholders."""

import pytest
import torch
from family_models import PLACEHOLDER, as_batch, tiny_model
from tiny_models import random_tokens
from trained import assert_rows_match, trained

import linfuse

FRAMES, FRAMES_A_TOKEN = 16, 4
NAMES = ["a", "__base__", "b"]


def qwen2_audio():
    audio = {"num_mel_bins": 8, "max_source_positions": FRAMES // 2}
    return tiny_model("qwen2_audio", "ForSeq2SeqLM", audio_config=audio)


def row_with(clips):
    """`clips` has each one's number of tokens."""
    tokens = random_tokens(1, 12).clamp(max=PLACEHOLDER - 1)
    for index, length in enumerate(clips):
        tokens[0, 1 + 5 * index :][:length] = PLACEHOLDER
    mask = torch.arange(FRAMES) < FRAMES_A_TOKEN * torch.tensor(clips)[:, None]
    return {
        "input_ids": tokens,
        "attention_mask": torch.ones_like(tokens),
        "input_features": torch.randn(len(clips), 8, FRAMES),
        "feature_attention_mask": mask.long(),
    }


@pytest.mark.parametrize("clips", [[[4], [4], [4]], [[2, 3], [4], [3, 2]]], ids=["full", "padded"])
def test_a_mixed_batch(tmp_path, clips, device):
    qwen2_audio().save_pretrained(tmp_path / "base")
    judges = [
        trained(qwen2_audio(), tmp_path / "a", target_modules="all-linear"),
        qwen2_audio().requires_grad_(False),
        trained(qwen2_audio(), tmp_path / "b", target_modules=["fc1"]),
    ]
    adapters = {name: tmp_path / name for name in "ab"}
    model = linfuse.load_model(tmp_path / "base", adapters=adapters, device=device)
    rows, options = list(map(row_with, clips)), {"min_new_tokens": 3, "max_new_tokens": 3}
    with torch.backends.cudnn.flags(enabled=False):  # whose convolutions are in TF32
        logits = model(**as_batch(rows, device), adapter_names=NAMES).logits
        tokens = model.generate(**as_batch(rows, device), adapter_names=NAMES, **options)
    assert_rows_match(logits, judges, rows)
    expected = [judge.generate(**row, **options) for judge, row in zip(judges, rows, strict=True)]
    assert torch.equal(tokens.cpu(), torch.cat(expected))
