"""An adapter beside the very model that it was saved from, which is the judge."""

import torch
from peft import LoraConfig, get_peft_model
from tiny_models import assert_logits_close, without_peft_advice


def trained(base, folder, config=None, save="auto", **fields):
    """Moves every parameter that PEFT would train, and saves the adapter."""
    torch.manual_seed(1)
    with without_peft_advice():
        model = get_peft_model(base, config or LoraConfig(**fields))
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += 0.1 * torch.randn_like(parameter)
        model.save_pretrained(folder, save_embedding_layers=save)
    return model.eval().requires_grad_(False)


def assert_rows_match(outputs, judges, rows, fraction=1e-4):
    """Each is as wide as the widest, and -inf beyond its own."""
    expected = [judge(**row)[0][0] for judge, row in zip(judges, rows, strict=True)]
    assert outputs.shape[-1] == max(each.shape[-1] for each in expected)
    for actual, own in zip(outputs.cpu(), expected, strict=True):
        assert_logits_close(actual[..., : own.shape[-1]], own, fraction)
        assert actual[..., own.shape[-1] :].isneginf().all()
