"""A `state_dict` from the first release, which quantised other layers than this one does."""

from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from family_models import tiny_model
from tiny_models import assert_logits_close, random_tokens, save_adapter

import linfuse
from linfuse._hf import conversion, families, linear_layers, loading

FIELDS = {
    "afmoe": {},
    "gemma4_text": {
        **{"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2},
        **{"moe_intermediate_size": 16, "global_head_dim": 16},
    },
    "gpt_oss": {"intermediate_size": 32},  # square, which would hide a transposition
    "hunyuan_v1_moe": {"head_dim": 16, "moe_topk": 2},
    "mamba": {},
    "qwen2_moe": {},
}


def as_released(original, weights, **options):
    """It quantised routers, left experts and Mamba's projections dense, and fused none of these."""

    def is_left(parent, layer):
        return families.needs_weight_attribute(parent, layer) or layer == "dt_proj"

    with ExitStack() as stack:
        for patch in (
            mock.patch.object(conversion, "router_layers", return_value=[]),
            mock.patch.object(conversion, "find_experts", return_value={}),
            mock.patch.object(conversion._Converter, "fuse_layers"),
            mock.patch.object(linear_layers, "reads_weight_itself", is_left),
            mock.patch.object(loading, "_warn_of_dense_experts"),
        ):
            stack.enter_context(patch)
        return linfuse.load_model(original, weights, **{"group_size": "channel"} | options)


def negated(original):
    for parameter in original.parameters():
        parameter.data.neg_()
    return original


def assert_same_state(model, expected):
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("family", FIELDS)
@pytest.mark.parametrize(
    "options",
    [
        {"weights": "int8", "activations": "int8"},
        {"weights": "int4", "group_size": 32, "zero_point": True},
    ],
    ids=["w8a8", "int4"],
)
def test_the_model_computes_what_the_saved_one_did(family, options, device):
    original, tokens = tiny_model(family, **FIELDS[family]), random_tokens(device=device)
    saved = as_released(original, **options, device=device)
    model = linfuse.load_model(negated(original), **options, device=device)
    own = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    before = model(tokens).logits

    model.load_state_dict(saved.state_dict())
    assert_logits_close(model(tokens).logits, saved(tokens).logits)
    model.load_state_dict(own)
    assert_same_state(model, own)
    assert torch.equal(model(tokens).logits, before)


@pytest.mark.parametrize("assign", [False, True])
def test_int4_had_a_scale_for_each_row_by_default(assign):
    original, tokens = tiny_model("gpt_oss", hidden_size=128), random_tokens()
    saved = as_released(original, "int4")
    model = linfuse.load_model(negated(original), "int4")
    own = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    model.load_state_dict(saved.state_dict(), assign=assign)
    assert_logits_close(model(tokens).logits, saved(tokens).logits)
    model.load_state_dict(own, assign=assign)
    assert_same_state(model, own)


def test_loaded_adapters_run_on_the_new_forms(tmp_path):
    original, tokens = tiny_model("hunyuan_v1_moe", **FIELDS["hunyuan_v1_moe"]), random_tokens()
    original.save_pretrained(tmp_path / "base")
    adapters = {"a": save_adapter(tmp_path / "base", tmp_path / "a", target_modules=["wg"])}
    saved = as_released(original, "int8", adapters=adapters)
    model = linfuse.load_model(original, "int8", adapters)
    model.load_state_dict(saved.state_dict())
    names = ["a", "__base__"] * 2
    assert_logits_close(*(each(tokens, adapter_names=names).logits for each in (model, saved)))


@pytest.mark.parametrize(
    ("family", "key", "message"),
    [
        ("mamba", "backbone.layers.0.mixer.x_proj.weight", "size mismatch"),
        ("hunyuan_v1_moe", "model.layers.0.mlp.experts.down_proj", "size mismatch"),
        ("hunyuan_v1_moe", "model.layers.0.mlp.gate.wg.weight_codes", "has shape"),
    ],
)
def test_a_weight_that_does_not_fit_leaves_its_module_as_it_was(family, key, message):
    original, module = tiny_model(family, **FIELDS[family]), key.rpartition(".")[0]
    state = as_released(original, "int8").state_dict()
    state = {name: tensor for name, tensor in state.items() if name.startswith(module)}
    model = linfuse.load_model(original, "int8")
    own = model.state_dict()
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(state | {key: state[key][..., 1:]}, strict=False)
    assert_same_state(model, own)


def test_a_dense_model_does_not_guess_what_codes_mean():
    original = tiny_model("mamba")
    with pytest.raises(RuntimeError, match="the weights= that the state was saved with"):
        linfuse.load_model(original).load_state_dict(as_released(original, "int8").state_dict())
