"""Fused blocks compute what Transformers' do, in few kernels, and give way to a user's changes."""

import copy
import functools
from collections import Counter
from unittest import mock

import pytest
import torch
from family_models import tiny_config
from recorders import REPLAYS, Counted, scored
from tiny_models import (
    MIXED,
    assert_logits_close,
    base_model,
    left_padded_batch,
    peft_alone,
    random_tokens,
    save_adapter,
)
from torch.nn import functional
from torch.nn.modules.module import register_module_forward_hook
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AttentionInterface, AutoModelForCausalLM, DynamicCache
from transformers.models.llama import modeling_llama

import linfuse
from linfuse._hf import conversion, transformers_private
from linfuse._hf.blocks import block
from linfuse._hf.families import FAMILIES
from linfuse._hf.replay import stock_code

FUSED = [name for name, family in FAMILIES.items() if family.attention_class]
SETTINGS = {
    "gemma2": {"attn_logit_softcapping": None},
    "granite": {"residual_multiplier": 0.3, "attention_multiplier": 0.7},
    "phi3": {"partial_rotary_factor": 0.5},
    "smollm3": {"no_rope_layers": [1, 0]},
}
# Settings with which a family's attention does more than usual.
UNUSUAL = [
    ("exaone4", {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}),
    ("gemma2", {"attn_logit_softcapping": 0.5}),
    ("gemma3_text", {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}),
    ("glm4_moe", {"use_qk_norm": True}),
    ("olmo", {"clip_qkv": 0.3}),
    ("olmoe", {"clip_qkv": 0.3}),
]


def original_model(family, device="cpu", **fields):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    torch.manual_seed(0)
    config = tiny_config(family, **sizes | SETTINGS.get(family, {}) | fields)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    # Norms start alike, which would hide one that is taken for another.
    for parameter in model.requires_grad_(False).parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    return model.to(device).eval()


def steps(model, padded=True, **options):
    """The logits of a prompt's last token, and of two more that come one by one."""
    batch = left_padded_batch(model.device)
    tokens, mask = batch["input_ids"], batch["attention_mask"]
    cache = DynamicCache(config=model.config)
    logits = []
    for start, end in (0, 5), (5, 6), (6, 7):
        inputs = {"input_ids": tokens[:, start:end], CACHE: cache, **options}
        if padded:
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, start:end]
            inputs |= {"attention_mask": mask[:, :end], "position_ids": positions}
        logits.append(model(**inputs).logits[:, -1])
    return torch.stack(logits)


def _cache_keyword():
    fields = modeling_llama.CausalLMOutputWithPast.__dataclass_fields__
    return "cache" if "cache" in fields else "past_key_values"


CACHE = _cache_keyword()


@pytest.mark.parametrize("family", FUSED)
def test_a_family_is_fused_and_equals_transformers(family, device):
    original, known = original_model(family, device), FAMILIES[family]
    model = linfuse.load_model(original)
    with mock.patch.object(block, "attend", wraps=block.attend) as attend:
        for padded in True, False:
            assert_logits_close(steps(model, padded), steps(original, padded))
    has_sdpa = transformers_private.attention_name(model.config) == "sdpa"  # Gemma 2 may not
    assert attend.called == (known.attention is not None and has_sdpa)
    assert has_sdpa or family == "gemma2"
    for layer in model.model.layers:
        assert isinstance(layer.self_attn.qkv_proj, linfuse.nn.Linear)
    kinds = {type(module).__name__ for module in model.modules()}
    assert known.gated_mlp not in kinds
    assert ("FusedActivation" in kinds) == (known.ungated_mlp is not None)
    assert {known.rms_norm, known.offset_rms_norm, known.block_class} - {None} <= kinds


@pytest.mark.parametrize(("family", "fields"), UNUSUAL, ids=[name for name, _ in UNUSUAL])
def test_unusual_attention(family, fields, device):
    original = original_model(family, device, **fields)
    assert_logits_close(steps(linfuse.load_model(original)), steps(original))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text", "olmo2"])
def test_16_bits_round_no_worse_than_in_transformers(family, dtype, device):
    narrow = original_model(family, device).to(dtype)
    exact = steps(copy.deepcopy(narrow).float())
    ours, theirs = ((steps(m) - exact).norm() for m in (linfuse.load_model(narrow), narrow))
    assert ours < 1.25 * theirs


class Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.key_heads = Counter(), set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if "scaled_dot_product" in name:
            name = "attention"
            self.key_heads.add(args[1].shape[1])
        if not function.is_view and name != "_unsafe_view":
            self.names[name] += 1
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(("dtype", "casts"), [(torch.float32, 0), (torch.bfloat16, 2)])
def test_what_a_block_adds_to_a_padded_step(dtype, casts):
    def kernels(layers):
        original = original_model("llama", num_hidden_layers=layers).to(dtype)
        model = linfuse.load_model(original, "int8")
        tokens, mask = left_padded_batch().values()
        # It leaves its hooks in place.
        prompt = model(tokens[:, :-1], mask[:, :-1], output_hidden_states=True)
        with Kernels() as seen:
            model(tokens[:, -1:], mask, **{CACHE: prompt[CACHE]})
        assert seen.key_heads == {2}
        return seen.names

    expected = Counter(_eager_linear=4, bmm=1, cat=2, attention=1, _to_copy=casts)
    assert kernels(3) - kernels(2) == expected


def test_a_replayed_step_repeats_no_keys(llama, monkeypatch, device):
    recorder, model = Counted(monkeypatch), llama.load(device=device)
    seen = []

    def note(*args, **kwargs):
        seen.append(args[1].shape[1:3])
        return sdpa(*args, **kwargs)

    sdpa = functional.scaled_dot_product_attention
    monkeypatch.setattr(stock_code, "_STOCK_PACKAGES", {*stock_code._STOCK_PACKAGES, __name__})
    monkeypatch.setattr(functional, "scaled_dot_product_attention", note)
    scored(model)
    assert recorder.replays == REPLAYS
    assert seen[-2:] == [(2, 64)] * 2  # the fixed cache's heads and length, in both blocks


@pytest.mark.parametrize("family", ["phi3", "gemma3_text"])
def test_dora_and_trained_norms_in_a_mixed_batch(family, tmp_path, device):
    base = tmp_path / "base"
    original_model(family).save_pretrained(base)
    kinds = {
        "dora": {"use_dora": True},
        "norms": {"modules_to_save": ["input_layernorm", "post_attention_layernorm", "q_norm"]},
    }
    adapters = {
        name: save_adapter(base, tmp_path / name, target_modules="all-linear", **fields)
        for name, fields in kinds.items()
    }
    names = ["dora", "__base__", "norms", "dora"]
    actual = steps(linfuse.load_model(base, None, adapters, device=device), adapter_names=names)
    for row, name in enumerate(names[:3]):
        expected = steps(peft_alone(base_model(base), adapters.get(name)).to(device))
        assert_logits_close(actual[:, row], expected[:, row])


def test_hidden_states_and_attentions(device):
    original = original_model("llama", device)
    model, tokens = linfuse.load_model(original), random_tokens(device=device)
    for kind, name in ("sdpa", "hidden_states"), ("eager", "attentions"):
        for each in model, original:
            each.set_attn_implementation(kind)
        ours, theirs = (m(tokens, **{f"output_{name}": True})[name] for m in (model, original))
        assert len(theirs) >= 2
        assert_logits_close(torch.stack(ours), torch.stack(theirs))


def bent(y):
    return (y[0].sin(), *y[1:]) if isinstance(y, tuple) else y.sin()


def bending(function):
    return functools.wraps(function)(lambda *args, **kwargs: bent(function(*args, **kwargs)))


class Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return bent(self.inner(*args, **kwargs))


CHANGES = {
    "hook": lambda model, name: model.get_submodule(name).register_forward_hook(
        lambda _, args, y: bent(y)
    ),
    "wrapper": lambda model, name: model.set_submodule(name, Wrapper(model.get_submodule(name))),
    "forward": lambda model, name: setattr(
        model.get_submodule(name), "forward", bending(model.get_submodule(name).forward)
    ),
}
PARTS = ["input_layernorm", "post_attention_layernorm", "self_attn", "mlp", "mlp.down_proj"]
PARTS += [f"self_attn.{name}" for name in ("k_proj", "o_proj", "q_norm")]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("part", PARTS)
def test_a_changed_part_acts(part, change):
    original = original_model("qwen3")
    model = linfuse.load_model(original)
    before = steps(model)
    for each in model, original:
        CHANGES[change](each, f"model.layers.0.{part}")
    assert not torch.allclose(steps(original), before, atol=1e-3)
    assert_logits_close(steps(model), steps(original))


