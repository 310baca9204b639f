"""The attributes by which a model's own code, such as its loss or `generate`, reshapes logits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import pad

from linfuse._hf.labels import Labels
from linfuse._hf.routing import ForwardPass
from linfuse._hf.vocabulary import with_vocabulary


class _ForTheBatch:
    """During a call it tells the width of that batch's logits. Other threads see the plain one."""

    def __init__(self, seen: Callable[[Any, ForwardPass, Labels], Any]) -> None:
        self._seen = seen

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, model: Any, _: type | None = None) -> Any:
        if model is None:
            return self
        name, registry = self._name, model._adapter_registry
        value = vars(model)[name] if name in vars(model) else model.__getattr__(name)
        call = registry.running_pass()
        return value if call is None else self._seen(value, call, registry.labels)

    def __set__(self, model: Any, value: Any) -> None:
        vars(model)[self._name] = value


def _tokens(call: ForwardPass) -> int | None:
    return None if call.selection is None else call.selection.logit_width


def _config(config: Any, call: ForwardPass, labels: Labels) -> Any:
    size = _tokens(call)
    return with_vocabulary(config, size) if size else labels.config_in(call, config)


def _logits_bias(bias: torch.Tensor, call: ForwardPass, _: Labels) -> torch.Tensor:
    """BART and its like add it to their logits. Resizing gives the added tokens zeros."""
    return pad(bias, (0, size - bias.shape[-1])) if (size := _tokens(call)) else bias


class BatchWidths:
    config = _ForTheBatch(_config)
    vocab_size = _ForTheBatch(lambda size, call, _: _tokens(call) or size)
    num_labels = _ForTheBatch(lambda count, call, labels: labels.count_in(call) or count)
    final_logits_bias = _ForTheBatch(_logits_bias)
