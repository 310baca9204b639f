"""Which experts run on `moe`, and what a model with them does."""

import gc
import weakref

import pytest
import torch
from expert_models import expert_weights, round_experts, routed_experts, save_wide
from family_models import tiny_config, tiny_model
from stored_checkpoints import dequantised_weights, quantised_layers
from tiny_models import (
    assert_logits_close,
    base_model,
    peft_alone,
    random_tokens,
    save_adapter,
)
from transformers import AutoModel
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

import linfuse
from linfuse._checkpoint.stored_layers import PackScheme
from linfuse._hf.experts import kinds, routers
from linfuse._hf.experts.conversion import replace_experts
from linfuse._hf.layer_options import LayerOptions
from linfuse._hf.routing import ForwardPass, holding, running

NAMES = ["a", "__base__", "a", "__base__"]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    root = tmp_path_factory.mktemp("qwen")
    save_adapter(save_wide(root / "base", "qwen3_moe"), root / "a", target_modules="all-linear")
    return root


def load(root, weights=None, **options):
    return linfuse.load_model(root / "base", weights, {"a": root / "a"}, **options)


@pytest.mark.parametrize("format", ["int4", "fp8", "mxfp4", "nvfp4", "nf4"])
def test_quantising_on_load(qwen, format, device):
    model, theirs, tokens = (
        load(qwen, format, device=device),
        base_model(qwen / "base"),
        random_tokens(),
    )
    for name, experts in routed_experts(model).items():
        size = {"group_size": 64} if format == "int4" else {}
        round_experts(theirs.get_submodule(name), experts, format, **size)
    for name, rows in dequantised_weights(model).items():
        theirs.get_submodule(name).weight.data = rows
    expected = peft_alone(theirs, qwen / "a")(tokens).logits
    assert_logits_close(model(tokens.to(device), adapter_names="a").logits.cpu(), expected)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("deepseek_v4", {"swiglu_limit": 0.5}),
        ("hy_v4", {"swiglu_limit": 0.5}),
        ("beam", {"mlp_layer_types": ["sparse"] * 2}),
        ("openai_privacy_filter", {"swiglu_limit": 0.5}),
        ("nemotron_h", {"mlp_hidden_act": "relu"}),
        ("mixtral", {"hidden_act": "gelu_pytorch_tanh"}),
    ],
)
def test_other_gates(family, fields):
    with torch.device("meta"):
        outline = AutoModel.from_config(tiny_config(family, **fields))
    name = next(iter(kinds.find_experts(outline)))
    theirs = outline.get_submodule(name).to_empty(device="cpu").requires_grad_(False)
    for parameter in theirs.parameters():
        parameter.normal_(std=0.2)
    holder = torch.nn.ModuleDict({"experts": theirs})
    options = LayerOptions(PackScheme("dense"), 1, 1, torch.device("cpu"))
    ours = replace_experts(holder, "experts", kinds.experts_kind(theirs), options, {})
    routed = torch.randn(9, ours.kind.hidden), torch.randint(4, (9, 2)), torch.rand(9, 2)
    assert_logits_close(ours(*routed), theirs(*routed), 1e-5)


def unknown_activation(_):
    return tiny_model("mixtral", hidden_act="relu2")


def unlisted_gate(monkeypatch):
    monkeypatch.delitem(kinds._OWN_GATES, "GptOssExperts")
    return tiny_model("gpt_oss")


def gate_that_has_changed(monkeypatch):
    monkeypatch.setitem(kinds._OWN_GATES, "GptOssExperts", lambda _: kinds.Gate("silu", 7, 1.702))
    return tiny_model("gpt_oss")


def patched_gate(monkeypatch):
    monkeypatch.setattr(GptOssExperts, "_apply_gate", lambda _, both: both[..., ::2].tanh())
    return tiny_model("gpt_oss")


@pytest.mark.parametrize(
    "make", [unknown_activation, unlisted_gate, gate_that_has_changed, patched_gate]
)
def test_a_gate_is_never_guessed(make, monkeypatch, tmp_path):
    theirs, base, tokens = make(monkeypatch), tmp_path / "base", random_tokens()
    theirs.save_pretrained(base)
    kind = type(theirs.model.layers[0].mlp.experts).__name__
    model = linfuse.load_model(base)
    assert not routed_experts(model)
    assert_logits_close(model(tokens).logits, theirs(tokens).logits)
    save_adapter(base, tmp_path / "a", target_modules=[], target_parameters=["experts.down_proj"])
    with pytest.raises(ValueError, match=rf"not supported on model.layers.0.mlp.experts, a {kind}"):
        model.load_adapter("a", tmp_path / "a")
    with pytest.warns(match=f"leaves {kind} to Transformers"):
        linfuse.load_model(base, "int8")


