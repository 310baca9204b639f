"""One layer's random weights and adapters, in enough copies that no call finds them in a cache."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch.nn import functional

from linfuse._bench.cases import FOUR_BIT_FLOATS, GROUP, Layer, Op
from linfuse._pool import AdapterPool
from linfuse.weight import Arrays, Weight, pack, pack_quantized

POOL_SLOTS = 32
# Only a toy layer would need more to be cold, and millions would exhaust the memory.
MOST_COPIES = 8192
_LARGEST_CODES = {"int4": 7, "int8": 127, "fp8": 448}


@dataclass(frozen=True)
class Factors:
    """The adapters of a pool as plain tensors."""

    a: torch.Tensor
    """[slots, slices * rank, K]"""
    b: list[torch.Tensor]
    """[slots, width, rank] for each slice"""

    def select(self, first: int, count: int) -> "Factors":
        slots = slice(first, first + count)
        return Factors(self.a[slots], [b[slots] for b in self.b])


def quantize(
    matrix: torch.Tensor, format: str, grouped: bool = False, block_rows: int = 1
) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes and scales [rows, groups], made without linfuse so that they can check it."""
    width = GROUP if grouped else matrix.shape[1]
    groups = functional.pad(matrix.float(), (0, -matrix.shape[1] % width)).unflatten(1, (-1, width))
    largest = functional.max_pool1d(groups.abs().amax(dim=2).T, block_rows, ceil_mode=True).T
    largest = largest.repeat_interleave(block_rows, dim=0)[: len(matrix)]
    # A GPU would multiply by a number's reciprocal, and so round ties otherwise than the layer.
    scales = largest / groups.new_tensor(_LARGEST_CODES[format])
    if format == "int4":
        scales = scales.to(matrix.dtype)
    steps = (groups / scales[..., None]).flatten(1)[:, : matrix.shape[1]].contiguous()
    codes = steps.to(torch.float8_e4m3fn) if format == "fp8" else steps.round_().to(torch.int8)
    return codes, scales


def dequantize(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    if scales.shape[1] > 1:
        scales = scales.repeat_interleave(GROUP, dim=1)[:, : codes.shape[1]]
    return codes.float() * scales


def weight_copies(first: Weight, count: int) -> list[Weight]:
    """`first`, and others with the same values in memory of their own."""
    arrays = [
        Arrays._make(a if a is None else a.clone() for a in first._arrays) for _ in range(count - 1)
    ]
    if first.device.type == "cuda":  # kernels may prefetch packed weights out of order
        torch.cuda.synchronize(first.device)
    return [first, *(Weight(each, first._scheme, first.dtype) for each in arrays)]


class Operands:
    """Makes each operand when it is first asked for. All copies of one hold the same values."""

    def __init__(
        self, layer: Layer, dtype: torch.dtype, device: torch.device, cold_bytes: int
    ) -> None:
        self.layer = layer
        self.dtype = dtype
        self.device = device
        self._cold_bytes = cold_bytes
        self._generator = torch.Generator(device).manual_seed(0)
        self._quantized: dict[tuple[str, bool], tuple[torch.Tensor, torch.Tensor]] = {}
        self._weights: dict[Hashable, list[Weight]] = {}
        self._factors: dict[tuple[int, int], list[Factors]] = {}
        self._pools: dict[tuple[int, int], list[AdapterPool]] = {}

    def normal(self, *shape: int, terms: int = 1) -> torch.Tensor:
        """Scaled so that a sum of `terms` products with unit values has unit size."""
        values = torch.empty(shape, dtype=self.dtype, device=self.device)
        return values.normal_(std=terms**-0.5, generator=self._generator)

    def copies_needed(self, bytes_each: int) -> int:
        return min(max(2, math.ceil(self._cold_bytes / bytes_each)), MOST_COPIES)

    @cached_property
    def matrices(self) -> list[torch.Tensor]:
        return self.cold_copies(self.normal(self.layer.n, self.layer.k, terms=self.layer.k))

    def quantized(self, format: str, grouped: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
        if (format, grouped) not in self._quantized:
            block_rows = GROUP if grouped and format == "fp8" else 1  # as checkpoints have it
            matrix = self.matrices[0]
            self._quantized[format, grouped] = quantize(matrix, format, grouped, block_rows)
        return self._quantized[format, grouped]

    def cold_copies(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        return [tensor, *(tensor.clone() for _ in range(self.copies_needed(tensor.nbytes) - 1))]

    def exact_matrix(self, format: str, grouped: bool) -> torch.Tensor:
        """In fp32, what the weights of `format` stand for."""
        if format == "dense":
            return self.matrices[0].float()
        if format in FOUR_BIT_FLOATS:
            return pack(self.matrices[0], format).dequantize(torch.float32)
        return dequantize(*self.quantized(format, grouped))

    def weights(self, op: Op, gate: str | None) -> list[Weight]:
        format = op.format or "dense"
        if format == "dense":
            return [pack(matrix, gate=gate) for matrix in self.matrices]
        key = format, gate, op.activations, op.grouped
        if key not in self._weights:
            if format in FOUR_BIT_FLOATS:
                first = pack(self.matrices[0], format, gate=gate)
            else:
                first = pack_quantized(
                    *self.quantized(format, op.grouped),
                    format=format,
                    group_size=GROUP if op.grouped else None,
                    gate=gate,
                    activations=op.activations,
                    dtype=self.dtype,
                )
            self._weights[key] = weight_copies(first, self.copies_needed(first.nbytes))
        return self._weights[key]

    def factors(self, slots: int, rank: int, count: int) -> list[Factors]:
        copies = self._factors.setdefault((slots, rank), [])
        if not copies:
            k, widths = self.layer.k, self.layer.widths
            a = self.normal(slots, len(widths) * rank, k, terms=k)
            copies.append(Factors(a, [self.normal(slots, n, rank, terms=rank) for n in widths]))
        while len(copies) < count:
            copies.append(Factors(copies[0].a.clone(), [b.clone() for b in copies[0].b]))
        return copies[:count]

    def pools(self, slots: int, rank: int, count: int) -> list[AdapterPool]:
        """Full pools of the adapters that `factors` gives."""
        pools = self._pools.setdefault((slots, rank), [])
        if len(pools) < count:
            factors = self.factors(slots, rank, 1)[0]
            a, b = factors.a.cpu(), [b.cpu() for b in factors.b]
            adapters = [(a[slot].split(rank), [each[slot] for each in b]) for slot in range(slots)]
            while len(pools) < count:
                pool = AdapterPool(
                    self.layer.k,
                    self.layer.widths,
                    slots=slots,
                    max_rank=rank,
                    dtype=self.dtype,
                    device=self.device,
                )
                for slot, adapter in enumerate(adapters):
                    pool.load(slot, *adapter)
                pools.append(pool)
        return pools[:count]
