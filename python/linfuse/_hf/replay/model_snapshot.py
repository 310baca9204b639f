"""What a graph freezes of a model. A logits processor, a streamer or a thread may change it."""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from transformers import PreTrainedConfig

from linfuse import _torch_private
from linfuse._hf.transformers_private import attention_functions


class ModelSnapshot:
    """It keeps what it saw alive, so a graph that is out of date still reads valid memory."""

    def __init__(self, model: Any, cache: Any, namespaces: Iterable[Mapping[str, Any]]) -> None:
        """`namespaces` are the globals of the functions that a step ran."""
        self._device = model.device
        self._modules = list(model.modules())
        kinds = {torch.Tensor, *map(type, (*self._modules, cache, *cache.layers))}
        classes = {base for kind in kinds for base in kind.__mro__}
        shallow: list[Any] = [*namespaces, vars(torch), *map(vars, classes)]
        hooks = _torch_private.global_forward_hooks()
        # Live views, so that a comparison is one pass that runs no Python.
        self._views = [each.values() for each in (*shallow, *hooks)]
        self._views += _views_within(map(vars, self._modules), set())
        self._values = self._read_values()
        self._tensors = [value for value in self._values if _is_plain_tensor(value)]
        # A kernel takes one of these by value.
        self._scalars = [t for t in self._tensors if t.is_cpu and t.dim() == 0]
        self._memory = [tensor.untyped_storage() for tensor in self._tensors]
        self._settings = self._read_settings()

    def holds(self) -> bool:
        values = self._read_values()
        return (
            len(values) == len(self._values)
            and all(map(operator.is_, values, self._values))
            and self._read_settings() == self._settings
        )

    def _read_values(self) -> list[Any]:
        return [*chain.from_iterable(self._views), *map(type, self._modules)]

    def _read_settings(self) -> object:
        backend = torch.backends.cuda
        return (
            list(map(torch.Tensor.data_ptr, self._tensors)),
            list(map(torch.Tensor.item, self._scalars)),
            attention_functions("sdpa"),
            sys.getprofile(),
            self._device.type == "cuda" and torch.cuda.current_stream(self._device),
            torch.is_autocast_enabled(self._device.type),
            _torch_private.count_function_modes(),
            _torch_private.count_dispatch_modes(),
            torch.are_deterministic_algorithms_enabled(),
            backend.matmul.fp32_precision,
            backend.flash_sdp_enabled(),
            backend.mem_efficient_sdp_enabled(),
            backend.cudnn_sdp_enabled(),
            backend.math_sdp_enabled(),
        )


def _is_plain_tensor(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided


def _views_within(values: Iterable[Any], seen: set[int]) -> Iterator[Any]:
    """Of hooks, parameters, submodules, configs and the like, at any depth."""
    for value in values:
        if isinstance(value, dict | list | PreTrainedConfig) and id(value) not in seen:
            seen.add(id(value))
            holder = vars(value) if isinstance(value, PreTrainedConfig) else value
            view = holder if isinstance(holder, list) else holder.values()
            yield view
            if holder:
                yield from _views_within(list(view), seen)
