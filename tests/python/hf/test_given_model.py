"""A model that its owner changed before handing it over keeps those changes, or is refused."""

import pytest
import torch
from tiny_models import assert_logits_close, base_model, random_tokens
from trained import trained
from transformers.models.llama import modeling_llama

import linfuse


class LlamaMLP(modeling_llama.LlamaMLP):
    def forward(self, x):
        return 2 * super().forward(x)


class Doubling(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def triple(_module, _args, output):
    return 3 * output


def first_block(model):
    return next(m for m in model.modules() if hasattr(m, "mlp"))


CHANGES = {
    "activation": ("llama", lambda b: setattr(b.mlp, "act_fn", torch.nn.Tanh())),
    "ungated activation": ("gpt2", lambda b: setattr(b.mlp, "act", torch.nn.Tanh())),
    "class of the same name": ("llama", lambda b: setattr(b.mlp, "__class__", LlamaMLP)),
    "kind of gate": ("llama", lambda b: setattr(b.mlp.gate_proj, "__class__", Doubling)),
    "kind of key": ("llama", lambda b: setattr(b.self_attn.k_proj, "__class__", Doubling)),
    "hook on the mlp": ("llama", lambda b: b.mlp.register_forward_hook(triple)),
    "hook on the activation": ("llama", lambda b: b.mlp.act_fn.register_forward_hook(triple)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_block_computes_what_it_did(tiny, tmp_path, name):
    family, change = CHANGES[name]
    original, base, tokens = *(base_model(tiny[family].folder) for _ in "ab"), random_tokens()
    for each in original, base:
        change(first_block(each))
    judge = trained(base, tmp_path, target_modules=["q_proj", "up_proj", "c_fc"])
    model = linfuse.load_model(original, adapters={"a": tmp_path})
    assert_logits_close(model(tokens).logits, original(tokens).logits)
    assert_logits_close(model(tokens, adapter_names="a").logits, judge(tokens).logits)


def test_the_other_blocks_are_fused(llama):
    original = base_model(llama.folder)
    original(random_tokens(), output_hidden_states=True)  # leaves Transformers' hooks
    first_block(original).mlp.act_fn = torch.nn.Tanh()
    blocks = linfuse.load_model(original).model.layers
    assert [hasattr(block.mlp, "gate_up_proj") for block in blocks] == [False, True]
    assert all(hasattr(block.self_attn, "qkv_proj") for block in blocks)


@pytest.mark.parametrize("path", ["forward", "generate", "model.layers.0.forward"])
def test_a_patched_method_is_refused_until_it_is_put_back(llama, path):
    original, (owner, _, name) = base_model(llama.folder), path.rpartition(".")
    module = original.get_submodule(owner)
    method = getattr(module, name)
    setattr(module, name, torch.no_grad()(method))
    with pytest.raises(ValueError, match=f"assigned to {path}, and would bypass the adapters"):
        linfuse.load_model(original)
    setattr(module, name, method)
    options = {"adapter_names": "wide", "max_new_tokens": 4}
    actual = linfuse.load_model(original, adapters=llama.adapters).generate(
        random_tokens(), **options
    )
    assert torch.equal(actual, llama.load().generate(random_tokens(), **options))


@pytest.mark.parametrize("path", ["model.layers.1.self_attn.o_proj", "lm_head"])
def test_a_hook_on_a_linear_layer_is_refused(llama, path):
    original = base_model(llama.folder)
    original.get_submodule(path).register_forward_hook(triple)
    with pytest.raises(ValueError, match=f"the hooks of {path} would be lost"):
        linfuse.load_model(original)
