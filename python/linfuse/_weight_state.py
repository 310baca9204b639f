"""A quantised `Weight` in a `state_dict`: its codes and scales, and never its packed layout."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from linfuse._formats import FORMATS
from linfuse.weight import Weight, pack_quantized

CODES, SCALES, FORMAT = "weight_codes", "weight_scales", "weight_format"
# The argument of pack_quantized that each key is.
_ARGUMENTS = {
    CODES: "codes",
    SCALES: "scales",
    "weight_zeros": "zeros",
    "weight_g_idx": "g_idx",
    "weight_activation_scale": "activation_scale",
    "weight_global_scale": "global_scale",
    "weight_global_divisor": "global_divisor",
}


def quantized_state(weight: Weight, prefix: str) -> dict[str, torch.Tensor]:
    parts = weight._contents()
    if weight.activation_scale is not None:
        parts["activation_scale"] = torch.tensor(weight.activation_scale, dtype=torch.float32)
    state = {key: parts[name] for key, name in _ARGUMENTS.items() if parts.get(name) is not None}
    # A 4-bit float's codes would pass for those of another, or of int8.
    if FORMATS[weight.format].group_size:
        state[FORMAT] = torch.tensor(list(weight.format.encode()), dtype=torch.uint8)
    return {prefix + key: tensor.to(weight.device) for key, tensor in state.items()}


def read_weight(
    held: Weight | torch.Tensor, state: dict[str, Any], key: str, prefix: str, missing: list[str]
) -> Weight | None:
    """Takes a weight of the form of `held` out of `state`, if that is quantised and there.

    A dense one is under `key`, and the keys of a quantised one start with `prefix`.
    """
    own = quantized_state(held, prefix) if isinstance(held, Weight) else {}
    expected = list(own) or [key]
    keys = [key, *(prefix + part for part in (*_ARGUMENTS, FORMAT))]
    given = [each for each in keys if each in state]
    if given and given != expected:
        raise ValueError(f"the state has {given}, but this layer holds {expected}")
    if not given or not isinstance(held, Weight):
        missing.extend(own)
        return None
    stored = {each: state.pop(each) for each in given}
    if (name := prefix + FORMAT) in own and (text := _as_text(stored[name])) != held.format:
        raise ValueError(f"{name} is {text!r}, but this layer holds {held.format}")
    for each, tensor in own.items():
        shape = getattr(stored[each], "shape", ())
        if shape != tensor.shape:
            raise ValueError(f"{each} has shape {tuple(shape)}, expected {tuple(tensor.shape)}")
    return pack_state(stored, prefix, held._options(), held.device)


def pack_state(
    state: Mapping[str, Any], prefix: str, options: Mapping[str, Any], device: torch.device
) -> Weight:
    """`options` are the arguments of `pack_quantized` that a state doesn't have."""
    parts = {name: state.get(prefix + key) for key, name in _ARGUMENTS.items()}
    arguments: dict[str, Any] = {**options, **parts}
    return pack_quantized(**arguments, device=device)


def _as_text(stored: Any) -> str:
    return bytes(torch.as_tensor(stored).byte().flatten().tolist()).decode(errors="replace")
