"""The column- and row-parallel layers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from torch.nn import functional

from linfuse import _native
from linfuse._ops import linear
from linfuse._pool import AdapterPool, Factors
from linfuse._slices import SliceFactors, prepare_slices
from linfuse.distributed._shards import column_step, take_columns, take_rows
from linfuse.distributed._split import Split, rows_by_slice
from linfuse.distributed._whole_adapter import checked_slices
from linfuse.nn import Linear
from linfuse.weight import DeviceLike, Weight, pack

_ACTIVATIONS: dict[str | None, Callable[[torch.Tensor], torch.Tensor]] = {
    None: lambda z: z,
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


class _ParallelLinear(torch.nn.Module, ABC):
    """Every rank passes the same whole layer and adapters, and keeps its own part of them."""

    local: Linear
    pool: AdapterPool

    def __init__(
        self,
        weight: Weight | torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        activation: str | None = None,
        widths: Sequence[int] | None = None,
        head_size: int | None = None,
        slots: int = 16,
        max_rank: int = 64,
        group: dist.ProcessGroup | None = None,
        device: DeviceLike | None = None,
        batch_invariant: bool = False,
    ) -> None:
        """Takes this rank's part of the layer, and does not communicate.

        Args:
            weight: the whole layer's, [N, K].
            widths: the slices of W's rows, as in `AdapterPool`; by default one, or a stacked
                gate's two.
            head_size: split between whole heads of this size.
            group: by default, all processes.
            device: where the part lives; by default, with `weight`.
            batch_invariant: as in `linear`, for this rank's product. An all-reduce over more than
                two ranks may still add in an order that depends on the batch.
        """
        super().__init__()
        name = type(self).__name__
        if not isinstance(weight, Weight):
            _native.check_tensor(name, "weight", weight)
        if len(weight.shape) != 2:
            raise ValueError(f"{name}: weight has shape {list(weight.shape)}, expected [N, K]")
        weight = weight if isinstance(weight, Weight) else pack(weight)
        n, self.in_features = weight.shape
        if bias is not None and _native.check_tensor(name, "bias", bias).shape != (n,):
            raise ValueError(f"{name}: bias has shape {list(bias.shape)}, expected [{n}]")
        _native.enum_value(name, "activation", activation, _native.ACTIVATIONS)
        self.widths = _checked_widths(name, widths, weight)
        self.group = group
        self._batch_invariant = batch_invariant
        split = Split(name, *_place_in(name, group), head_size)
        device = _native.resolve_device(name, weight.device if device is None else device)
        make_pool = partial(
            AdapterPool, slots=slots, max_rank=max_rank, dtype=weight.dtype, device=device
        )
        self._take_part(weight, bias, activation, split, make_pool)

    def load_adapter(
        self,
        slot: int,
        a: Factors,
        b: Factors,
        scale: float | Sequence[float] = 1.0,
        *,
        gain: Factors = None,
        bias: Factors = None,
    ) -> None:
        """As `AdapterPool.load`, with the whole layer's factors. It does not communicate."""
        operation = f"{type(self).__name__}.load_adapter"
        given = {"a": a, "b": b, "scale": scale, "gain": gain, "bias": bias}
        slices = checked_slices(operation, self.in_features, self.widths, self.pool.dtype, given)
        self.pool._load_prepared(slot, prepare_slices(self.pool, self._own_parts(slices)))

    def unload_adapter(self, slot: int) -> None:
        self.pool.unload(slot)

    def _own_parts(self, slices: Sequence[SliceFactors | None]) -> list[SliceFactors | None]:
        return [each and self._own_part(index, each) for index, each in enumerate(slices)]

    @abstractmethod
    def _own_part(self, index: int, whole: SliceFactors) -> SliceFactors: ...

    @abstractmethod
    def _take_part(
        self,
        weight: Weight,
        bias: torch.Tensor | None,
        activation: str | None,
        split: Split,
        make_pool: partial[AdapterPool],
    ) -> None: ...


