"""Which modules of a Transformers model are linear layers that linfuse can run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from linfuse._hf.families import PLAIN_LINEARS, reads_weight_itself


def body_layers(model: PreTrainedModel) -> list[list[str]]:
    """The names of each layer other than the head: several, if several parents share it."""
    head = model.get_output_embeddings()
    aliases: defaultdict[int, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if is_plain_linear(module) and module is not head and not _is_bypassed(model, name):
            aliases[id(module)].append(name)
    return list(aliases.values())


def head_name(model: PreTrainedModel) -> str | None:
    head = model.get_output_embeddings()
    if not isinstance(head, torch.nn.Linear) or not is_plain_linear(head):
        return None
    return next(str(name) for name, module in model.named_modules() if module is head)


def task_layers(model: PreTrainedModel, layers: Container[str]) -> list[str]:
    """Those of `layers` that follow the backbone of a classifier or its like, in order."""
    if model.base_model is model or model.get_output_embeddings() is not None:
        return []
    backbone = set(model.base_model.modules())
    return [name for name, m in model.named_modules() if name in layers and m not in backbone]


def as_matrix(module: Any, weight: torch.Tensor) -> torch.Tensor:
    """Turns a tensor shaped like the module's weight into [N, K], and back."""
    return weight.T if isinstance(module, Conv1D) else weight


def matrix_shape(module: Any) -> tuple[int, int]:
    n, k = as_matrix(module, module.weight).shape
    return n, k


def _is_bypassed(model: torch.nn.Module, name: str) -> bool:
    parent, _, attribute = name.rpartition(".")
    return reads_weight_itself(type(model.get_submodule(parent)).__name__, attribute)


def is_plain_linear(module: torch.nn.Module) -> bool:
    kind = type(module)
    return kind in (torch.nn.Linear, Conv1D) or kind.__name__ in PLAIN_LINEARS
