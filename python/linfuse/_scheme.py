"""How a weight is stored, apart from its arrays."""

import numbers
import struct
from dataclasses import dataclass

import torch

from linfuse._formats import ACTIVATION_FORMATS, FORMATS
from linfuse._native import GATES, check_integer, enum_value, spec_text

_FORMAT_VALUES = {name: info.value for name, info in FORMATS.items()}
_ACTIVATION_FORMATS = {None: _FORMAT_VALUES["dense"]} | {
    name: _FORMAT_VALUES[name] for name in ACTIVATION_FORMATS
}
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
    has_block_scales: bool = False  # likewise; such W8A8 weights have a quicker mainloop

    def operands(self) -> tuple[int, int, int, int, int, float | None, bool, bool]:
        """As the compiled ops take it."""
        return (
            _FORMAT_VALUES[self.format],
            GATES[self.gate],
            self.k,
            self.group_size or 0,
            _ACTIVATION_FORMATS[self.activations],
            self.activation_scale,
            self.fits_float16,
            self.has_block_scales,
        )

    def spec(self) -> str:
        """As the eager op takes it."""
        *fields, scale, fits_float16, has_block_scales = self.operands()
        bits = _NO_STATIC_SCALE if scale is None else struct.unpack("I", struct.pack("f", scale))[0]
        return spec_text([*fields, bits, int(fits_float16), int(has_block_scales)])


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
    enum_value(operation, "format", format, _FORMAT_VALUES)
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
    group_size = group_size or FORMATS[format].group_size
    return Scheme(format, gate, k, group_size, activations, activation_scale)


def _as_float32(operation: str, scale: object) -> float:
    if isinstance(scale, torch.Tensor) and scale.numel() == 1:
        scale = scale.item()
    if not isinstance(scale, numbers.Real):
        raise TypeError(f"{operation}: activation_scale is {scale!r}, expected one number")
    return torch.tensor(float(scale), dtype=torch.float32, device="cpu").item()
