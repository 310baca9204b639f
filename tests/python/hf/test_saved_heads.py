"""Whole heads and embeddings, and their own limit."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from adapter_kinds import BASE, Kinds
from safetensors.torch import load_file, save_file
from tiny_models import assert_logits_close, random_tokens, save_adapter
from torch.fx.experimental.proxy_tensor import make_fx

from linfuse._hf.routing import ForwardPass, holding, running

HEADS = ["saved_head", "saved_ends", "saved_tied"]


@pytest.fixture(scope="module")
def kinds(llama, tmp_path_factory):
    return Kinds(llama, "llama", tmp_path_factory.mktemp("kinds"))


def check(model, kinds, *names):
    tokens = random_tokens(len(names))
    logits = model(tokens.to(model.device), adapter_names=list(names)).logits
    assert_logits_close(logits.cpu(), kinds.expected(names, lambda peft: peft(tokens).logits))


@pytest.mark.parametrize(("slots", "head_slots"), [(4, 2), (3, 3)])
def test_more_heads_than_places(kinds, device, slots, head_slots):
    model = kinds.load(*HEADS, "plain", slots=slots, head_slots=head_slots, device=device)
    for step in range(6):
        check(model, kinds, HEADS[step % 3], "plain", BASE, HEADS[(step + 1) % 3])


def test_a_batch_of_too_many_heads_is_refused(kinds):
    model = kinds.load(*HEADS, head_slots=2)
    with pytest.raises(ValueError, match="uses 3 saved heads, but the model has 2 head_slots"):
        check(model, kinds, *HEADS)
    check(model, kinds, *HEADS[1:])


def test_no_head_slots(kinds):
    model = kinds.load("head", head_slots=0)
    with pytest.raises(ValueError, match="replaces lm_head, but load_model's head_slots is 0"):
        model.load_adapter("saved_head", kinds.folder("saved_head"))
    check(model, kinds, "head")


@pytest.mark.parametrize("head_slots", [-1, 1.5, None, True])
def test_a_bad_limit(kinds, head_slots):
    with pytest.raises(ValueError, match=r"head_slots is .*, expected an integer"):
        kinds.load(head_slots=head_slots)


def test_a_head_first_used_in_inference_mode_can_be_replaced(kinds):
    with torch.inference_mode():
        model = kinds.load(*HEADS, head_slots=1)
    check(model, kinds, "saved_ends")


def test_threads_may_compete_for_heads(kinds, device):
    model = kinds.load(*HEADS, slots=3, head_slots=1, device=device)
    for name in HEADS:
        kinds.peft(name)

    def work(offset):
        for step in range(6):
            check(model, kinds, HEADS[(step + offset) % 3])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))


def test_a_head_that_overflows_reaches_no_other_row(kinds, tmp_path, device):
    save_adapter(kinds.checkpoint.folder, tmp_path, modules_to_save=["lm_head"])
    tensors = {k: v.clone() for k, v in load_file(tmp_path / "adapter_model.safetensors").items()}
    tensors["base_model.model.lm_head.weight"].fill_(3e38)
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    model, tokens = kinds.load("saved_head", device=device), random_tokens(3, device=device)
    model.load_adapter("huge", tmp_path)
    logits = model(tokens, adapter_names=["huge", BASE, "saved_head"]).logits
    assert not logits[0].isfinite().all()
    assert_logits_close(logits[1:], model(tokens[1:], adapter_names=[BASE, "saved_head"]).logits)


def test_a_recorded_step_follows_new_rows_and_new_adapters(kinds):
    """A trace keeps addresses and host decisions, as a CUDA graph does."""
    model, tokens = kinds.load(*HEADS, "dora_ends", slots=2, head_slots=1), random_tokens(3)

    def ends(model):
        return model.lm_head(model.get_input_embeddings()(tokens))

    def ends_with(names, run):
        with (
            model._adapter_registry.select(names, 3) as selection,
            holding(running, ForwardPass(selection, *tokens.shape)),
        ):
            return selection.row_slots, run(selection)

    first, second = ["saved_ends", "dora_ends", BASE], [BASE, "saved_tied", "embedding"]
    row_slots, step = ends_with(first, lambda _: make_fx(lambda: ends(model))())
    assert_logits_close(step(), kinds.expected(first, ends))
    for name in "saved_ends", "saved_head", "dora_ends":
        model.unload_adapter(name)
    model.load_adapter("embedding", kinds.folder("embedding"))
    ends_with(second, lambda selection: row_slots.copy_(selection.row_slots))
    assert_logits_close(step(), kinds.expected(second, ends))
