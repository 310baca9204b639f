"""A model as an adapter file sees it: the original modules, by name."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Container, Sequence
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from linfuse._hf.conversion import adaptable_layers
from linfuse._hf.embedding import adaptable_embeddings
from linfuse._hf.experts.kinds import find_experts
from linfuse._hf.experts.layers import ExpertAdapters, RoutedExperts
from linfuse._hf.experts.routers import RouterAdapters, find_routers
from linfuse._hf.layers import Adaptable, RoutedLinear
from linfuse._hf.linear_layers import matrix_shape, task_layers


class Outline:
    """Of a model whose linear layers are `layers`, or else of a plain one on the meta device.

    The latter can only show that shapes agree. It keeps no model alive.
    """

    def __init__(self, model: Any, layers: Sequence[Adaptable] | None = None) -> None:
        self.kind = type(model).__name__
        self.modules: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary(
            model.named_modules(remove_duplicate=False)
        )
        if layers is None:
            self.experts, routers = find_experts(model), list(find_routers(model))
        else:
            modules = model.named_modules()
            self.experts = {name: m.kind for name, m in modules if isinstance(m, RoutedExperts)}
            routers = [each.sources[0] for each in layers if isinstance(each, RouterAdapters)]
            layers = [x for x in layers if not isinstance(x, ExpertAdapters | RouterAdapters)]
        # The inputs and outputs of each router that is no linear layer, and takes only LoRA.
        self.routers = {name: matrix_shape(self.modules[name])[::-1] for name in routers}
        self._layers = {source: layer for layer in layers or () for source in layer.sources}
        # The inputs and outputs of each linear layer that adapters can change.
        self.linears = (
            adaptable_layers(model)
            if layers is None
            else {name: shape for layer in layers for name, shape in layer.shapes().items()}
        )
        self.names = frozenset([*self.modules, *self.linears])
        self.task_layers = task_layers(model, self.linears)
        self.embeddings = adaptable_embeddings(model)
        head = model.get_output_embeddings()
        heads = (name for name, module in self.modules.items() if module is head)
        self.head = next((name for name in heads if name in self.linears), None)

    @property
    def ends(self) -> list[str]:
        """The modules that have a row for each token."""
        return [*self.embeddings, *filter(None, [self.head])]

    @property
    def model(self) -> Any:
        return self.modules[""]

    def without(self, replaced: Container[str]) -> Outline:
        """With none of the ends that a user has replaced."""
        rest = copy.copy(self)
        rest.embeddings = [name for name in self.embeddings if name not in replaced]
        rest.head = None if self.head in replaced else self.head
        return rest

    def tensor(self, module: str, part: str) -> torch.Tensor | None:
        """None if it has none, and for the weight of a layer that is quantised, fused or split."""
        layer = self._layers.get(module)
        if layer is not None and part == "bias":
            return layer.base_bias(module)
        if layer is not None and not self.is_whole(module):
            return None
        value = getattr(self.modules.get(module), part, None)
        if not isinstance(value, torch.Tensor):
            return None
        return value.T if layer is not None and self.is_transposed(module) else value

    def is_whole(self, linear: str) -> bool:
        """Whether one module here computes this layer, and nothing more."""
        layer = self._layers.get(linear)
        if not isinstance(layer, RoutedLinear):
            return layer is None
        return len(layer.sources) == 1 and layer.activation is None

    def is_transposed(self, linear: str) -> bool:
        """Whether files hold its weight as [inputs, outputs]."""
        module = self.modules.get(linear)
        return isinstance(module, Conv1D) or getattr(module, "was_conv1d", False)