def test_a_given_model_is_left_as_it_was_and_keeps_its_hooks(qwen):
    theirs, tokens, calls = base_model(qwen / "base"), random_tokens(), []
    theirs.model.layers[1].mlp.experts.register_forward_hook(lambda *_: calls.append(1))
    expected, model = theirs(tokens).logits, linfuse.load_model(theirs)
    assert list(routed_experts(model)) == ["model.layers.0.mlp.experts"]
    calls.clear()
    assert_logits_close(model(tokens).logits, expected)
    assert calls == [1]
    model.model.layers[0].mlp.experts.down_proj.zero_()
    assert torch.equal(theirs(tokens).logits, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_batch_invariant_experts_and_routers(qwen, dtype, device):
    model = load(qwen, "int8", dtype=dtype, device=device, batch_invariant=True)
    block, x = model.model.layers[0].mlp, torch.randn(4, 50, 128, dtype=dtype, device=device)

    def run(x, names):
        with (
            model._adapter_registry.select(names, len(x)) as selection,
            holding(running, ForwardPass(selection, *x.shape[:2])),
        ):
            return block(x)

    whole = run(x, NAMES)
    assert torch.equal(run(x[:1, :1], ["a"]), whole[:1, :1])
    assert torch.equal(run(x[1:2, :1], None), whole[1:2, :1])
    assert not torch.equal(run(x[:1, :1], None), whole[:1, :1])


def test_a_router_that_stays_in_fp32_in_a_16_bit_model(tmp_path, device):
    tiny_model("glm4_moe").save_pretrained(tmp_path / "base")
    save_adapter(tmp_path / "base", tmp_path / "a", target_modules=["gate"])
    model, x = load(tmp_path, dtype="bf16", device=device), torch.randn(4, 5, 32).bfloat16()
    theirs = peft_alone(base_model(tmp_path / "base"), tmp_path / "a").model.model.layers[1].mlp
    with (
        model._adapter_registry.select("a", 4) as selection,
        holding(running, ForwardPass(selection, 4, 5)),
        torch.autocast(device, torch.bfloat16),
    ):
        logits = model.model.layers[1].mlp.gate(x.to(device))[0]
    assert_logits_close(logits.cpu(), theirs.gate(x.float())[0], 1e-5)


def test_router_logits_are_those_of_each_rows_adapter(qwen):
    tokens, options = random_tokens(), {"output_router_logits": True}
    expected = peft_alone(base_model(qwen / "base"), qwen / "a")(tokens, **options).router_logits
    actual = load(qwen)(tokens, adapter_names="a", **options).router_logits
    assert_logits_close(torch.stack(actual), torch.stack(expected))


def test_a_router_that_passes_its_adapter_by_raises(qwen, monkeypatch):
    model = load(qwen)
    monkeypatch.setattr(
        routers._TakingProducts,
        "__torch_function__",
        lambda _, f, t, a=(), k=None: f(*a, **k or {}),
    )
    with pytest.raises(RuntimeError, match=r"mlp\.gate made 0 products"):
        model(random_tokens(), adapter_names=NAMES)


def test_a_router_that_is_a_linear_layer_stays_dense(tmp_path):
    tiny_model("hunyuan_v1_moe", head_dim=16, moe_topk=2).save_pretrained(tmp_path)
    block = linfuse.load_model(tmp_path, "int8").model.layers[0].mlp
    assert isinstance(block.gate.wg.weight, torch.Tensor)
    assert isinstance(block.experts.down_proj, linfuse.Weight)


@pytest.mark.parametrize("weights", [None, "int8"])
def test_experts_keep_their_type_and_device(qwen, weights):
    model, tokens = load(qwen, weights), random_tokens()
    experts, expected = model.model.layers[0].mlp.experts, model(tokens).logits
    for target in torch.float16, "meta":
        with pytest.raises(RuntimeError, match=r"fixed to torch\.float32 on cpu"):
            experts.to(target)
    assert experts.float() is experts
    assert torch.equal(model(tokens).logits, expected)


def test_parameters_and_footprint(qwen):
    theirs = base_model(qwen / "base")
    dense, small = (linfuse.load_model(qwen / "base", weights) for weights in (None, "int4"))
    assert dense.num_parameters() == small.num_parameters() == theirs.num_parameters()
    weights = [layer.weight for layer in quantised_layers(small)]
    weights += [w for m in routed_experts(small).values() for w in m.packed_weights().values()]
    saved = sum(4 * each.shape.numel() - each.nbytes for each in weights)
    assert dense.get_memory_footprint() - small.get_memory_footprint() == saved
    assert saved > 0.7 * theirs.get_memory_footprint()
    before = small.get_memory_footprint()
    small.load_adapter("a", qwen / "a")
    stored = (qwen / "a/adapter_model.safetensors").stat().st_size
    assert small.get_memory_footprint() - before > 0.9 * stored


def test_dropping_the_model_frees_its_experts_at_once(qwen):
    gc.disable()
    try:
        model = load(qwen, "int8")
        model(random_tokens(), adapter_names=NAMES)
        block = model.model.layers[0].mlp
        references = [weakref.ref(each) for each in (block.experts.down_proj, block.gate.weight)]
        del model, block
        assert [each() for each in references] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_states(tmp_path, family):
    tiny_model(family).save_pretrained(tmp_path)
    dense, quantised = linfuse.load_model(tmp_path), linfuse.load_model(tmp_path, "nvfp4")
    original = {k: v for k, v in base_model(tmp_path).state_dict().items() if ".experts." in k}
    torch.testing.assert_close({key: dense.state_dict()[key] for key in original}, original)
    state, expected = quantised.state_dict(), expert_weights(quantised)

    quantised.load_state_dict(original, strict=False)
    assert not expert_weights(quantised)
    quantised.load_state_dict(state)
    torch.testing.assert_close(expert_weights(quantised), expected, rtol=0, atol=0)

    experts = {key: value for key, value in state.items() if ".experts." in key}
    with pytest.raises(RuntimeError, match="quantised, but the model is dense"):
        dense.load_state_dict(experts, strict=False)
    with pytest.raises(RuntimeError, match=r"weight_global_scale.* this layer holds"):
        linfuse.load_model(tmp_path, "int8").load_state_dict(experts, strict=False)
    with pytest.raises(RuntimeError, match=r"Missing key.*down_proj\.weight_codes"):
        quantised.load_state_dict({k: v for k, v in state.items() if "down_proj." not in k})
