"""Where a model keeps adapters on its device, and the form that they wait in on the host."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from linfuse._files.messages import abridged
from linfuse._hf.adapter_fit import adaptable_head, check_fit
from linfuse._hf.classification import keep_last_tokens
from linfuse._hf.embedding import EmbeddingAdapters, adaptable_embedding
from linfuse._hf.layers import Adaptable
from linfuse._hf.module_places import ModulePlaces, WeightStamp
from linfuse._hf.row_layouts import find_row_layouts
from linfuse._hf.saved_modules import SavedCopies, SavedEmbeddings, SavedHeads
from linfuse._peft.folder import Adapter, LoraFactors, SavedModule, is_finite
from linfuse._pool import PreparedSlices
from linfuse._slices import SliceFactors, prepare_slices


@dataclass(frozen=True)
class PreparedAdapter:
    """In the model's type, and checked for whatever could be refused in the middle of serving."""

    layers: dict[Adaptable, PreparedSlices]
    saved: dict[SavedCopies, SavedModule]
    classifier: SavedModule | None
    # The names of the modules that it changes.
    modules: frozenset[str]
    is_dora: bool
    # For DoRA, the weights that its norms were computed from.
    stamps: dict[Adaptable, WeightStamp]

    def check_applies(self, replaced_modules: set[str]) -> None:
        _refuse_replaced(self.modules & replaced_modules)
        for layer, stamp in self.stamps.items():
            if not stamp.matches(layer.base_weight()):
                raise ValueError(
                    f"the weight of {abridged(layer.sources)} has changed since its DoRA norms "
                    "were computed; unload the adapter, and load it again"
                )


class AdapterStore:
    def __init__(self, model: Any, layers: Sequence[Adaptable]) -> None:
        # Weak, so that dropping the model frees its device memory at once.
        self._model = weakref.proxy(model)
        self._linears = {name: shape for layer in layers for name, shape in layer.shapes().items()}
        self._layers = list(layers)
        self._saved: dict[str, SavedCopies] = {}
        self._classifiers: dict[int, SavedModule] = {}
        like = self._layers[0].pool
        self.slots, self.device = like.slots, like.device
        self._dtype, self._max_rank = like.dtype, like.max_rank

        if embedding := adaptable_embedding(model):
            self._layers.append(EmbeddingAdapters(model.get_submodule(embedding), embedding, like))
        find_row_layouts(model, self._layers)
        self._places = ModulePlaces(model, self._layers)
        if embedding:
            module = model.get_submodule(embedding)
            self._saved[embedding] = SavedEmbeddings(module, self._layers[-1])
        if name := adaptable_head(model, self._linears):
            head = model.get_submodule(name)
            head.register_forward_pre_hook(keep_last_tokens)
            self._saved[name] = SavedHeads(head, head)
        self._skipping = {
            layer: prepare_slices(layer.pool, [None] * len(layer.sources)) for layer in self._layers
        }

    def prepare(self, adapter: Adapter) -> PreparedAdapter:
        modules = frozenset([*adapter.factors, *adapter.saved])
        _refuse_replaced(modules & self.replaced_modules())
        check_fit(adapter, self._model, self._linears)
        for module, factors in adapter.factors.items():
            if (rank := len(factors.a)) > self._max_rank:
                raise ValueError(
                    f"{module} has rank {rank}, above load_model's max_rank={self._max_rank}"
                )
        pinned = self.device.type == "cuda"
        layers = {
            layer: prepare_slices(layer.pool, self._slices(layer, adapter), pinned)
            for layer in self._layers
            if adapter.factors.keys() & layer.sources
        }
        saved = {self._saved[name]: self._rounded(name, m) for name, m in adapter.saved.items()}
        classifier = adapter.classifier and self._rounded("the classifier", adapter.classifier)
        stamps = {each: WeightStamp(each.base_weight()) for each in layers if adapter.config.dora}
        return PreparedAdapter(layers, saved, classifier, modules, adapter.config.dora, stamps)

    def replaced_modules(self) -> set[str]:
        return self._places.replaced()

    def fill(self, slot: int, adapter: PreparedAdapter) -> None:
        """Load the slot in every layer, as a batch may route through any, or else in none."""
        try:
            self._classifiers.pop(slot, None)
            for layer in self._layers:
                layer.pool._load_prepared(slot, adapter.layers.get(layer, self._skipping[layer]))
            if adapter.classifier is not None:
                weight, bias = adapter.classifier.weight, adapter.classifier.bias
                self._classifiers[slot] = SavedModule(
                    weight.to(self.device), None if bias is None else bias.to(self.device)
                )
        except BaseException:
            self.empty(slot)
            raise

    def fill_head(self, head_slot: int, adapter: PreparedAdapter) -> None:
        for copies, saved in adapter.saved.items():
            copies.store(head_slot, saved)

    def route(self, slot: int, adapter: PreparedAdapter, head_slot: int | None) -> None:
        """Send the slot's rows to the adapter's saved modules, and to the base's for the rest."""
        for copies in self._saved.values():
            copies.route(slot, head_slot if copies in adapter.saved else None)

    def empty(self, slot: int) -> None:
        self._classifiers.pop(slot, None)
        for layer in self._layers:
            layer.pool.unload(slot)

    def classifier(self, slot: int) -> SavedModule | None:
        return self._classifiers.get(slot)

    def _slices(self, layer: Adaptable, adapter: Adapter) -> list[SliceFactors | None]:
        given = [adapter.factors.get(source) for source in layer.sources]
        norms: Sequence[torch.Tensor | None] = [None] * len(given)
        if adapter.config.dora:
            widths = [width for _, width in layer.shapes().values()]
            unrounded = [None if f is None else SliceFactors(f.a, f.b, f.scale) for f in given]
            norms = layer.squared_norms(unrounded).sqrt().cpu().split_with_sizes(widths)
        return [
            None
            if factors is None
            else layer.own_part(index, self._folded(module, factors, norms[index]))
            for index, (module, factors) in enumerate(zip(layer.sources, given, strict=True))
        ]

    def _folded(self, module: str, given: LoraFactors, norms: torch.Tensor | None) -> SliceFactors:
        gain = None
        if given.magnitude is not None and norms is not None:
            gain = given.magnitude.float() / norms
            if not is_finite(gain):
                raise ValueError(f"{module} has a row of zeros, whose norm DoRA can't divide by")
        bias = None if given.bias is None else given.bias.float() * given.scale
        a, b = given.a.to(self._dtype), given.b.to(self._dtype)
        self._check_range(module, a, b, bias)
        return SliceFactors(a, b, given.scale, gain, bias)

    def _rounded(self, module: str, saved: SavedModule) -> SavedModule:
        weight = saved.weight.to(self._dtype).contiguous()
        bias = None if saved.bias is None else saved.bias.to(self._dtype).contiguous()
        self._check_range(module, weight, bias)
        return SavedModule(weight, bias)

    def _check_range(self, module: str, *tensors: torch.Tensor | None) -> None:
        if not all(tensor is None or is_finite(tensor) for tensor in tensors):
            raise ValueError(f"{module} has values too large for {self._dtype}")


def _refuse_replaced(modules: frozenset[str]) -> None:
    if modules:
        raise ValueError(
            f"it changes {abridged(list(modules))}, which the model no longer has as load_model "
            "left it; put the original module back, or load a checkpoint that has the new one"
        )
