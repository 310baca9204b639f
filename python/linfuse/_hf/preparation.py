"""The form in which an adapter waits on the host: in the model's types, and by its layers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from linfuse._files.messages import abridged
from linfuse._hf.layers import Adaptable
from linfuse._hf.module_places import WeightStamp
from linfuse._hf.routing import Place, Tensors, Vocabulary
from linfuse._hf.saved_modules import SavedCopies
from linfuse._peft.factors import LoraFactors
from linfuse._peft.folder import SavedModule
from linfuse._peft.values import is_finite
from linfuse._pool import PreparedSlices
from linfuse._slices import SliceFactors, prepare_slices


@dataclass(frozen=True)
class PreparedAdapter:
    """It is checked for whatever could be refused in the middle of serving."""

    layers: dict[Adaptable, PreparedSlices]
    saved: dict[SavedCopies, SavedModule]
    own: dict[Place, Tensors]
    classifier: SavedModule | None
    vocabulary: Vocabulary
    # The names of the modules that it changes, and of those among them that it has tensors for.
    modules: frozenset[str]
    replaced: frozenset[str]
    is_dora: bool
    # For DoRA, the weights that its norms were computed from.
    stamps: dict[Adaptable, WeightStamp]
    config_fields: Mapping[str, Any]

    def check_applies(self, replaced_modules: set[str]) -> None:
        refuse_replaced(self.modules & replaced_modules)
        for layer, stamp in self.stamps.items():
            if not stamp.matches(layer.base_weight()):
                raise ValueError(
                    f"the weight of {abridged(layer.sources)} has changed since its DoRA norms "
                    "were computed; unload the adapter, and load it again"
                )


@dataclass(frozen=True)
class LayerChanges:
    """What goes into the pools, by the names of the original layers."""

    factors: dict[str, LoraFactors]
    biases: dict[str, torch.Tensor]
    # DoRA's, where they are not those of the base's weight.
    norms: dict[str, torch.Tensor]

    def prepared_for(self, layer: Adaptable) -> PreparedSlices:
        shapes = layer.shapes()
        given = [
            self.factors[name].written_out(inputs) if name in self.factors else None
            for name, (inputs, _) in shapes.items()
        ]
        norms: Sequence[torch.Tensor | None] = [self.norms.get(name) for name in shapes]
        if any(f and f.magnitude is not None for f in given) and norms[0] is None:
            unrounded = [None if f is None else SliceFactors(f.a, f.b, f.scale) for f in given]
            widths = [width for _, width in shapes.values()]
            norms = layer.squared_norms(unrounded).sqrt().cpu().split_with_sizes(widths)
        slices = []
        for index, name in enumerate(shapes):
            whole = self._slice(layer, name, given[index], norms[index])
            slices.append(whole and layer.own_part(index, whole))
        return prepare_slices(layer.pool, slices, pinned=layer.pool.device.type == "cuda")

    def _slice(
        self, layer: Adaptable, name: str, given: LoraFactors | None, norms: torch.Tensor | None
    ) -> SliceFactors | None:
        trained, base = self.biases.get(name), layer.base_bias(name)
        bias = None if trained is None or base is None else trained.float() - base.cpu().float()
        if given is None:
            if bias is None:
                return None
            # A pool adds a bias only beside factors.
            zeros = (bias.new_zeros(size) for size in layer.shapes()[name])
            given = LoraFactors(next(zeros)[None], next(zeros)[:, None], 0.0)
        gain = None
        if given.magnitude is not None and norms is not None:
            gain = given.magnitude.float() / norms
            if not is_finite(gain):
                raise ValueError(f"{name} has a row of zeros, whose norm DoRA can't divide by")
        if given.bias is not None:
            bias = given.bias.float() * given.scale + (0 if bias is None else bias)
        a, b = (rounded(name, factor, layer.pool.dtype) for factor in (given.a, given.b))
        bias = None if bias is None else rounded(name, bias, torch.float32)
        return SliceFactors(a, b, given.scale, gain, bias)


def rounded(module: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Integers stay as they are."""
    if not tensor.is_floating_point():
        return tensor
    result = tensor.to(dtype).contiguous()
    if not is_finite(result):
        raise ValueError(f"{module} has values too large for {dtype}")
    return result


def rounded_module(module: str, saved: SavedModule, dtype: torch.dtype) -> SavedModule:
    bias = None if saved.bias is None else rounded(module, saved.bias, dtype)
    return SavedModule(rounded(module, saved.weight, dtype), bias)


def refuse_replaced(modules: frozenset[str]) -> None:
    if modules:
        raise ValueError(
            f"it changes {abridged(list(modules))}, which the model no longer has as load_model "
            "left it; put the original module back, or load a checkpoint that has the new one"
        )
