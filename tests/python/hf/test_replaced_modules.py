"""After a user changes a model's modules, an adapter still applies or the call raises."""

import pytest
import torch
from adapter_kinds import BASE, Kinds
from tiny_models import VOCABULARY, assert_logits_close, base_model, random_tokens


@pytest.fixture(scope="module")
def kinds(llama, tmp_path_factory):
    return Kinds(llama, "llama", tmp_path_factory.mktemp("kinds"))


class Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


def assert_matches_peft(model, kinds, kind):
    names, tokens = [kind, BASE], random_tokens(2)
    logits = model(tokens.to(model.device), adapter_names=names).logits
    assert_logits_close(logits.cpu(), kinds.expected(names, lambda peft: peft(tokens).logits))


@pytest.mark.parametrize(
    ("path", "kind", "other"),
    [
        ("model.embed_tokens", "embedding", "plain"),
        ("model.embed_tokens", "saved_ends", "head"),
        ("lm_head", "head", "embedding"),
        ("lm_head", "saved_head", "plain"),
        ("model.layers.1.self_attn.k_proj", "plain", "rslora"),
        ("model.layers.0.mlp.down_proj", "plain", "rslora"),
        ("model.layers.0.mlp", "rslora", "head"),
        ("model.layers.1", "plain", "head"),
    ],
)
def test_a_new_module_refuses_the_adapters_of_the_old(kinds, device, path, kind, other):
    model, tokens = kinds.load(kind, other, device=device), random_tokens(2, device=device)
    old, new = model.get_submodule(path), base_model(kinds.checkpoint.folder).get_submodule(path)
    model.set_submodule(path, new.requires_grad_(False).to(device))
    message = f"it changes {path}.*, which the model no longer has"
    for call in model, model.generate:
        with pytest.raises(ValueError, match=f"adapter '{kind}': {message}"):
            call(tokens, adapter_names=[BASE, kind])
    with pytest.raises(ValueError, match=message):
        model.load_adapter("again", kinds.folder(kind))
    assert_matches_peft(model, kinds, other)
    model.set_submodule(path, old)
    assert_matches_peft(model, kinds, kind)


def test_transformers_own_setters(kinds):
    model = kinds.load("embedding", "head")
    model.backup = model.get_input_embeddings()
    model.set_input_embeddings(torch.nn.Embedding(VOCABULARY, 48))
    model.set_output_embeddings(torch.nn.Linear(48, VOCABULARY))
    for kind in "embedding", "head":
        with pytest.raises(ValueError, match="which the model no longer has"):
            model(random_tokens(1), adapter_names=[kind])


def test_a_module_replaced_during_a_call(kinds):
    model = kinds.load("embedding")

    def replace(_, scores):
        model.set_input_embeddings(torch.nn.Embedding(VOCABULARY, 48))
        return scores

    options = {"adapter_names": ["embedding"], "max_new_tokens": 2, "logits_processor": [replace]}
    with pytest.raises(ValueError, match="which the model no longer has"):
        model.generate(random_tokens(1), **options)


def test_a_wrapped_module_keeps_its_adapters(kinds):
    model = kinds.load("plain", "dora_ends")
    for path in "model.embed_tokens", "model.layers.0.self_attn.qkv_proj", "model.layers.1":
        model.set_submodule(path, Wrapper(model.get_submodule(path)))
    assert_matches_peft(model, kinds, "plain")
    assert_matches_peft(model, kinds, "dora_ends")


def test_dora_notices_a_new_weight(kinds):
    model, tokens = kinds.load("dora", "dora_ends"), random_tokens(1)
    model.to("cpu").tie_weights()
    assert_matches_peft(model, kinds, "dora_ends")
    model.model.embed_tokens.weight = torch.nn.Parameter(torch.randn(VOCABULARY, 48), False)
    model.tie_weights()
    model.model.layers[0].self_attn.o_proj.weight.mul_(2)
    for kind in "dora", "dora_ends":
        with pytest.raises(ValueError, match="has changed since its DoRA norms were computed"):
            model(tokens, adapter_names=[kind])


@torch.inference_mode()
def test_dora_notices_a_write_in_inference_mode(kinds):
    model = kinds.load("dora")
    model.model.layers[0].self_attn.o_proj.weight.mul_(2)
    with pytest.raises(ValueError, match="has changed since its DoRA norms were computed"):
        model(random_tokens(1), adapter_names=["dora"])


def test_a_new_fused_layer_runs(llama):
    model, original = llama.load(), base_model(llama.folder).requires_grad_(False)
    attention = original.model.layers[0].self_attn
    attention.v_proj.weight.mul_(2)
    new = torch.nn.Linear(48, 96, bias=False).requires_grad_(False)
    new.weight.copy_(torch.cat([getattr(attention, f"{name}_proj").weight for name in "qkv"]))
    model.model.layers[0].self_attn.qkv_proj = new
    assert_logits_close(model(random_tokens()).logits, original(random_tokens()).logits)


def test_a_part_of_a_fused_mlp_cannot_be_assigned(llama):
    with pytest.raises(AttributeError, match="up_proj is fused into gate_up_proj"):
        llama.load().model.layers[0].mlp.up_proj = torch.nn.Linear(48, 70)


def test_gpt2_keeps_its_activation_after_a_new_layer(tiny):
    model, original = tiny["gpt2"].load(), base_model(tiny["gpt2"].folder).requires_grad_(False)
    model.transformer.h[0].mlp.c_fc = original.transformer.h[0].mlp.c_fc
    assert_logits_close(model(random_tokens()).logits, original(random_tokens()).logits)


def test_resizing_is_refused_and_changes_nothing(kinds):
    model = kinds.load("embedding")
    assert model.resize_token_embeddings(VOCABULARY) is model.get_input_embeddings()
    for size in {"new_num_tokens": VOCABULARY + 1}, {"pad_to_multiple_of": 8}:
        with pytest.raises(NotImplementedError, match=f"keeps its {VOCABULARY} tokens"):
            model.resize_token_embeddings(**size)
    assert_matches_peft(model, kinds, "embedding")
