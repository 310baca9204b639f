"""Noticing that a user has replaced a module, or a weight, that adapters were attached to."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from linfuse._hf.layers import Adaptable
from linfuse._torch_private import count_writes, submodules
from linfuse.weight import Weight

_Reference = weakref.ref[Any]


class ModulePlaces:
    """The links from a model down to its adaptable modules. It keeps none of them alive."""

    def __init__(
        self, model: torch.nn.Module, layers: Sequence[Adaptable], others: Iterable[str]
    ) -> None:
        modules = dict(model.named_modules(remove_duplicate=False))
        # A source needs the layer that computes it, and whatever stands under its own name.
        served: defaultdict[int, set[str]] = defaultdict(set)
        for layer in layers:
            for source in layer.sources:
                served[id(layer)].add(source)
                served[id(modules.get(layer.module_of(source), layer))].add(source)
        for name in others:
            served[id(modules[name])].add(name)

        below: defaultdict[str, list[tuple[_Reference, set[str]]]] = defaultdict(list)
        for path, module in modules.items():
            while path and id(module) in served:
                below[path].append((weakref.ref(module), served[id(module)]))
                path = path.rpartition(".")[0]
        self._links = []
        for path, needed in below.items():
            parent, _, name = path.rpartition(".")
            link = weakref.ref(modules[parent]), name, weakref.ref(modules[path]), needed
            self._links.append(link)

    def replaced(self) -> set[str]:
        """The sources whose adapters would be passed by. A wrapper around a module keeps them."""
        sources: set[str] = set()
        for reference, name, child, needed in self._links:
            if (parent := reference()) is None:
                continue  # a link above is broken too
            present = submodules(parent).get(name)
            if present is None or present is not child():
                kept = set() if present is None else set(present.modules())
                sources.update(*(names for module, names in needed if module() not in kept))
        return sources


class WeightStamp:
    """Tells a weight from another, and from itself after any write that PyTorch counts."""

    def __init__(self, weight: Weight | torch.Tensor) -> None:
        self._weight = weakref.ref(weight)
        self._state = _state(weight)

    def matches(self, weight: Weight | torch.Tensor) -> bool:
        return weight is self._weight() and _state(weight) == self._state


def _state(weight: Weight | torch.Tensor) -> object:
    if isinstance(weight, Weight):
        return None
    return weight.data_ptr(), None if weight.is_inference() else count_writes(weight)
