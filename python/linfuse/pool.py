"""The LoRA adapters of one layer."""

import numbers
import operator
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from linfuse import _native

Factors = torch.Tensor | Sequence[torch.Tensor | None] | None


class AdapterPool:
    """A fixed table of adapter slots for a layer with `k` inputs.

    `widths` splits W's rows into consecutive slices (q, k, v; gate, up), each with its own A, B
    and rank. Memory is taken only for the ranks that are loaded. `dtype` must be that of the
    layer's input.
    """

    def __init__(
        self,
        k: int,
        widths: int | Sequence[int],
        *,
        slots: int = 16,
        max_rank: int = 64,
        dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        name = "AdapterPool"
        self._widths = tuple(
            _integer(name, "a width", width)
            for width in (widths if isinstance(widths, Sequence) else [widths])
        )
        self._slots = _integer(name, "slots", slots)
        self._max_rank = _integer(name, "max_rank", max_rank)
        self._k = _integer(name, "k", k)
        self._dtype = _native.check_float_dtype(name, "dtype", dtype or torch.get_default_dtype())
        device = torch.get_default_device() if device is None else device
        like = torch.empty(0, dtype=self._dtype, device=_native.resolve_device(name, device))
        self._handle, self._table, self._spec = _native.call(
            _native.ops.pool_create, self._k, self._widths, self._slots, self._max_rank, like
        )
        weakref.finalize(self, _native.ops.pool_destroy, self._handle)

    @property
    def k(self) -> int:
        return self._k

    @property
    def widths(self) -> tuple[int, ...]:
        return self._widths

    @property
    def slots(self) -> int:
        return self._slots

    @property
    def max_rank(self) -> int:
        return self._max_rank

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype

    @property
    def device(self) -> torch.device:
        device: torch.device = self._table.device
        return device

    @property
    def nbytes(self) -> int:
        return int(_native.ops.pool_bytes(self._handle))

    def load(self, slot: int, a: Factors, b: Factors, scale: float | Sequence[float] = 1.0) -> None:
        """Copies an adapter into `slot`, replacing what was there, or raises and changes nothing.

        A slice gains scale * (x @ a.T) @ b.T, with `a` [rank, K] and `b` [width, rank]. Give lists
        with one entry per slice, and None to skip a slice. No other stream may be using the slot.
        """
        name = "AdapterPool.load"
        a_list, b_list = self._per_slice("a", a), self._per_slice("b", b)
        scales = (
            self._per_slice("scale", scale)
            if isinstance(scale, Sequence)
            else [scale] * len(self._widths)
        )
        present = [factor is not None for factor in a_list]
        for index, (has_a, b_factor) in enumerate(zip(present, b_list, strict=True)):
            if has_a != (b_factor is not None):
                raise ValueError(f"{name}: slice {index} has one of a and b, expected both or none")
            if has_a and not isinstance(scales[index], numbers.Real | torch.Tensor):
                raise TypeError(f"{name}: scale is {scales[index]!r}, expected a number")

        def given(argument: str, factors: list[Any]) -> list[torch.Tensor]:
            return [
                _native.reachable_from(self.device, _native.check_tensor(name, argument, factor))
                for factor in factors
                if factor is not None
            ]

        _native.call(
            _native.ops.pool_load,
            self._handle,
            _integer(name, "slot", slot),
            [int(flag) for flag in present],
            given("a", a_list),
            given("b", b_list),
            [float(value) for value, flag in zip(scales, present, strict=True) if flag],
        )

    def unload(self, slot: int) -> None:
        """Empties `slot` and frees its memory. No other stream may be using it."""
        _native.call(
            _native.ops.pool_unload, self._handle, _integer("AdapterPool.unload", "slot", slot)
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError("an AdapterPool cannot be copied or pickled; load its adapters again")

    def __repr__(self) -> str:
        return (
            f"AdapterPool({self._k}, {list(self._widths)}, slots={self._slots}, "
            f"max_rank={self._max_rank}, dtype={self._dtype}, device='{self.device}')"
        )

    def _per_slice(self, argument: str, value: object) -> list[Any]:
        if value is None:
            return [None] * len(self._widths)
        values = list(value) if isinstance(value, Sequence) else [value]
        if len(values) != len(self._widths):
            raise ValueError(
                f"AdapterPool.load: {argument} has {len(values)} entries, expected one for each "
                f"of the pool's {len(self._widths)} slices"
            )
        return values


def _integer(operation: str, argument: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{operation}: {argument} is {value!r}, expected an integer") from None
    if number.bit_length() > 63:
        raise ValueError(f"{operation}: {argument} is {number}, expected a 64-bit integer")
    return number
