"""Transformers' private names exist, and behave as linfuse relies on."""

import inspect
from unittest import mock

import pytest
import torch
from tiny_models import base_model, random_tokens
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    AutoConfig,
    AutoModelForCausalLM,
    GenerationMixin,
)

from linfuse._hf import transformers_private as private
from linfuse._hf.adapted_model import AdaptedModel
from linfuse._torch_private import forward_hooks


def skeleton(model_type):
    config = AutoConfig.for_model(model_type, num_hidden_layers=1)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


@pytest.fixture
def model(llama):
    return base_model(llama.folder)


def test_the_loaders_rules_rename_and_merge():
    model, experts = skeleton("mixtral"), "model.layers.0.block_sparse_moe"
    rules, state = private.KeyRules(model), model.state_dict()
    assert rules.apply("norm.weight", state) == ("model.norm.weight", None)
    assert rules.apply(f"{experts}.gate.weight", state) == ("model.layers.0.mlp.gate.weight", None)
    name, pattern = rules.apply(f"{experts}.experts.3.w1.weight", state)
    assert name == "model.layers.0.mlp.experts.gate_up_proj"
    assert pattern in rules.whole_patterns


def test_the_keys_to_ignore_on_load_are_those_that_the_loader_ignores(model, monkeypatch):
    state = model.state_dict()
    state["extra"] = state.pop("model.norm.weight")

    def load():
        options = {"config": model.config, "state_dict": state, "output_loading_info": True}
        loaded, report = type(model).from_pretrained(None, **options)
        patterns = private.optional_key_patterns(loaded), private.unused_key_patterns(loaded)
        return [
            list(each) for each in (report["missing_keys"], report["unexpected_keys"], *patterns)
        ]

    assert load() == [["model.norm.weight"], ["extra"], [], []]
    monkeypatch.setattr(type(model), "_keys_to_ignore_on_load_missing", ["norm"])
    monkeypatch.setattr(type(model), "_keys_to_ignore_on_load_unexpected", ["extra"])
    assert load() == [[], [], ["norm"], ["extra"]]


def test_is_hf_initialized_keeps_a_module_from_being_initialised_again():
    model = skeleton("llama")
    model.initialize_weights()
    del model.model.embed_tokens.weight
    model.initialize_weights()
    for module in model.modules():
        private.mark_uninitialised(module)
    with pytest.raises(AttributeError, match="weight"):
        model.initialize_weights()


def test_an_auto_class_knows_its_configs_and_any_class_builds_from_one(model):
    assert type(model.config) in private.classes_of(AutoModelForCausalLM)
    assert type(AutoConfig.for_model("t5")) not in private.classes_of(AutoModelForCausalLM)
    assert not private.classes_of(type(model))
    for kind in AutoModelForCausalLM, type(model):
        built = private.build_model(kind, model.config, torch.float16)
        assert (type(built), built.dtype) == (type(model), torch.float16)


def test_the_modules_to_patch_for_quantization():
    assert private.is_swapped_for_quantization("Llama4TextExperts", "compressed-tensors")
    assert not private.is_swapped_for_quantization("Llama4TextExperts", "gptq")
    assert not private.is_swapped_for_quantization("LlamaMLP", "compressed-tensors")


def test_the_attn_implementation_follows_the_public_switch(model):
    assert private.attention_name(model.config) == "sdpa"
    model.set_attn_implementation("eager")
    assert private.attention_name(model.config) == "eager"


@pytest.mark.parametrize(
    ("index", "interface"), [(0, AttentionInterface), (1, AttentionMaskInterface)]
)
def test_the_attention_functions_are_the_registered_ones(index, interface):
    original, other = private.attention_functions("sdpa")[index], mock.Mock()
    interface.register("sdpa", other)
    try:
        assert private.attention_functions("sdpa")[index] is other
    finally:
        interface.register("sdpa", original)


def test_the_hooks_that_collect_outputs_come_from_output_capturing(model):
    model(random_tokens(), output_hidden_states=True)
    hooks = [hook for module in model.modules() for hook in forward_hooks(module)]
    origins = {getattr(hook, "func", hook).__module__ for hook in hooks}
    assert origins == {private.OUTPUT_HOOKS_MODULE}


def test_the_keywords_that_all_models_share():
    assert {"output_hidden_states", "num_items_in_batch"} <= private.SHARED_KEYWORDS


def test_the_overridden_method_has_transformers_own_parameters():
    name = "_get_static_cache_init_shape"
    ours, theirs = (vars(kind)[name] for kind in (AdaptedModel, GenerationMixin))
    assert list(inspect.signature(ours).parameters) == list(inspect.signature(theirs).parameters)
