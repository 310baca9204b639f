"""Each family of models against PEFT, on mixed batches."""

import itertools

import pytest
import torch
from tiny_models import (
    FAMILIES,
    MIXED,
    Checkpoint,
    assert_logits_close,
    left_padded_batch,
    random_tokens,
    save_adapter,
    save_model,
)
from transformers.pytorch_utils import Conv1D

import linfuse

every_family = pytest.mark.parametrize("family", FAMILIES)


@every_family
def test_mixed_batch_matches_peft(tiny, family, device):
    model, peft = tiny[family].load(device=device), tiny[family].peft(device)
    tokens = random_tokens(device=device)
    expected = peft(tokens, adapter_names=MIXED).logits
    assert_logits_close(model(tokens, adapter_names=MIXED).logits, expected)

    batch = {**left_padded_batch(device), "adapter_names": MIXED, "max_new_tokens": 6}
    assert torch.equal(model.generate(**batch), peft.generate(**batch))


@every_family
def test_the_test_adapters_are_far_apart(tiny, family):
    names = ["__base__", "narrow", "wide"]
    logits = tiny[family].load()(random_tokens(1).repeat(3, 1), adapter_names=names).logits
    for one, other in itertools.combinations(logits, 2):
        assert (one - other).abs().max() > 0.02 * logits.abs().max()


@every_family
def test_int8_matches_peft_on_the_rounded_weights(tiny, family, device):
    peft = tiny[family].peft(device)
    for name, module in peft.named_modules():
        stays_dense = "lora_" in name or module is peft.get_output_embeddings()
        if isinstance(module, torch.nn.Linear | Conv1D) and not stays_dense:
            matrix = module.weight.T if isinstance(module, Conv1D) else module.weight
            matrix.copy_(linfuse.pack(matrix.contiguous(), "int8").dequantize())
    model = tiny[family].load(weights="int8", device=device)
    tokens = random_tokens(device=device)
    expected = peft(tokens, adapter_names=MIXED).logits
    assert_logits_close(model(tokens, adapter_names=MIXED).logits, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_half_precision_is_as_accurate_as_peft(tiny, family, dtype, device):
    tokens = random_tokens(device=device)
    exact = tiny[family].peft(device)(tokens, adapter_names=MIXED).logits
    theirs = tiny[family].peft(device, dtype=dtype)(tokens, adapter_names=MIXED).logits
    ours = tiny[family].load(dtype=dtype, device=device)(tokens, adapter_names=MIXED).logits
    assert ours.dtype == dtype
    assert (ours - exact).abs().max() <= 2 * (theirs - exact).abs().max()


@every_family
def test_every_linear_layer_is_replaced(tiny, family):
    modules = list(tiny[family].load().modules())
    assert not [module for module in modules if isinstance(module, torch.nn.Linear | Conv1D)]


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_a_fused_block_takes_four_calls(tiny, family):
    model = tiny[family].load()
    calls = []
    for name, module in model.model.layers[0].named_modules():
        if isinstance(module, linfuse.nn.Linear):
            module.register_forward_hook(lambda *_, name=name: calls.append(name))
    model(random_tokens(), adapter_names=MIXED)
    assert calls == ["self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj"]


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"hidden_act": "relu2"}),
        ("llama", {"hidden_act": "gelu", "mlp_bias": True, "attention_bias": True}),
        ("llama", {"hidden_act": "gelu_pytorch_tanh"}),
        ("gpt2", {"activation_function": "quick_gelu"}),
        ("falcon", {}),
    ],
    ids=str,
)
def test_other_configurations_match_peft(tmp_path, family, config, device):
    folder = save_model(tmp_path / "base", family, **config)
    adapter = save_adapter(folder, tmp_path / "adapter", target_modules="all-linear")
    checkpoint = Checkpoint(folder, {"a": adapter})
    batch = {"input_ids": random_tokens(2, device=device), "adapter_names": ["a", "__base__"]}
    expected = checkpoint.peft(device)(**batch).logits
    assert_logits_close(checkpoint.load(device=device)(**batch).logits, expected, 1e-5)


def test_a_layer_that_sees_rows_and_tokens_on_one_axis(tmp_path, device):
    folder = save_model(tmp_path / "base", "opt", ffn_dim=70, word_embed_proj_dim=48, init_std=0.1)
    adapter = save_adapter(folder, tmp_path / "adapter", target_modules=["fc1"])
    checkpoint, tokens = Checkpoint(folder, {"a": adapter}), random_tokens(2, device=device)
    # PEFT can't mix adapters in OPT, so it runs one row at a time.
    peft = checkpoint.peft(device)
    with peft.disable_adapter():
        base_row = peft(tokens[:1]).logits
    expected = torch.cat([base_row, peft(tokens[1:]).logits])
    model = checkpoint.load(device=device)
    assert_logits_close(model(tokens, adapter_names=["__base__", "a"]).logits, expected)