class ColumnParallelLinear(_ParallelLinear):
    """Takes all of x, and gives this rank's outputs with no communication.

    Each slice is split on its own. With `head_size`, a slice that has fewer heads than there are
    ranks repeats them. `rows` lists the rows of W that this rank has.
    """

    def forward(
        self,
        x: torch.Tensor,
        adapter_ids: torch.Tensor | None = None,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        output: torch.Tensor = self.local(x, adapter_ids, residual)
        return output

    def _take_part(
        self,
        weight: Weight,
        bias: torch.Tensor | None,
        activation: str | None,
        split: Split,
        make_pool: partial[AdapterPool],
    ) -> None:
        self.rows = split.rows(self.widths, weight.gate)
        self._rows_by_slice = rows_by_slice(self.rows, self.widths)
        self.pool = make_pool(self.in_features, [len(rows) for rows in self._rows_by_slice])
        self.local = Linear(
            take_rows(weight, self.rows, self.pool.device),
            None if bias is None else bias[self.rows].to(self.pool.device),
            activation=activation,
            adapters=self.pool,
            batch_invariant=self._batch_invariant,
        )

    def _own_part(self, index: int, whole: SliceFactors) -> SliceFactors:
        rows = self._rows_by_slice[index]
        gain, bias = (None if each is None else each[rows] for each in (whole.gain, whole.bias))
        return replace(whole, b=whole.b[rows], gain=gain, bias=bias)


class RowParallelLinear(_ParallelLinear):
    """Takes this rank's `columns` of x, and gives every rank all the outputs.

    One all-reduce adds the ranks' base and adapter products. Bias, activation, gate and residual
    follow it, in fp32.
    """

    def forward(
        self,
        x: torch.Tensor,
        adapter_ids: torch.Tensor | None = None,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        half = _native.check_tensor("linear", "x", x).dtype == torch.float16
        total = linear(
            x,
            self.local.weight,
            adapters=None if adapter_ids is None else self.pool,
            adapter_ids=adapter_ids,
            # A rank's share may pass fp16's range where the sum does not.
            out_dtype=torch.float32 if half else None,
            batch_invariant=self.local.batch_invariant,
        )
        if residual is not None:
            self._check_residual(residual, x)
        dist.all_reduce(total, group=self.group)
        if all(step is None for step in (self.bias, self.activation, self.gate, residual)):
            return total.to(x.dtype)
        z = total.float() if self.bias is None else total.float() + self.bias
        activate = _ACTIVATIONS[self.activation]
        if self.gate is None:
            y = activate(z)
        else:
            gate, up = z.chunk(2, -1) if self.gate == "stacked" else (z[..., ::2], z[..., 1::2])
            y = activate(gate) * up
        return (y if residual is None else y + residual).to(x.dtype)

    def _take_part(
        self,
        weight: Weight,
        bias: torch.Tensor | None,
        activation: str | None,
        split: Split,
        make_pool: partial[AdapterPool],
    ) -> None:
        split.check_starts(self.in_features, column_step(weight), weight.format)
        self.columns = split.part(self.in_features, replicate=False)
        self.activation, self.gate = activation, weight.gate
        self.out_features = weight.out_features
        self.pool = make_pool(len(self.columns), self.widths)
        self.local = Linear(
            take_columns(weight, self.columns, self.pool.device),
            adapters=self.pool,
            batch_invariant=self._batch_invariant,
        )
        self.bias = (
            None
            if bias is None
            else torch.nn.Parameter(bias.detach().to(self.pool.device), requires_grad=False)
        )

    def _own_part(self, index: int, whole: SliceFactors) -> SliceFactors:
        # The gain multiplies every rank's share of the sum, but the bias must be added once.
        bias = whole.bias if self.columns.start == 0 else None
        return replace(
            whole, a=whole.a[:, self.columns.start : self.columns.stop].clone(), bias=bias
        )

    def _check_residual(self, residual: torch.Tensor, x: torch.Tensor) -> None:
        name, shape = type(self).__name__, [*x.shape[:-1], self.out_features]
        _native.check_tensor(name, "residual", residual)
        if list(residual.shape) != shape or residual.device != x.device:
            raise ValueError(
                f"{name}: residual is {list(residual.shape)} on {residual.device}, expected "
                f"{shape} on {x.device}"
            )


def _place_in(operation: str, group: dist.ProcessGroup | None) -> tuple[int, int]:
    """This process's rank in the group, and the number of ranks."""
    if not dist.is_initialized():
        raise RuntimeError(f"{operation}: call torch.distributed.init_process_group first")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"{operation}: group is {group!r}, expected a group that has this process")
    return dist.get_rank(group), dist.get_world_size(group)


def _checked_widths(operation: str, widths: Sequence[int] | None, weight: Weight) -> list[int]:
    n = weight.shape[0]
    default = [n // 2] * 2 if weight.gate == "stacked" else [n]
    if widths is None:
        return default
    whole = isinstance(widths, Sequence) and all(type(w) is int and w > 0 for w in widths)
    if not whole or sum(widths) != n:
        raise ValueError(
            f"{operation}: widths is {widths!r}, expected positive integers that add up to {n}"
        )
    if weight.gate is not None and list(widths) not in ([n], default):
        raise ValueError(
            f"{operation}: widths is {widths!r}, expected {default} for a {weight.gate} gate"
        )
    return list(widths)
