"""Quantised experts in a `state_dict`: under the parameter's name, as a linear layer's are."""

from __future__ import annotations

from typing import Any

import torch

from linfuse._hf.experts.kinds import ExpertsKind
from linfuse.nn import _QUANTIZED_KEYS, _quantized_state
from linfuse.weight import Weight, pack, pack_quantized


def packed_state(weight: Weight, name: str) -> dict[str, torch.Tensor]:
    return _quantized_state(weight, f"{name}.")


def load_packed_state(
    held: Weight | torch.Tensor,
    kind: ExpertsKind,
    state: dict[str, Any],
    name: str,
    missing_keys: list[str],
) -> Weight | None:
    """Takes that parameter's tensors out of `state`. None if there is no packed weight to load."""
    given = {key: state.pop(f"{name}.{key}") for key in _QUANTIZED_KEYS if f"{name}.{key}" in state}
    if not isinstance(held, Weight):
        if given:
            raise ValueError(f"the state has {name} quantised, but these experts are dense")
        return None
    if given:
        weight = _from_codes(held, name, given)
    elif name in state:
        # Earlier releases left the experts dense beside quantised layers.
        weight = pack(
            kind.as_matrices(state.pop(name)).to(held.dtype),
            held.format,
            group_size=held.group_size,
            zero_point="zeros" in held.buffers(),
            activations=held.activations,
            gate=held.gate,
            device=held.device,
        )
    else:
        missing_keys.extend(packed_state(held, name))
        return None
    if weight.shape != held.shape:
        raise ValueError(f"{name} has shape {tuple(weight.shape)}, expected {tuple(held.shape)}")
    return weight


def _from_codes(held: Weight, name: str, given: dict[str, torch.Tensor]) -> Weight:
    expected = list(_quantized_state(held, ""))
    if list(given) != expected:
        raise ValueError(f"the state has {list(given)} of {name}, expected {expected}")
    parts: dict[str, Any] = {_QUANTIZED_KEYS[key]: tensor for key, tensor in given.items()}
    return pack_quantized(**(held._options() | parts), device=held.device)
