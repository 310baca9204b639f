"""What `linfuse inspect` says of each kind of adapter."""

import re

import pytest
import torch
from tiny_models import save_adapter, save_model

import linfuse
from linfuse._cli import main


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"use_dora": True}, r"DoRA +\S+q_proj +48 +48 +8 .*\n2,832 parameters"),
        ({"lora_bias": True}, r"LoRA with bias +\S+v_proj +48 +24 +8 "),
        (
            {"target_modules": ["embed_tokens"]},
            r"LoRA on the embedding +model.embed_tokens +101 +48 ",
        ),
        (
            {"modules_to_save": ["lm_head"]},
            r"replaces lm_head with a matrix of \[101, 48\]",
        ),
        ({"trainable_token_indices": [3, 4]}, "trains 2 tokens of model.embed_tokens"),
        ({"modules_to_save": ["norm"]}, "norms or biases of model.norm"),
        ({"labels": 3}, r"classifies into 3 labels"),
    ],
    ids=str,
)
def test_each_kind_is_shown_and_fits(llama, tmp_path, capsys, fields, text):
    save_adapter(llama.folder, tmp_path, **fields)
    assert main(["inspect", str(tmp_path), "--model", str(llama.folder)]) == 0
    output = capsys.readouterr().out
    assert re.search(text, output, re.DOTALL)
    assert output.splitlines()[-1].startswith("It fits")


def test_the_size_of_dora_is_what_a_pool_takes(tmp_path, capsys):
    outputs = 2**18
    a, b, magnitude = torch.ones(1, 8), torch.ones(outputs, 1), torch.ones(outputs)
    tensors = {"m.lora_A.weight": a, "m.lora_B.weight": b, "m.lora_magnitude_vector": magnitude}
    torch.save(tensors, tmp_path / "adapter_model.bin")
    (tmp_path / "adapter_config.json").write_text('{"r": 1, "lora_alpha": 1, "use_dora": true}')
    pool = linfuse.AdapterPool(8, outputs, slots=1, dtype=torch.float32)
    pool.load(0, a, b, gain=magnitude)
    assert main(["inspect", str(tmp_path)]) == 0
    assert f" {pool.nbytes / 2**20:.1f} in fp32" in capsys.readouterr().out


def test_added_tokens_fit(llama, tmp_path, capsys):
    larger = save_model(tmp_path / "base", "llama", vocab_size=105)
    adapter = save_adapter(
        larger, tmp_path / "adapter", modules_to_save=["embed_tokens", "lm_head"]
    )
    assert main(["inspect", str(adapter), "--model", str(llama.folder)]) == 0
    assert re.search(r"\[105, 48\].*It fits", capsys.readouterr().out, re.DOTALL)
