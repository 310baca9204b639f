"""What `linfuse inspect` says of each kind of adapter."""

import re

import pytest
from tiny_models import save_adapter, save_model

from linfuse.cli import main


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
            r"replaces lm_head with a matrix of \[101, 48\].*head_slots",
        ),
        ({"labels": 3}, r"classifies sequences into 3 labels"),
    ],
    ids=str,
)
def test_each_kind_is_shown_and_fits(llama, tmp_path, capsys, fields, text):
    save_adapter(llama.folder, tmp_path, **fields)
    assert main(["inspect", str(tmp_path), "--model", str(llama.folder)]) == 0
    output = capsys.readouterr().out
    assert re.search(text, output, re.DOTALL)
    assert output.splitlines()[-1].startswith("It fits")


def test_added_tokens_do_not_fit(llama, tmp_path, capsys):
    larger = save_model(tmp_path / "base", "llama", vocab_size=105)
    adapter = save_adapter(
        larger, tmp_path / "adapter", modules_to_save=["embed_tokens", "lm_head"]
    )
    assert main(["inspect", str(adapter), "--model", str(llama.folder)]) == 1
    assert re.search("does not fit.*added tokens", capsys.readouterr().out)
