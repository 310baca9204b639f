"""Experts that another tool has quantised, with a module for each or all in one tensor."""

import re
import warnings
from contextlib import nullcontext

import pytest
import torch
from expert_models import assert_quantised_weights_are, expert_weights, routed_experts, save_wide
from safetensors.torch import load_file
from stored_checkpoints import Stored, awq, compressed, fp8, gptq, random_codes, save
from tiny_models import Checkpoint, assert_logits_close, peft_alone, random_tokens, save_adapter
from transformers import AutoModelForCausalLM

import linfuse

LAYERS = r".*_proj|.*\.w\d"
EXPERTS = "model.layers.0.block_sparse_moe.experts"
GATE, UP, DOWN = (f"{EXPERTS}.1.{name}" for name in ("w1", "w3", "w2"))


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    root = tmp_path_factory.mktemp("mixtral")
    # Its experts end within a block of 128.
    base = save_wide(root / "base", "mixtral", hidden_size=256, intermediate_size=160)
    return Checkpoint(base, {"a": save_adapter(base, root / "a", target_modules="all-linear")})


@pytest.fixture
def stored(mixtral, tmp_path):
    return lambda method, layers=LAYERS: Stored(mixtral, tmp_path, method, layers)


def dequantised(checkpoint):
    folder = save(checkpoint.root / "dequantised", checkpoint.dense_config, checkpoint.dense)
    return AutoModelForCausalLM.from_pretrained(folder)


def assert_runs_as_dequantised(checkpoint, model):
    theirs, tokens = dequantised(checkpoint), random_tokens(2)
    assert_quantised_weights_are(model, theirs)
    base = theirs(tokens[:1]).logits
    expected = torch.cat([base, peft_alone(theirs, checkpoint.adapters["a"])(tokens[1:]).logits])
    actual = model(tokens.to(model.device), adapter_names=["__base__", "a"]).logits
    assert_logits_close(actual.cpu(), expected)


def weight_only(method):
    settings, make = method
    return settings | {"scale_fmt": "ue8m0"}, make


@pytest.mark.parametrize(
    "method",
    [gptq(), gptq(8, zeros=True), awq(), compressed(zeros=True), weight_only(fp8(128))],
    ids=["gptq", "gptq-8", "awq", "compressed-tensors", "block-fp8"],
)
def test_a_module_for_each_expert(stored, method, device):
    checkpoint = stored(method)
    model = checkpoint.load(device=device)
    assert len(expert_weights(model)) == 4
    assert_runs_as_dequantised(checkpoint, model)


def test_each_expert_keeps_its_activation_order(stored, device):
    checkpoint = stored(gptq(group=32, zeros=True))
    _, shuffled = gptq(group=32, zeros=True, shuffle=True)
    for name in UP, DOWN, GATE:
        torch.manual_seed(1)  # Gate and up have the same inputs, and so the same order.
        checkpoint.put(name, shuffled)
    model = checkpoint.load(device=device)
    orders = routed_experts(model)["model.layers.0.mlp.experts"].down_proj.g_idx
    assert not torch.equal(orders[0], orders[1])
    assert_runs_as_dequantised(checkpoint, model)
    checkpoint.put(UP, shuffled)
    with pytest.raises(ValueError, match=r"expert 1 .* different activation orders"):
        checkpoint.load()


def test_a_quantised_router_and_a_projection_that_is_left_dense(stored, device):
    checkpoint = stored(gptq(), r".*_proj|.*\.w[13]|.*\.gate")
    model = checkpoint.load(device=device)
    assert len(expert_weights(model)) == 2
    assert_runs_as_dequantised(checkpoint, model)


def test_block_fp8_quantises_the_inputs_of_experts_too(stored, device):
    checkpoint = stored(fp8(128))
    model = checkpoint.load(device=device)
    assert_quantised_weights_are(model, dequantised(checkpoint))
    experts = model.model.layers[0].mlp.experts
    x, ids = torch.randn(5, 256, device=device), torch.randint(4, (5, 2), device=device)
    weights = torch.rand(5, 2, device=device)
    assert {each.activations for each in experts.packed_weights().values()} == {"fp8"}
    expected = linfuse.moe(x, experts.gate_up_proj, experts.down_proj, ids, weights)
    assert torch.equal(experts(x, ids, weights), expected)


