"""One projection of a layer's experts, as a checkpoint holds it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from linfuse._checkpoint.stored_layers import (
    DenseLayer,
    LayerTensors,
    Method,
    QuantizedLayer,
    StoredLayer,
)
from linfuse._files.messages import abridged
from linfuse._native import FLOAT_DTYPES


@dataclass(frozen=True)
class DenseExperts:
    # For each expert, the matrices whose rows it stacks, such as gate and up.
    parts: list[list[DenseLayer]]
    # Whether each of those is a tensor of its own in the files.
    is_apart: bool

    def copy_to(self, out: torch.Tensor) -> None:
        """`out` is shaped as the model's parameter is."""
        for layers, matrix in zip(self.parts, out, strict=True):
            for layer, rows in zip(layers, matrix.chunk(len(layers)), strict=True):
                layer.weight.copy_to(rows)


@dataclass(frozen=True)
class QuantizedExperts:
    parts: list[list[QuantizedLayer]]


StoredExperts = DenseExperts | QuantizedExperts


def read_expert(method: Method | None, found: LayerTensors, is_transposed: bool) -> StoredLayer:
    """Takes all of its tensors. With `is_transposed`, the model keeps it as [K, N]."""
    rest, names = found.remaining, [tensor.name for tensor in found.remaining.values()]
    if rest.keys() == {"weight"} and rest["weight"].dtype in FLOAT_DTYPES:
        shape = (found.k, found.n) if is_transposed else (found.n, found.k)
        return DenseLayer(found.take("weight", FLOAT_DTYPES, shape))
    # GPT-OSS's blocks have their outputs first. Of other codes, a square's shape would not tell.
    if is_transposed and "weight_blocks" not in found:
        raise ValueError(
            f"the files hold {abridged(names)}, but experts that have their inputs first open "
            "only unquantised or in GPT-OSS's MXFP4"
        )
    layer = method.read_layer(found) if method else None
    if layer is None:
        raise ValueError(
            f"the config does not have {found.names[0]} quantised, but the files hold "
            f"{abridged(names)}"
        )
    if "bias" in rest and not rest["bias"].read().any():
        del rest["bias"]
    if rest:
        unused = sorted(tensor.name for tensor in rest.values())
        raise ValueError(f"{layer.scheme} has no use for {abridged(unused)}")
    return layer


def join_experts(name: str, parts: list[list[StoredLayer]], is_apart: bool) -> StoredExperts:
    """They run in one call, so they must be of one format."""
    dense = [[x for x in own if isinstance(x, DenseLayer)] for own in parts]
    quantized = [[x for x in own if isinstance(x, QuantizedLayer)] for own in parts]
    if not any(quantized):
        return DenseExperts(dense, is_apart)
    schemes = {x.scheme for own in quantized for x in own}
    if len(schemes) > 1 or any(dense):
        kinds = [*sorted(map(str, schemes)), *["unquantised"] * any(dense)]
        raise ValueError(f"the experts of {name} are {' and '.join(kinds)}, expected one format")
    if len({x.activation_scale for own in quantized for x in own}) > 1:
        quantized = [list(map(_without_activations, own)) for own in quantized]
    for index, (first, *others) in enumerate(quantized):
        if not all(other.can_stack_on(first) for other in others):
            raise ValueError(
                f"gate and up of expert {index} in {name} have different activation orders, "
                "expected one g_idx for both"
            )
    return QuantizedExperts(quantized)


def _without_activations(layer: QuantizedLayer) -> QuantizedLayer:
    return replace(
        layer,
        scheme=replace(layer.scheme, activations=None),
        activation_scale=None,
        skipped_activations="a static scale for each expert's activations",
    )
