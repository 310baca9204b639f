"""vLLM's reference quantiser, whose steps are all in the weight's own type."""

from dataclasses import dataclass

import torch

from linfuse._native import check_float_dtype, check_tensor

_NAME = "quantize_weights"
_LEAST_RANGE = 1e-5


@dataclass(frozen=True)
class ScalarType:
    """An unsigned integer that stands for itself less `bias`."""

    size_bits: int
    bias: int

    def min(self) -> int:
        return -self.bias

    def max(self) -> int:
        return (1 << self.size_bits) - 1 - self.bias

    def is_signed(self) -> bool:
        return False

    def is_integer(self) -> bool:
        return True

    def has_bias(self) -> bool:
        return self.bias != 0

    def __repr__(self) -> str:
        return f"uint{self.size_bits}b{self.bias}"


class scalar_types:
    uint8b128 = ScalarType(8, 128)


def quantize_weights(
    w: torch.Tensor,
    quant_type: ScalarType,
    group_size: int | None,
    zero_points: bool = False,
    ref_zero_points_after_scales: bool = False,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """Rounds `w` [K, N] to nearest, in groups of rows.

    Args:
        group_size: -1 for one group a column, which is what the GEMM takes; None for no scaling.

    Returns:
        The dequantised weight; int32 codes with the bias of 128; scales [groups, N]; and int32
        zero points [groups, N] without the bias.
    """
    _check(w, quant_type, group_size, zero_points)
    rows = w.shape[0] if group_size in (None, -1) else group_size
    groups = w.unflatten(0, (-1, rows))
    if group_size is None:
        scales, zeros = torch.ones_like(groups[:, :1]), None
    else:
        scales, zeros = _fit(groups, quant_type, zero_points)
    shift = 0 if zeros is None else zeros
    steps = (groups / scales).round().float().clamp(-(2**16), 2**16).int()
    codes = (steps + shift).clamp(quant_type.min(), quant_type.max())
    if zeros is not None and ref_zero_points_after_scales:
        restored = codes.to(w.dtype) * scales - zeros.to(w.dtype) * scales
    else:
        restored = (codes - shift).to(w.dtype) * scales
    return (
        restored.flatten(0, 1).contiguous(),
        (codes + quant_type.bias).flatten(0, 1).contiguous(),
        None if group_size is None else scales[:, 0].contiguous(),
        None if zeros is None else zeros[:, 0].contiguous(),
    )


def _fit(
    groups: torch.Tensor, quant_type: ScalarType, zero_points: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    low, high = groups.aminmax(dim=1, keepdim=True)
    # A floor, so that a group of zeros divides by something.
    info = torch.finfo(groups.dtype)
    least = info.tiny * info.eps
    if not zero_points:
        scales = torch.maximum(high.abs() / quant_type.max(), low.abs() / -quant_type.min())
        return scales.clamp(min=least), None
    # A range without 0 in it would need a zero point that no code can reach.
    low, high = low.clamp(max=0), high.clamp(min=0)
    scales = (high - low).clamp(min=_LEAST_RANGE) / quant_type.max()
    if not scales.isfinite().all():
        raise ValueError(f"{_NAME}: the range of a group of w overflows {groups.dtype}")
    return scales, (low / scales).abs().round().clamp(quant_type.min(), quant_type.max()).int()


def _check(w: torch.Tensor, quant_type: object, group_size: int | None, zero_points: bool) -> None:
    check_float_dtype(_NAME, "w", check_tensor(_NAME, "w", w).dtype)
    if w.ndim != 2 or w.shape[0] == 0:
        raise ValueError(f"{_NAME}: w has shape {list(w.shape)}, expected [K, N] with K above 0")
    if quant_type != scalar_types.uint8b128:
        raise ValueError(f"{_NAME}: quant_type is {quant_type!r}, expected scalar_types.uint8b128")
    if group_size is None and zero_points:
        raise ValueError(f"{_NAME}: group_size is None, expected a size for zero points")
    if group_size is not None and group_size != -1 and (group_size < 1 or w.shape[0] % group_size):
        raise ValueError(
            f"{_NAME}: group_size is {group_size}, expected -1, None or a divisor of {w.shape[0]}"
        )
    if not w.isfinite().all():
        raise ValueError(f"{_NAME}: w has a NaN or an infinity, expected finite values")