@pytest.mark.parametrize("is_shared", [True, False])
def test_static_scales_of_inputs_apply_only_if_the_experts_share_one(stored, is_shared):
    checkpoint = stored(fp8(), r".*\.w\d")
    checkpoint.settings["activation_scheme"] = "static"
    for name in checkpoint.codes:
        scale = 0.5 if is_shared else 0.5 + torch.rand(()).item()
        checkpoint.tensors[f"{name}.input_scale"] = torch.tensor(scale)
    with nullcontext() if is_shared else pytest.warns(match="a static scale for each expert"):
        model = checkpoint.load()
    assert model.model.layers[0].mlp.experts.down_proj.activation_scale == (is_shared * 0.5 or None)
    if is_shared:
        assert model(random_tokens()).logits.isfinite().all()
    else:
        assert_runs_as_dequantised(checkpoint, model)


def test_fp8_with_all_experts_in_one_tensor(stored, mixtral, device):
    checkpoint = stored(weight_only(fp8(128)), "none")
    theirs = AutoModelForCausalLM.from_pretrained(mixtral.folder)
    checkpoint.dense = {name: p.data for name, p in theirs.named_parameters()}
    checkpoint.tensors = dict(checkpoint.dense)
    for name in [name for name in checkpoint.dense if ".experts." in name]:
        experts, *shape = checkpoint.dense[name].shape
        own = [random_codes(*shape, "fp8", rows=128, group=128) for _ in range(experts)]
        checkpoint.dense[name] = torch.stack([each.weight() for each in own])
        checkpoint.tensors[name] = torch.stack([each.codes for each in own])
        checkpoint.tensors[f"{name}_scale_inv"] = torch.stack([each.scales for each in own])
    assert_runs_as_dequantised(checkpoint, checkpoint.load(device=device))
    del checkpoint.tensors[f"{name}_scale_inv"]
    with pytest.raises(ValueError, match="weight_scale_inv is missing"):
        checkpoint.load()


def test_a_pickle_whose_experts_are_strided(tmp_path):
    folder = save_wide(tmp_path, "gpt_oss")
    tensors, expected = load_file(folder / "model.safetensors"), linfuse.load_model(folder)
    (folder / "model.safetensors").unlink()
    strided = {k: t.mT.contiguous().mT if t.dim() == 3 else t for k, t in tensors.items()}
    torch.save(strided, folder / "pytorch_model.bin")
    tokens = random_tokens()
    assert torch.equal(linfuse.load_model(folder)(tokens).logits, expected(tokens).logits)


def rename(checkpoint, old, new):
    for key in [key for key in checkpoint.tensors if key.startswith(old)]:
        checkpoint.tensors[key.replace(old, new)] = checkpoint.tensors.pop(key)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda c: c.leave_dense(DOWN), "are int4 in groups of 64 and unquantised, expected one"),
        (lambda c: c.tensors.pop(f"{UP}.scales"), f"{UP}.scales is missing"),
        (lambda c: c.tensors.update({f"{UP}.bias": torch.ones(160)}), f"no use for {UP}.bias"),
        (lambda c: rename(c, DOWN, f"{EXPERTS}.4.w2"), "beyond the config's 4 experts"),
        (lambda c: c.settings.update(dynamic={r"-:.*\.w2": {}}), "the config does not have"),
    ],
)
def test_experts_that_contradict_each_other_or_the_config(stored, damage, message):
    checkpoint = stored(gptq())
    damage(checkpoint)
    with pytest.raises(ValueError, match=re.escape(message)):
        checkpoint.load()


def test_weights_never_requantises_experts(stored):
    checkpoint = stored(gptq(), r".*\.w\d")
    with pytest.raises(ValueError, match="weights is 'int8', but it is already quantised"):
        checkpoint.load(weights="int8")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "load_model")
        assert_runs_as_dequantised(checkpoint, checkpoint.load(weights="int4"))
