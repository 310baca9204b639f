"""Wherever memory runs out while an adapter comes in, the model serves on."""

import itertools

import pytest
import torch
from adapter_kinds import BASE, Kinds
from tiny_models import random_tokens

import linfuse
from linfuse._hf.saved_modules import SavedCopies

ALLOCATIONS = [
    (linfuse.AdapterPool, "_prepare"),
    (linfuse.AdapterPool, "_load_prepared"),
    (linfuse.Weight, "dequantize"),
    (SavedCopies, "_allocate"),
]


@pytest.fixture(scope="module")
def kinds(llama, tmp_path_factory):
    return Kinds(llama, "llama", tmp_path_factory.mktemp("kinds"))


def succeeds_with(allocations, function):
    """Whether `function` gets by with that many allocations."""
    made = itertools.count()

    def limited(original):
        def allocate(*args, **kwargs):
            if next(made) >= allocations:
                raise torch.OutOfMemoryError
            return original(*args, **kwargs)

        return allocate

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in ALLOCATIONS:
            patch.setattr(owner, name, limited(getattr(owner, name)))
        try:
            function()
        except torch.OutOfMemoryError:
            return False
    return True


def logits(model, name):
    return model(random_tokens(2, device=model.device), adapter_names=[name, BASE]).logits


def pool_bytes(model):
    return sum(m.adapters.nbytes for m in model.modules() if isinstance(m, linfuse.nn.Linear))


@pytest.mark.parametrize("kind", ["dora", "saved_ends"])
def test_in_load_adapter(kinds, kind, device):
    model = kinds.load("plain", weights="int8", slots=2, device=device)
    before, taken = logits(model, "plain"), pool_bytes(model)
    for allocations in itertools.count():
        if succeeds_with(allocations, lambda: model.load_adapter(kind, kinds.folder(kind))):
            break
        assert torch.equal(logits(model, "plain"), before)
        assert pool_bytes(model) == taken
        with pytest.raises(ValueError, match="is not loaded"):
            logits(model, kind)
    assert allocations > 10
    untroubled = kinds.load(kind, weights="int8", device=device)
    assert torch.equal(logits(model, kind), logits(untroubled, kind))


@pytest.mark.parametrize("kind", ["dora", "saved_ends"])
def test_in_a_batch_that_takes_anothers_slot(kinds, kind, device):
    model = kinds.load("plain", kind, slots=1, device=device)
    before = logits(model, "plain")
    for allocations in itertools.count():
        if succeeds_with(allocations, lambda: logits(model, kind)):
            break
        assert torch.equal(logits(model, "plain"), before)
    assert allocations >= 10
    assert torch.equal(logits(model, kind), logits(kinds.load(kind, device=device), kind))
