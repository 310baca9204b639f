"""The LoRA adapters of one layer."""

import numbers
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from linfuse import _native
from linfuse._native import check_integer
from linfuse._owner import Owner

Factors = torch.Tensor | Sequence[torch.Tensor | None] | None

NO_POOL = None, 0, 0, 0, 0, 0, 0, 0  # as the compiled ops take it

# How the compiled op learns which tensors a slice has.
_GIVEN_BITS = {"a": 1, "gain": 2, "bias": 4}
_PINNED_LOCK = threading.Lock()


class PreparedSlices(Owner):
    """An adapter in host memory, checked and in its pool's layout, so that loading is one copy."""

    def __init__(self, handle: int) -> None:
        self._own(handle, _native.ops.prepared_destroy)


class AdapterPool(Owner):
    """A fixed table of adapter slots for a layer with `k` inputs.

    `widths` splits W's rows into consecutive slices (q, k, v; gate, up), each with its own A, B
    and rank. Memory is taken only for the ranks that are loaded, or with `reserve` for every slot
    at `max_rank`. `dtype` must be that of the layer's input. With `experts`, the pool is for
    `moe`, and each factor has a first axis of that size, or of 1 if the experts share it.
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
        reserve: bool = False,
        experts: int | None = None,
    ) -> None:
        name = "AdapterPool"
        self._widths = tuple(
            check_integer(name, "a width", width)
            for width in (widths if isinstance(widths, Sequence) else [widths])
        )
        self._slots = check_integer(name, "slots", slots)
        self._max_rank = check_integer(name, "max_rank", max_rank)
        self._k = check_integer(name, "k", k)
        self._experts = None if experts is None else check_integer(name, "experts", experts)
        if self._experts is not None and self._experts < 1:
            raise ValueError(f"{name}: experts is {experts}, expected at least 1, or None")
        self._dtype = _native.check_float_dtype(name, "dtype", dtype or torch.get_default_dtype())
        device = torch.get_default_device() if device is None else device
        like = torch.empty(0, dtype=self._dtype, device=_native.resolve_device(name, device))
        sizes = self._k, self._widths, self._slots, self._max_rank
        handle, self._table, fields = _native.call(
            _native.ops.pool_create, *sizes, bool(reserve), self._experts or 0, like
        )
        self._pinned_in_use: deque[tuple[torch.cuda.Event, list[torch.Tensor]]] = deque()
        self._own(handle, _native.ops.pool_destroy)
        self._operands = self._table, *fields
        self._eager_spec = _native.spec_text(fields)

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
    def experts(self) -> int | None:
        return self._experts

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

    def load(
        self,
        slot: int,
        a: Factors,
        b: Factors,
        scale: float | Sequence[float] = 1.0,
        *,
        gain: Factors = None,
        bias: Factors = None,
    ) -> None:
        """Copies an adapter into `slot`, replacing what was there, or raises and changes nothing.

        A slice gives gain * (x @ W.T + scale * (x @ a.T) @ b.T) + bias, before the layer's own
        bias, with `a` [rank, K], `b` [width, rank], and `gain` and `bias` [width]. Give lists with
        one entry per slice, and None to skip a slice. No other stream may be using the slot.
        """
        self._load_prepared(slot, self._prepare(a, b, scale, gain, bias))

    def set(self, slot: int, a: Factors, b: Factors, scale: float | Sequence[float] = 1.0) -> None:
        """Like `load` on a pool with `reserve`, but it neither allocates nor waits.

        The factors are on the pool's device or pinned, and the current stream reads them later, as
        in `copy_(non_blocking=True)`. A slice with a value that is not finite in the pool's dtype
        makes NaN of its own tokens' outputs.
        """
        name = "AdapterPool.set"
        slot = check_integer(name, "slot", slot)
        given, tensors, scales = self._flatten(name, {"a": a, "b": b}, scale)
        _native.call(_native.ops.pool_set, self._handle, slot, given, tensors, scales)
        if self._table.is_cuda:
            self._keep_until_read([tensor for tensor in tensors if tensor.is_cpu])

    def unload(self, slot: int) -> None:
        """Empties `slot` and frees what isn't reserved. No other stream may be using it."""
        _native.call(
            _native.ops.pool_unload, self._handle, check_integer("AdapterPool.unload", "slot", slot)
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError("an AdapterPool cannot be copied or pickled; load its adapters again")

    def __repr__(self) -> str:
        experts = f"experts={self._experts}, " if self._experts else ""
        return (
            f"AdapterPool({self._k}, {list(self._widths)}, {experts}slots={self._slots}, "
            f"max_rank={self._max_rank}, dtype={self._dtype}, device='{self.device}')"
        )

    def _prepare(
        self,
        a: Factors,
        b: Factors,
        scale: float | Sequence[float],
        gain: Factors,
        bias: Factors,
        pinned: bool = False,
    ) -> PreparedSlices:
        arguments = {"a": a, "b": b, "gain": gain, "bias": bias}
        given, tensors, scales = self._flatten("AdapterPool.load", arguments, scale)
        tensors = [_native.reachable_from(self.device, tensor) for tensor in tensors]
        return PreparedSlices(
            _native.call(_native.ops.pool_prepare, self._handle, given, tensors, scales, pinned)
        )

    def _keep_until_read(self, pinned: list[torch.Tensor]) -> None:
        """PyTorch would hand out a freed pinned tensor at once, not knowing of our kernel."""
        with _PINNED_LOCK:
            in_use = self._pinned_in_use
            while in_use and in_use[0][0].query():
                in_use.popleft()
            if pinned:
                in_use.append((torch.cuda.current_stream(self.device).record_event(), pinned))

    def _flatten(
        self, name: str, arguments: dict[str, Factors], scale: float | Sequence[float]
    ) -> tuple[list[int], list[torch.Tensor], list[float]]:
        """An adapter as the compiled ops take it."""
        lists = {key: self._per_slice(name, key, value) for key, value in arguments.items()}
        scales = (
            self._per_slice(name, "scale", scale)
            if isinstance(scale, Sequence)
            else [scale] * len(self._widths)
        )
        given, tensors = [], []
        for index, slice_scale in enumerate(scales):
            own = {key: each[index] for key, each in lists.items() if each[index] is not None}
            if ("a" in own) != ("b" in own):
                raise ValueError(f"{name}: slice {index} has one of a and b, expected both or none")
            if own and "a" not in own:
                raise ValueError(
                    f"{name}: slice {index} has a gain or a bias, expected a and b too"
                )
            is_scalar = isinstance(slice_scale, torch.Tensor) and slice_scale.numel() == 1
            if own and not (is_scalar or isinstance(slice_scale, numbers.Real)):
                raise TypeError(f"{name}: scale is {slice_scale!r}, expected a number")
            given.append(sum(_GIVEN_BITS.get(key, 0) for key in own))
            tensors += [_native.check_tensor(name, key, value) for key, value in own.items()]
        scales = [float(each) if bits else 1.0 for each, bits in zip(scales, given, strict=True)]
        return given, tensors, scales

    def _load_prepared(self, slot: int, adapter: PreparedSlices) -> None:
        slot = check_integer("AdapterPool.load", "slot", slot)
        _native.call(_native.ops.pool_load, self._handle, slot, adapter._handle)

    def _per_slice(self, name: str, argument: str, value: object) -> list[Any]:
        if value is None:
            return [None] * len(self._widths)
        values = list(value) if isinstance(value, Sequence) else [value]
        if len(values) != len(self._widths):
            raise ValueError(
                f"{name}: {argument} has {len(values)} entries, expected one for each "
                f"of the pool's {len(self._widths)} slices"
            )
        return values
