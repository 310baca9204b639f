"""A linear layer as a checkpoint holds it, whichever tool wrote it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Protocol

import torch

from linfuse._checkpoint.scratch import scratch_matrix
from linfuse._checkpoint.tensor_files import StoredTensor
from linfuse._formats import FORMATS
from linfuse._native import FLOAT_DTYPES
from linfuse.weight import Weight, pack, pack_quantized

# The only size of group in which the kernels quantise activations, to fp8.
INPUT_GROUP = 128
_SCALE_TYPES = (*FLOAT_DTYPES, torch.float8_e8m0fnu)
_SAMPLE_WIDTH = 128
_ONE_VALUE = [(1,), (), (1, 1)]


@dataclass(frozen=True)
class PackScheme:
    """The arguments of `pack`."""

    format: str
    group_size: int | None = None
    zero_point: bool = False
    activations: str | None = None

    def pack(
        self, matrix: torch.Tensor, gate: str | None = None, device: torch.device | None = None
    ) -> Weight:
        return pack(matrix, **asdict(self), gate=gate, device=device)

    def check(self) -> None:
        """Raises what `pack` would, without waiting for a real layer."""
        self.pack(torch.ones(1, _SAMPLE_WIDTH, dtype=torch.float16, device="cpu"))

    def __str__(self) -> str:
        parts = [f"in groups of {self.group_size}" if self.group_size else "per channel"]
        parts += ["zero points"] * self.zero_point
        parts += [f"{self.activations} activations"] * bool(self.activations)
        return f"{self.format} {', '.join(parts)}"


@dataclass(frozen=True)
class DenseLayer:
    weight: StoredTensor


@dataclass(frozen=True)
class QuantizedLayer:
    """W = (codes - zeros) * scales, with its shapes checked and its values still in the files."""

    scheme: PackScheme
    shape: tuple[int, int]
    copy_codes_to: Callable[[torch.Tensor], None]
    # Both are [N, groups].
    read_scales: Callable[[], torch.Tensor]
    read_zeros: Callable[[], torch.Tensor] | None = None
    g_idx: torch.Tensor | None = None
    activation_scale: float | None = None
    # How the checkpoint would quantise activations, if the kernels can't and users should know.
    skipped_activations: str | None = None
    # What multiplies NVFP4's scales, and what then divides them.
    global_scale: float = 1.0
    global_divisor: float = 1.0

    def can_stack_on(self, other: QuantizedLayer) -> bool:
        if (self.scheme, self.activation_scale) != (other.scheme, other.activation_scale):
            return False
        if self.g_idx is None or other.g_idx is None:
            return self.g_idx is other.g_idx
        return torch.equal(self.g_idx, other.g_idx)


StoredLayer = DenseLayer | QuantizedLayer


def pack_stacked(
    layers: Sequence[QuantizedLayer], gate: str | None, dtype: torch.dtype, device: torch.device
) -> Weight:
    """Reads layers that can be stacked. Each row keeps its own scales."""
    return _pack(layers, (), layers[0].g_idx, gate, dtype, device)


def pack_experts(
    experts: Sequence[Sequence[QuantizedLayer]],
    gate: str | None,
    dtype: torch.dtype,
    device: torch.device,
) -> Weight:
    """Likewise for the layers of each expert, which may have an activation order of its own."""
    first, orders = experts[0][0], [own[0].g_idx for own in experts]
    g_idx = None
    if any(order is not None for order in orders):
        plain = torch.arange(first.shape[1], device="cpu") // (first.scheme.group_size or 1)
        g_idx = torch.stack([plain if order is None else order.long() for order in orders])
    layers = [layer for own in experts for layer in own]
    return _pack(layers, (len(experts),), g_idx, gate, dtype, device)


def _pack(
    layers: Sequence[QuantizedLayer],
    experts: tuple[int, ...],
    g_idx: torch.Tensor | None,
    gate: str | None,
    dtype: torch.dtype,
    device: torch.device,
) -> Weight:
    first = layers[0]
    rows = [layer.shape[0] for layer in layers]
    codes = scratch_matrix(sum(rows), first.shape[1], FORMATS[first.scheme.format].code_dtype)
    for layer, part in zip(layers, codes.split(rows), strict=True):
        layer.copy_codes_to(part)
    zeros = None
    if any(layer.read_zeros for layer in layers):
        zeros = torch.cat([layer.read_zeros() for layer in layers if layer.read_zeros])

    def by_expert(by_row: torch.Tensor) -> torch.Tensor:
        return torch.unflatten(by_row, 0, (*experts, -1))

    def for_each_row(values: list[float]) -> torch.Tensor | None:
        if all(value == 1 for value in values):
            return None
        own = torch.tensor(values, dtype=torch.float32, device="cpu")
        return by_expert(own.repeat_interleave(torch.tensor(rows, device="cpu")))

    return pack_quantized(
        by_expert(codes),
        by_expert(torch.cat([layer.read_scales() for layer in layers])),
        # Symmetric GPTQ stores zero points too, and the kernels are faster without.
        by_expert(zeros) if zeros is not None and zeros.any() else None,
        first.scheme.format,
        group_size=first.scheme.group_size,
        g_idx=g_idx,
        activations=first.scheme.activations,
        activation_scale=first.activation_scale,
        gate=gate,
        dtype=dtype,
        device=device,
        global_scale=for_each_row([layer.global_scale for layer in layers]),
        global_divisor=for_each_row([layer.global_divisor for layer in layers]),
    )


class LayerTensors:
    """The stored tensors of one linear layer, from which a method takes what it expects."""

    def __init__(
        self,
        names: tuple[str, str],
        module: torch.nn.Module,
        shape: tuple[int, int],
        tensors: dict[str, StoredTensor],
    ) -> None:
        # In the files, then in the model. Configs use either.
        self.names = names
        self.classes = [kind.__name__ for kind in type(module).__mro__]
        self.n, self.k = shape
        self.remaining = dict(tensors)

    def __contains__(self, suffix: str) -> bool:
        return suffix in self.remaining

    def take(
        self, suffix: str, dtypes: Sequence[torch.dtype], *shapes: tuple[int, ...]
    ) -> StoredTensor:
        name = f"{self.names[0]}.{suffix}"
        if suffix not in self.remaining:
            raise ValueError(f"{name} is missing, though the config has that layer quantised")
        tensor = self.remaining.pop(suffix)
        if tensor.dtype not in dtypes:
            raise ValueError(f"{name} is {tensor.dtype}, expected {' or '.join(map(str, dtypes))}")
        if tensor.shape not in shapes:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}, expected {list(shapes[0])} for the "
                f"config's settings and a layer of {self.k} inputs and {self.n} outputs"
            )
        return tensor

    def groups(self, group_size: int | None) -> tuple[int | None, int]:
        """The size and number of groups in a row. One group is a scale per channel."""
        if group_size is None or group_size >= self.k:
            return None, 1
        return group_size, -(-self.k // group_size)

    def take_tiled(
        self, suffix: str, dtypes: Sequence[torch.dtype], rows: int | None, groups: int
    ) -> Callable[[], torch.Tensor]:
        """Values that `rows` rows share, or all if None. The result reads them as [N, groups]."""
        n, rows = self.n, min(rows or self.n, self.n)
        shape = (-(-n // rows), groups)
        spellings = _ONE_VALUE if shape == (1, 1) else [shape, *[shape[:1]] * (groups == 1)]
        # The last is ModelOpt's for blocks.
        tensor = self.take(suffix, dtypes, *spellings, (shape[0], 1, groups, 1))
        return lambda: _read_wide(tensor).view(shape).repeat_interleave(rows, dim=0)[:n]

    def take_scales(self, suffix: str, rows: int | None, groups: int) -> Callable[[], torch.Tensor]:
        return self.take_tiled(suffix, _SCALE_TYPES, rows, groups)

    def take_number(self, suffix: str) -> float:
        tensor = self.take(suffix, FLOAT_DTYPES, *_ONE_VALUE)
        scale = float(tensor.read())
        if not 0 < scale < math.inf:
            raise ValueError(f"{tensor.name} is {scale}, expected a positive, finite number")
        return scale

    def take_g_idx(
        self, suffix: str, group_size: int | None, *, may_be_unset: bool
    ) -> torch.Tensor | None:
        """None if the inputs are grouped in their own order."""
        tensor = self.take(suffix, (torch.int32, torch.int64), (self.k,))
        g_idx = tensor.read()
        in_order = torch.arange(self.k, device="cpu") // (group_size or self.k)
        # compressed-tensors fills one that it never computed with -1, and reads that as in order.
        if (g_idx == in_order).all() or (may_be_unset and (g_idx == -1).all()):
            return None
        if g_idx.min() < 0 or g_idx.max() > in_order[-1]:
            raise ValueError(
                f"{tensor.name} runs from {g_idx.min()} to {g_idx.max()}, expected groups from 0 "
                f"to {in_order[-1]}"
            )
        return g_idx


class Method(Protocol):
    """One tool's way of storing quantised layers."""

    def read_layer(self, layer: LayerTensors) -> QuantizedLayer | None:
        """None if the layer is not quantised."""


def _read_wide(tensor: StoredTensor) -> torch.Tensor:
    values = tensor.read()
    return values.float() if values.dtype == torch.float8_e8m0fnu else values
