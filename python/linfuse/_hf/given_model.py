"""A model that the caller has loaded already."""

from __future__ import annotations

import copy
from typing import Any

import torch
from transformers import PreTrainedModel

from linfuse._files.messages import abridged
from linfuse._hf.blocks.untouched import has_users_hooks
from linfuse._hf.experts.kinds import find_experts
from linfuse._hf.families import GATED_MLPS, QKV_ATTENTIONS, UNGATED_MLPS
from linfuse._hf.linear_layers import body_layers, head_name
from linfuse._hf.routed_model import RoutedModel
from linfuse._native import FLOAT_DTYPES

_PROJECTIONS = ("_proj", *(mlp.layer for mlp in UNGATED_MLPS.values()))

# Those that route a call to its adapters, which an attribute of the same name would hide.
_ROUTED_METHODS = ("forward", "generate")


def copy_for_conversion(model: Any, dtype: torch.dtype | None) -> PreTrainedModel:
    """A frozen copy, which shares only the weights that converting it will copy anyway."""
    _check(model, dtype)
    layers = [name for name, *_ in body_layers(model)]
    _check_nothing_is_lost(model, [*layers, *filter(None, [head_name(model)])])
    shared = {id(model.get_submodule(name).weight) for name in layers}
    shared |= {
        id(model.get_parameter(f"{name}.{parameter}"))
        for name, kind in find_experts(model).items()
        for parameter in kind.shapes()
    }
    copies: dict[int, Any] = {
        id(each): torch.nn.Parameter(
            each.detach() if id(each) in shared else each.detach().clone(), requires_grad=False
        )
        for each in model.parameters()
    }
    duplicate: PreTrainedModel = copy.deepcopy(model, copies)
    duplicate.eval()
    for module in duplicate.modules():
        for name in _ROUTED_METHODS:
            vars(module).pop(name, None)
    _keep_changed_blocks_unfused(duplicate, set(map(duplicate.get_submodule, layers)))
    return duplicate


def _check(model: Any, dtype: torch.dtype | None) -> None:
    if isinstance(model, RoutedModel):
        raise ValueError("it is from load_model already")
    if hasattr(model, "peft_config"):
        raise ValueError("it has PEFT's layers; pass its base model, with adapters={name: folder}")
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"load_model: the model is a {type(model).__name__}, expected a name, a folder or a "
            "Transformers model"
        )
    if getattr(model, "hf_quantizer", None) is not None:
        raise ValueError("Transformers has quantised it; pass the checkpoint's name or folder")
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) != 1 or model.device.type == "meta":
        raise ValueError(
            f"its weights are on {sorted(map(str, devices))}, expected them all on one device"
        )
    if model.dtype not in FLOAT_DTYPES or dtype not in (None, model.dtype):
        raise ValueError(
            f"its type is {model.dtype}, expected {dtype or FLOAT_DTYPES}; pass that as the dtype "
            "of from_pretrained"
        )


def _check_nothing_is_lost(model: Any, layers: list[str]) -> None:
    patched = [
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules()
        for name in _ROUTED_METHODS
        if name in vars(module) and not _is_its_own_method(module, name)
    ]
    if patched:
        raise ValueError(
            f"something was assigned to {abridged(patched)}, and would bypass the adapters; delete "
            "that attribute, or override the method in a subclass. For Accelerate's, call its "
            "remove_hook_from_submodules"
        )
    if hooked := [name for name in layers if has_users_hooks(model.get_submodule(name))]:
        raise ValueError(
            f"the hooks of {abridged(hooked)} would be lost, as linear layers are replaced; remove "
            "them, and register them on the result"
        )


def _is_its_own_method(module: torch.nn.Module, name: str) -> bool:
    """As a library leaves it that has undone its patch."""
    own = getattr(type(module), name, None)
    return own is not None and bool(vars(module)[name] == own.__get__(module))


def _keep_changed_blocks_unfused(model: Any, layers: set[torch.nn.Module]) -> None:
    """Fusing goes by a block's class, and so would pass by its hooks and replaced projections."""
    for block in model.modules():
        kind = type(block)
        projections = (m for name, m in block.named_children() if name.endswith(_PROJECTIONS))
        if kind.__name__ in QKV_ATTENTIONS:
            is_stock = layers.issuperset(projections)
        elif kind.__name__ in GATED_MLPS or kind.__name__ in UNGATED_MLPS:
            is_stock = layers.issuperset(projections) and not any(
                map(has_users_hooks, block.modules())
            )
        else:
            continue
        if not is_stock:
            block.__class__ = type(f"Unfused{kind.__name__}", (kind,), {})
