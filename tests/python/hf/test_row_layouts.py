"""A layer's tokens get their own rows' adapters however they are laid out, or the call raises."""

import family_table
import pytest
import torch
from tiny_models import (
    Checkpoint,
    assert_logits_close,
    base_model,
    peft_alone,
    random_tokens,
    save_adapter,
    save_model,
)
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.qwen2_moe.modeling_qwen2_moe import Qwen2MoeSparseMoeBlock

import linfuse
from linfuse._hf import row_layouts
from linfuse._hf.families import FAMILIES

NAMES = ["a", "__base__", "a"]
EXPERTS = {
    **{"num_key_value_heads": 2, "num_experts": 4, "num_experts_per_tok": 2},
    **{"moe_intermediate_size": 16, "shared_expert_intermediate_size": 24},
}


def with_adapter(folder, targets):
    adapter = save_adapter(folder, folder.parent / "a", target_modules=targets, lora_alpha=32)
    return Checkpoint(folder, {"a": adapter})


def assert_rows_match_peft(checkpoint, names, device, **batch):
    expected = []
    for row, name in enumerate(names):
        peft = peft_alone(base_model(checkpoint.folder), checkpoint.adapters.get(name))
        expected.append(peft(**{key: value[row, None] for key, value in batch.items()}).logits)
    batch = {key: value.to(device) for key, value in batch.items()}
    logits = checkpoint.load(device=device)(**batch, adapter_names=names).logits
    assert_logits_close(logits.cpu(), torch.cat(expected))


@pytest.mark.parametrize("length", [1, 3, 4])
def test_a_model_that_puts_time_first(tmp_path, device, length):
    sizes = {"vocab_size": 101, "d_model": 32, "d_inner": 40, "n_layer": 1, "n_head": 2}
    config = AutoConfig.for_model("xlnet", **sizes, initializer_range=0.1)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    checkpoint = with_adapter(tmp_path / "base", ["layer_1", "word_embedding", "lm_loss"])
    assert_rows_match_peft(checkpoint, NAMES, device, input_ids=random_tokens(3, length))


def test_the_gate_of_a_shared_expert(tmp_path, device):
    folder = save_model(tmp_path / "base", "qwen2_moe", **EXPERTS)
    checkpoint = with_adapter(folder, ["shared_expert_gate"])
    assert_rows_match_peft(checkpoint, NAMES, device, input_ids=random_tokens(3, 3))


def test_a_layer_that_gets_every_token_in_another_order(tmp_path, device, monkeypatch):
    def sorting(self, states):
        tokens = states.flatten(0, 1)
        order = tokens[:, 0].argsort()
        return (tokens * self.shared_expert_gate(tokens[order])[order.argsort()]).view_as(states)

    monkeypatch.setattr(Qwen2MoeSparseMoeBlock, "forward", sorting)
    folder = save_model(tmp_path / "base", "qwen2_moe", **EXPERTS)
    checkpoint, tokens = with_adapter(folder, ["shared_expert_gate"]), random_tokens(3, 4)
    assert_rows_match_peft(checkpoint, ["a"] * 3, device, input_ids=tokens)
    with pytest.raises(RuntimeError, match=r"shared_expert_gate .*adapters are unknown"):
        checkpoint.load(device=device)(tokens.to(device), adapter_names=NAMES)


def test_attention_to_states_that_the_caller_gives(tmp_path, device):
    fields = {"intermediate_size": 40, "is_decoder": True, "add_cross_attention": True}
    checkpoint = with_adapter(save_model(tmp_path / "base", "bert", **fields), ["query", "value"])
    batch = {"input_ids": random_tokens(3, 4), "encoder_hidden_states": torch.randn(3, 2, 48)}
    assert_rows_match_peft(checkpoint, NAMES, device, **batch)


@pytest.mark.parametrize("family", [name for name, each in FAMILIES.items() if each.plain_rows])
def test_a_trial_would_find_what_is_assumed(family, monkeypatch):
    original = family_table.family(family).model()
    [row] = family_table.family(family).rows(original, 1)

    def layouts():
        store = linfuse.load_model(original)._adapter_registry._store
        return [layer.layout for layer in store._layers]

    assumed = layouts()
    monkeypatch.delitem(FAMILIES, family)
    if "input_features" in row:  # The trial itself starts after such an encoder.
        clips, inputs = torch.randn(2, 8, 16)[[0, 1, 0]], row_layouts._trial_inputs

        def with_clips(model):
            return inputs(model) | {"encoder_outputs": None, "input_features": clips}

        monkeypatch.setattr(row_layouts, "_trial_inputs", with_clips)
    assert layouts() == assumed
