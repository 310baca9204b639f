"""How a weight is stored, apart from its arrays."""

import numbers
import struct
from dataclasses import dataclass

import torch

from linfuse._native import FORMATS, GATES, check_integer, enum_value

_ACTIVATION_FORMATS = {None: FORMATS["dense"], "int8": FORMATS["int8"], "fp8": FORMATS["fp8"]}
_NO_STATIC_SCALE = -1


@dataclass(frozen=True)
class Scheme:
    format: str
    gate: str | None
    k: int
    group_size: int | None = None
    activations: str | None = None
    activation_scale: float | None = None
    fits_float16: bool = True  # every element of W, as packing finds

    def spec(self) -> list[int]:
        """As the compiled ops take it."""
        scale = self.activation_scale
        return [
            FORMATS[self.format],
            GATES[self.gate],
            self.k,
            self.group_size or 0,
            _ACTIVATION_FORMATS[self.activations],
            _NO_STATIC_SCALE if scale is None else struct.unpack("I", struct.pack("f", scale))[0],
            int(self.fits_float16),
        ]


def checked_scheme(
    operation: str,
    matrix: torch.Tensor,
    format: str,
    gate: str | None,
    group_size: int | None,
    activations: str | None,
    activation_scale: float | torch.Tensor | None = None,
) -> Scheme:
    """Checks each option's own type and value. The library checks that they go together."""
    enum_value(operation, "format", format, FORMATS)
    enum_value(operation, "gate", gate, GATES)
    enum_value(operation, "activations", activations, _ACTIVATION_FORMATS)
    if group_size is not None:
        group_size = check_integer(operation, "group_size", group_size)
        if group_size <= 0:
            raise ValueError(
                f"{operation}: group_size is {group_size}, expected a multiple of 32, or None for "
                "one scale a row"
            )
    if activation_scale is not None:
        if activations is None:
            raise ValueError(
                f"{operation}: activation_scale is given, expected activations with it"
            )
        activation_scale = _as_float32(operation, activation_scale)
    k = matrix.shape[-1] if matrix.ndim else 0
    return Scheme(format, gate, k, group_size, activations, activation_scale)


def _as_float32(operation: str, scale: object) -> float:
    if isinstance(scale, torch.Tensor) and scale.numel() == 1:
        scale = scale.item()
    if not isinstance(scale, numbers.Real):
        raise TypeError(f"{operation}: activation_scale is {scale!r}, expected one number")
    return torch.tensor(float(scale), dtype=torch.float32, device="cpu").item()
