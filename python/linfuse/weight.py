"""Packed weights."""

from collections.abc import Callable
from typing import Any

import torch

from linfuse import _native
from linfuse._native import FORMATS, GATES, check_float_dtype, check_tensor, enum_value

DeviceLike = torch.device | str | int


class Weight:
    """A layer's matrix W [N, K], ready for `linear`. `pack` and `pack_quantized` make one."""

    def __init__(
        self,
        arrays: list[torch.Tensor],
        k: int,
        format: str,
        gate: str | None,
        dtype: torch.dtype,
    ) -> None:
        self._arrays = arrays  # the matrix; or packed codes, scales and any zero points
        self._spec = [FORMATS[format], GATES[gate], k]
        self._format = format
        self._gate = gate
        self._dtype = dtype

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self._arrays[0].shape[0], self._spec[2]))

    @property
    def out_features(self) -> int:
        """The width of the layer's output: N, or half of it with a gate."""
        return self.shape[0] // (2 if self._gate else 1)

    @property
    def format(self) -> str:
        return self._format

    @property
    def gate(self) -> str | None:
        return self._gate

    @property
    def dtype(self) -> torch.dtype:
        """The type it was packed from. A quantised weight takes inputs of any floating type."""
        return self._dtype

    @property
    def device(self) -> torch.device:
        return self._arrays[0].device

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays)

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Returns W as a new [N, K] tensor, in the caller's row order."""
        dtype = check_float_dtype("dequantize", "dtype", dtype or self._dtype)
        out = torch.empty(self.shape, dtype=dtype, device=self.device)
        _native.call(_native.ops.dequantize, self._arrays, self._spec, out)
        return out

    def unpack(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """Returns copies of a quantised weight's codes [N, K], scales [N, 1] and zero points."""
        codes, scales, zeros = self._unpack_to_cpu()
        device = self.device
        return codes.to(device), scales.to(device), None if zeros is None else zeros.to(device)

    def to(self, device: DeviceLike) -> "Weight":
        """Returns this weight on `device`: itself if it is there already."""
        device = _native.resolve_device("Weight.to", device)
        if device == self.device:
            return self
        return _restore(self._contents(), self._format, self._gate, self._dtype, device)

    def __reduce__(self) -> tuple[Callable[..., "Weight"], tuple[Any, ...]]:
        # The packed layout may change, so it is never stored. The device goes as a tensor, which
        # torch.load's map_location can move.
        where = torch.empty(1, device=self.device)
        return _restore, (self._contents(), self._format, self._gate, self._dtype, where)

    def __repr__(self) -> str:
        gate = f", gate={self._gate!r}" if self._gate else ""
        return (
            f"Weight({list(self.shape)}, format={self._format!r}{gate}, dtype={self._dtype}, "
            f"device='{self.device}')"
        )

    def _unpack_to_cpu(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        codes = torch.empty(self.shape, dtype=torch.int8, device="cpu")
        _native.call(_native.ops.unpack_codes, self._arrays, self._spec, codes)
        scales, *zeros = (array.to("cpu", copy=True)[:, None] for array in self._arrays[1:])
        return codes, scales, zeros[0] if zeros else None

    def _contents(self) -> tuple[Any, ...]:
        return (self._arrays[0],) if self._format == "dense" else self._unpack_to_cpu()


def pack(
    weight: torch.Tensor,
    format: str = "dense",
    *,
    group_size: int | None = None,
    zero_point: bool = False,
    activations: str | None = None,
    gate: str | None = None,
    device: DeviceLike | None = None,
) -> Weight:
    """Packs `weight` [N, K] for `linear`.

    Args:
        format: "dense" shares a contiguous `weight`; "int8" rounds it, with one scale per row.
        zero_point: fit each row's range with a zero point, not symmetrically.
        gate: "stacked" (gate rows, then up rows) or "interleaved", for act(gate) * up.
        device: where the result lives; by default, with `weight`.
    """
    weight = check_tensor("pack", "weight", weight).detach()
    format_value = enum_value("pack", "format", format, FORMATS)
    gate_value = enum_value("pack", "gate", gate, GATES)
    _check_per_channel("pack", group_size, activations=activations)
    device = _native.resolve_device("pack", weight.device if device is None else device)
    if format == "dense":
        # The library shares a row-major matrix, so here it only checks the arguments.
        weight = weight.to(device).contiguous()
    source = _native.reachable_from(device, weight)
    packed = _native.call(
        _native.ops.pack, source, format_value, gate_value, zero_point, _marker(device)
    )
    arrays = [weight] if format == "dense" else _typed(packed, weight.shape[0], weight.shape[1])
    return Weight(arrays, weight.shape[1], format, gate, weight.dtype)


def pack_quantized(
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None = None,
    format: str = "int8",
    *,
    group_size: int | None = None,
    g_idx: torch.Tensor | None = None,
    gate: str | None = None,
    dtype: torch.dtype | None = None,
    device: DeviceLike | None = None,
) -> Weight:
    """Keeps another tool's quantised weight exactly: W = (codes - zeros) * scales.

    Args:
        codes: signed int8 [N, K].
        scales: [N, 1] or [N].
        zeros: like `scales`; whole numbers from -128 to 128.
        dtype: what `dequantize` returns by default; that of `scales` if not given.
        device: where the result lives; by default, with `codes`.
    """
    name = "pack_quantized"
    codes = check_tensor(name, "codes", codes)
    format_value = enum_value(name, "format", format, FORMATS)
    gate_value = enum_value(name, "gate", gate, GATES)
    _check_per_channel(name, group_size, g_idx=g_idx)
    device = _native.resolve_device(name, codes.device if device is None else device)

    def as_column(argument: str, values: torch.Tensor) -> torch.Tensor:
        values = _native.reachable_from(device, check_tensor(name, argument, values))
        return values[:, None] if values.ndim == 1 else values

    packed = _native.call(
        _native.ops.pack_quantized,
        _native.reachable_from(device, codes),
        as_column("scales", scales),
        None if zeros is None else as_column("zeros", zeros).float(),
        format_value,
        gate_value,
        _marker(device),
    )
    dtype = check_float_dtype(name, "dtype", dtype or scales.dtype)
    n, k = codes.shape
    return Weight(_typed(packed, n, k), k, format, gate, dtype)


def _check_per_channel(operation: str, group_size: int | None, **unsupported: object) -> None:
    for argument, value in {"group_size": group_size, **unsupported}.items():
        if value is not None:
            raise ValueError(
                f"{operation}: {argument} is {value!r}, expected None: weights are dense, or int8 "
                "with one scale per row and unquantised activations"
            )


def _marker(device: torch.device) -> torch.Tensor:
    return torch.empty(0, device=device)


def _typed(packed: list[torch.Tensor], n: int, k: int) -> list[torch.Tensor]:
    """Gives the library's byte arrays their shapes and types."""
    codes, *per_row = packed
    row_bytes = codes.numel() // n if n else k
    return [codes.view(n, row_bytes), *(array.view(torch.float32) for array in per_row)]


def _restore(
    contents: tuple[Any, ...],
    format: str,
    gate: str | None,
    dtype: torch.dtype,
    where: torch.device | torch.Tensor,
) -> Weight:
    device = where.device if isinstance(where, torch.Tensor) else where
    if format == "dense":
        return pack(contents[0], gate=gate, device=device)
    codes, scales, zeros = contents
    return pack_quantized(codes, scales, zeros, format, gate=gate, dtype=dtype, device=device)
