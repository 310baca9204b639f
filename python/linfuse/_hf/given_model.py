"""A model that the caller has loaded already."""

from __future__ import annotations

import copy
from typing import Any

import torch
from transformers import PreTrainedModel

from linfuse._hf.linear_layers import body_layers
from linfuse._hf.routed_model import RoutedModel
from linfuse._native import FLOAT_DTYPES


def copy_for_conversion(model: Any, dtype: torch.dtype | None) -> PreTrainedModel:
    """A frozen copy, which shares only the weights that converting it will copy anyway."""
    _check(model, dtype)
    layers = (model.get_submodule(name) for name, *_ in body_layers(model))
    shared = {id(layer.weight) for layer in layers}
    copies: dict[int, Any] = {
        id(each): torch.nn.Parameter(
            each.detach() if id(each) in shared else each.detach().clone(), requires_grad=False
        )
        for each in model.parameters()
    }
    duplicate: PreTrainedModel = copy.deepcopy(model, copies)
    duplicate.eval()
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
