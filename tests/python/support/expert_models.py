"""Models with experts, and their weights as Transformers would hold them."""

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
