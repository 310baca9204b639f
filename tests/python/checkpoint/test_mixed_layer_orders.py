"""A GPTQ model with layers of one shape, of which only some are in activation order."""

import pytest
import torch
from stored_checkpoints import gptq
from tiny_models import MIXED, Checkpoint, assert_logits_close, random_tokens


@pytest.mark.parametrize("length", [1, 5, 40])
def test_plain_layers_beside_ones_in_activation_order(stored, device, length):
    checkpoint = stored(gptq(shuffle=True))
    _, plain = gptq()
    for name in [name for name in checkpoint.codes if ".layers.0." in name]:
        checkpoint.put(name, plain)
    folder = Checkpoint(checkpoint.save(), checkpoint.adapters)
    model, exact = folder.load(device=device, dtype=torch.half), folder.load()
    first, second = (layer.mlp.down_proj.weight for layer in model.model.layers)
    assert first.shape == second.shape
    assert first.g_idx is None
    assert second.g_idx is not None
    checkpoint.assert_logits_match(exact)

    tokens = random_tokens().repeat(1, length)[:, :length]
    for names in None, MIXED:
        logits = model(tokens.to(device), adapter_names=names).logits
        assert_logits_close(logits.float().cpu(), exact(tokens, adapter_names=names).logits, 1e-2)
