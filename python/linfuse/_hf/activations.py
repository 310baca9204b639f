"""Transformers' classes for the activations that the epilogue has."""

from __future__ import annotations

import torch

_ACTIVATIONS = {
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "ReLU": "relu",
    "SiLU": "silu",
    "SiLUActivation": "silu",
}


def epilogue_for(activation: object) -> str | None:
    if activation is torch.nn.functional.silu:
        return "silu"
    kind = type(activation)
    is_stock = kind.__module__.startswith(("torch.", "transformers."))
    return _ACTIVATIONS.get(kind.__name__) if is_stock else None
