"""What can be timed, and the least time that an H100 could take over it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

BANDS = ("decode", "batch", "prefill")
ROUTINGS = ("shuffled", "runs", "continuous", "none")
GROUP = 128
FOUR_BIT_FLOATS = ("mxfp4", "nvfp4", "nf4")

_TYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_LAUNCH_US = 1.8
_BYTES_PER_US = 3.23e6
_OPERATIONS_PER_US = 800e6
_EIGHT_BIT_OPERATIONS_PER_US = 1500e6


def band_of(tokens: int) -> str:
    return BANDS[(tokens > 32) + (tokens > 512)]


@dataclass(frozen=True)
class Op:
    name: str
    format: str | None
    """That of the base weight; None for `add_lora`."""
    dtype: torch.dtype = torch.bfloat16
    adapted: bool = False
    applies_gate: bool = False
    """Whether a layer that has a gate is timed with it."""
    eight_bit: bool = False
    """Whether it is `matmul` of an x that is already in the weight's format."""
    activations: str | None = None
    """What the layer itself quantises x to, as in `pack`."""
    grouped: bool = False
    """Whether each GROUP inputs have their own scale."""
    between: bool = False
    """Whether an ordinary kernel that writes x comes before each call."""
    invariant: bool = False

    def in_type(self, dtype: torch.dtype) -> "Op":
        """This 16-bit op in fp16 or bf16. A name that states the type follows it."""
        name = self.name.replace(_TYPE_NAMES[self.dtype], _TYPE_NAMES[dtype])
        return replace(self, name=name, dtype=dtype)


_layer = partial(Op, adapted=True, applies_gate=True)
OPS = {
    op.name: op
    for op in (
        _layer("layer_w8a16", "int8"),
        _layer("layer_w8a16_between", "int8", between=True),
        _layer("layer_w8a16_invariant", "int8", invariant=True),
        _layer("layer_w4a16", "int4", grouped=True),
        _layer("layer_w8a8", "fp8", activations="fp8"),
        _layer("layer_w8a8block", "fp8", activations="fp8", grouped=True),
        _layer("layer_bf16", "dense"),
        Op("w8a16", "int8"),
        Op("w4a16", "int4", grouped=True),
        *(Op(format, format) for format in FOUR_BIT_FLOATS),
        Op("w8a8", "int8", activations="int8"),
        Op("fp8", "fp8", eight_bit=True),
        Op("int8", "int8", eight_bit=True),
        Op("dense_bf16", "dense"),
        Op("dense_fp16", "dense", torch.float16),
        Op("gated_bf16", "dense", applies_gate=True),
        Op("lora", None, adapted=True),
        _layer("layer_w8a32", "int8", torch.float32),
        _layer("layer_fp32", "dense", torch.float32),
        Op("w8a32", "int8", torch.float32),
        Op("w4a32", "int4", torch.float32, grouped=True),
        Op("dense_fp32", "dense", torch.float32),
    )
}


@dataclass(frozen=True)
class Layer:
    name: str
    k: int
    widths: tuple[int, ...]
    """The adapters' slices."""
    has_gate: bool = False

    @property
    def n(self) -> int:
        return sum(self.widths)


def decoder_layers(hidden: int, key_value: int, mlp: int, prefix: str = "") -> dict[str, Layer]:
    layers = (
        Layer(f"{prefix}qkv", hidden, (hidden, key_value, key_value)),
        Layer(f"{prefix}o", hidden, (hidden,)),
        Layer(f"{prefix}gate_up", hidden, (mlp, mlp), has_gate=True),
        Layer(f"{prefix}down", mlp, (hidden,)),
    )
    return {layer.name: layer for layer in layers}


LLAMA_3_8B = decoder_layers(4096, 1024, 14336)


@dataclass(frozen=True)
class Case:
    op: Op
    layer: Layer
    tokens: int
    adapters: int = 0
    rank: int = 0
    routing: str | None = None
    """One of ROUTINGS. By default, shuffled up to 256 tokens and in equal runs above."""

    def __post_init__(self) -> None:
        if self.tokens < 1:
            raise ValueError(f"bench: tokens is {self.tokens}, expected at least 1")
        if self.op.adapted != (self.adapters > 0 and self.rank > 0):
            expected = "at least 1 of each" if self.op.adapted else "none"
            raise ValueError(
                f"bench: {self.op.name} has {self.adapters} adapters of rank {self.rank}, "
                f"expected {expected}"
            )
        if self.routing not in (None, *ROUTINGS):
            raise ValueError(f"bench: routing is {self.routing!r}, expected one of {ROUTINGS}")

    @property
    def band(self) -> str:
        return band_of(self.tokens)

    @property
    def is_large(self) -> bool:
        return self.tokens > 256

    @property
    def gate(self) -> str | None:
        return "stacked" if self.op.applies_gate and self.layer.has_gate else None

    @property
    def columns(self) -> int:
        return self.layer.n // (2 if self.gate else 1)

    @property
    def adapter_parameters(self) -> int:
        """Of one adapter."""
        return self.rank * (self.layer.k * len(self.layer.widths) + self.layer.n)

    @property
    def floor_us(self) -> float:
        """A launch and the least memory traffic, or the arithmetic: whichever takes longer."""
        size = self.op.dtype.itemsize
        weights = self.layer.n * self.layer.k if self.op.format else 0
        weight_bytes = {
            **dict.fromkeys(("int4", *FOUR_BIT_FLOATS), weights // 2 + weights // GROUP * size),
            "int8": weights + self.layer.n * size,
            "fp8": weights + self.layer.n * size,
        }.get(self.op.format or "", weights * size)
        out_passes = 1 if self.op.format else 2  # add_lora reads y, then writes it
        x_bytes = self.tokens * self.layer.k * (1 if self.op.eight_bit else size)
        others = out_passes * self.tokens * self.columns + self.adapters * self.adapter_parameters
        operations = 2 * self.tokens * (weights + self.adapter_parameters)
        narrow = self.op.eight_bit or self.op.activations
        rate = _EIGHT_BIT_OPERATIONS_PER_US if narrow else _OPERATIONS_PER_US
        return max(
            _LAUNCH_US + (weight_bytes + x_bytes + size * others) / _BYTES_PER_US, operations / rate
        )

    def ids(self) -> torch.Tensor:
        """Each token's adapter, counted from 0, on the CPU."""
        token = torch.arange(self.tokens, dtype=torch.int32, device="cpu")
        order = torch.randperm(
            self.tokens, generator=torch.Generator().manual_seed(0), device="cpu"
        )
        shuffled = (token % self.adapters)[order]
        routing = self.routing or ("runs" if self.is_large else "shuffled")
        if routing == "runs":
            return token * self.adapters // self.tokens
        if routing == "continuous":  # three prompts, then a quarter of single tokens
            quarter = 4 * token // self.tokens
            return torch.where(quarter < 3, quarter % self.adapters, shuffled)
        return shuffled if routing == "shuffled" else torch.full_like(token, -1)


def grid_of_cases(
    op_names: Sequence[str],
    layers: Sequence[Layer],
    token_counts: Sequence[int],
    routing: str | None,
) -> list[Case]:
    """In order of layer, with up to 8 adapters of rank 16 where the op has any."""
    return [
        Case(op, layer, tokens, min(tokens, 8), 16, routing)
        if op.adapted
        else Case(op, layer, tokens)
        for layer in layers
        for op in (OPS[name] for name in op_names)
        for tokens in token_counts
    ]