def patched(owner, name):
    return mock.patch.object(owner, name, bending(getattr(owner, name)))


def registered():
    sdpa = transformers_private.attention_functions("sdpa")[0]
    return mock.patch.dict(AttentionInterface._global_mapping, sdpa=bending(sdpa))


PATCHES = {
    "norm": lambda: patched(modeling_llama.LlamaRMSNorm, "forward"),
    "attention": lambda: patched(modeling_llama.LlamaAttention, "forward"),
    "block": lambda: patched(modeling_llama.LlamaDecoderLayer, "forward"),
    "rope": lambda: patched(modeling_llama, "apply_rotary_pos_emb"),
    "rotate_half": lambda: patched(modeling_llama, "rotate_half"),
    "sdpa": registered,
    "global hook": lambda: register_module_forward_hook(
        lambda module, _, y: bent(y) if "Norm" in type(module).__name__ else y
    ),
}


@pytest.mark.parametrize("patch", PATCHES)
def test_a_patch_of_transformers_acts(patch):
    original = original_model("llama")
    model = linfuse.load_model(original)
    before = steps(model)
    with PATCHES[patch]():
        assert not torch.allclose(steps(original), before, atol=1e-3)
        assert_logits_close(steps(model), steps(original))


def test_custom_code_with_a_familys_class_name_is_not_fused():
    class LlamaMLP(modeling_llama.LlamaMLP):
        def forward(self, x):
            return bent(super().forward(x))

    original = original_model("llama")
    original.model.layers[0].mlp.__class__ = LlamaMLP
    assert_logits_close(steps(linfuse.load_model(original)), steps(original))


@pytest.mark.parametrize("name", ["model.layers.1", "model.layers.1.self_attn"])
def test_a_hook_may_write_to_the_mask(name):
    def hide(_, args, kwargs):
        kwargs["attention_mask"][0, ..., :3] = False

    original = original_model("llama", num_hidden_layers=3)
    model = linfuse.load_model(original)
    for each in model, original:
        each.get_submodule(name).register_forward_pre_hook(hide, with_kwargs=True)
    assert_logits_close(steps(model), steps(original))


@pytest.mark.parametrize("family", ["llama", "gemma"])
def test_a_write_to_a_norm_acts(family, device):
    original = original_model(family, device)
    model = linfuse.load_model(original)
    steps(model)
    for each in model, original:
        each.model.layers[0].input_layernorm.weight.data.add_(0.5)
    assert_logits_close(steps(model), steps(original))


@pytest.mark.parametrize(
    "options", [{}, {"weights": "int4", "zero_point": True}, {"weights": "nvfp4"}], ids=str
)
def test_a_state_with_siblings_apart_loads(options):
    original = original_model("gemma", attention_bias=True)
    with mock.patch.object(conversion._Converter, "fuse_layers"):
        apart = linfuse.load_model(original, **options)
    for parameter in original.parameters():
        parameter.neg_()
    model, state = linfuse.load_model(original, **options), apart.state_dict()
    assert not torch.allclose(steps(model), steps(apart), atol=1e-3)
    model.load_state_dict(state)
    assert_logits_close(steps(model), steps(apart))
    del state["model.layers.0.self_attn.k_proj.bias"]
    with pytest.raises(RuntimeError, match="qkv_proj, so the state must have a matching bias"):
        model.load_state_dict(state, strict=False)


@pytest.mark.parametrize("weights", [None, "int8"])
def test_batch_invariant_layers(llama, weights, device):
    model = llama.load(weights=weights, batch_invariant=True, device=device)
    layers = [each for each in model.modules() if isinstance(each, linfuse.nn.Linear)]
    with mock.patch.object(linfuse.nn, "linear", wraps=linfuse.linear) as linear:
        model(random_tokens(device=device), adapter_names=MIXED)
    assert [call.kwargs["batch_invariant"] for call in linear.call_args_list] == [True] * len(
        layers
    )
    x = torch.randn(70, layers[0].in_features, device=device)
    assert torch.equal(layers[0](x)[:1], layers[0](x[:1]))


def test_batch_invariant_is_true_or_false(llama):
    with pytest.raises(TypeError, match="load_model: batch_invariant is 'yes', expected True or"):
        llama.load(batch_invariant="yes")
