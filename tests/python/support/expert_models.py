"""Models with experts, and their weights as Transformers would hold them."""

import torch
from family_models import tiny_model
from stored_checkpoints import dequantised_weights

import linfuse
from linfuse._hf.experts.layers import RoutedExperts


def routed_experts(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, RoutedExperts)}


def round_experts(original, routed, format, **options):
    """Gives Transformers' module the values that its experts should have in that format."""
    assert len(routed.packed_weights()) == 2
    for name in routed.packed_weights():
        matrices = getattr(original, name).data
        matrices = matrices.mT if original.is_transposed else matrices
        for matrix in matrices:
            matrix.copy_(linfuse.pack(matrix.contiguous(), format, **options).dequantize())


def expert_weights(model, dtype=torch.float32):
    """The quantised ones, as Transformers' parameters of those names would be."""
    return {
        f"{name}.{parameter}": module.kind.as_matrices(weight.dequantize(dtype)).cpu()
        for name, module in routed_experts(model).items()
        for parameter, weight in module.packed_weights().items()
    }


def assert_quantised_weights_are(model, theirs, dtype=torch.float32):
    """Bit for bit those of a Transformers model, once they are rounded to `dtype`."""
    ours = {f"{name}.weight": rows for name, rows in dequantised_weights(model).items()}
    ours |= expert_weights(model)
    assert ours
    parameters = dict(theirs.named_parameters())
    assert [n for n, w in ours.items() if not torch.equal(w.to(dtype), parameters[n])] == []


def save_wide(folder, family, dtype=torch.float32, **fields):
    """Its rows hold several groups."""
    sizes = {"hidden_size": 128, "intermediate_size": 192, "initializer_range": 0.05}
    if family.startswith(("qwen", "deepseek")):
        sizes |= {"moe_intermediate_size": 192}
    tiny_model(family, **sizes | {"head_dim": 32} | fields).to(dtype).save_pretrained(folder)
    return folder
