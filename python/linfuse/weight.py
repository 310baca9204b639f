"""Packed weights."""

import numbers
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch

from linfuse import _native
from linfuse._formats import FORMATS
from linfuse._native import check_float_dtype, check_integer, check_tensor, enum_value
from linfuse._scheme import Scheme, checked_scheme

DeviceLike = torch.device | str | int

# The rows and inputs that share a scale in block-scaled checkpoints.
_BLOCK = 128
# The values of `Words` in include/linfuse/weight.h.
_WORDS = {None: 0, "compressed-tensors": 1, "gptq": 2, "awq": 3, "low-first": 4, "high-first": 5}
_CPU = torch.device("cpu")


class Arrays(NamedTuple):
    """What a weight keeps on its device, after any axis of experts. A packed layout is private."""

    values: torch.Tensor  # the dense matrix, or the packed codes
    scales: torch.Tensor | None = None  # [N], or [N, groups] with padded rows
    zeros: torch.Tensor | None = None  # likewise
    places: torch.Tensor | None = None  # with `g_idx`: where each input's code lies
    global_scales: torch.Tensor | None = None  # NVFP4's multiplier and divisor, [N, 2]


class Weight:
    """A matrix W [N, K] for `linear`, or experts [E, N, K] for `moe`. `pack` makes one."""

    def __init__(self, arrays: Arrays, scheme: Scheme, dtype: torch.dtype) -> None:
        self._arrays = arrays
        self._scheme = scheme
        self._dtype = dtype
        self._operands = [arrays.values], *arrays[1:], *scheme.operands()
        self._eager_operands = scheme.spec(), *arrays

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self._arrays.values.shape[:-1], self._scheme.k))

    @property
    def out_features(self) -> int:
        """The width of the layer's output: N, or half of it with a gate."""
        return self.shape[-2] // (2 if self.gate else 1)

    @property
    def format(self) -> str:
        return self._scheme.format

    @property
    def gate(self) -> str | None:
        return self._scheme.gate

    @property
    def group_size(self) -> int | None:
        return self._scheme.group_size

    @property
    def g_idx(self) -> torch.Tensor | None:
        """The group of each input, or None if the groups are in order."""
        places, size = self._arrays.places, self.group_size
        return None if places is None or size is None else places // size

    @property
    def global_scale(self) -> torch.Tensor | None:
        """What multiplies each row's scales in NVFP4."""
        pairs = self._arrays.global_scales
        return None if pairs is None else pairs[..., 0].clone()

    @property
    def global_divisor(self) -> torch.Tensor | None:
        """What then divides them."""
        pairs = self._arrays.global_scales
        return None if pairs is None else pairs[..., 1].clone()

    @property
    def activations(self) -> str | None:
        return self._scheme.activations

    @property
    def activation_scale(self) -> float | None:
        return self._scheme.activation_scale

    @property
    def dtype(self) -> torch.dtype:
        """The type it was packed from. A quantised weight takes inputs of any floating type."""
        return self._dtype

    @property
    def device(self) -> torch.device:
        return self._arrays.values.device

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays if array is not None)

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Returns W as a new tensor, in the caller's row order."""
        dtype = check_float_dtype("dequantize", "dtype", dtype or self._dtype)
        out = torch.empty(self.shape, dtype=dtype, device=self.device)
        _native.call(_native.ops.dequantize, out, *self._operands)
        return out

    def unpack(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """Returns copies of the codes [..., N, K], and of the scales and zeros [..., N, groups]."""
        return self._unpack_to(self.device)

    def to(self, device: DeviceLike) -> "Weight":
        """Returns this weight on `device`: itself if it is there already."""
        device = _native.resolve_device("Weight.to", device)
        if device == self.device:
            return self
        arrays: list[Any] = [None if each is None else each.to(device) for each in self._arrays]
        return Weight(_settled(arrays), self._scheme, self._dtype)

    def buffers(self) -> dict[str, torch.Tensor]:
        """Its memory, for an engine to count or offload. The layout is private and may change."""
        return {name: each for name, each in self._arrays._asdict().items() if each is not None}

    def copy_(self, other: "Weight") -> "Weight":
        """Takes the values of a weight that was packed alike, so that CUDA graphs see them."""
        if not isinstance(other, Weight):
            raise TypeError(f"Weight.copy_: other is a {type(other).__name__}, expected a Weight")
        own, new = self._layout(), other._layout()
        if differing := [name for name in own | new if own.get(name) != new.get(name)]:
            name = differing[0]
            raise ValueError(
                f"Weight.copy_: other's {name} is {new.get(name)}, expected {own.get(name)}"
            )
        if self._scheme.fits_float16 and not other._scheme.fits_float16:
            raise ValueError("Weight.copy_: other has values past float16, expected none like this")
        if self._scheme.has_block_scales and not other._scheme.has_block_scales:
            raise ValueError("Weight.copy_: other has scales for each row, expected them in blocks")
        for name, values in other.buffers().items():
            getattr(self._arrays, name).copy_(values)
        _settled([*self._arrays])
        return self

    def __reduce__(self) -> tuple[Callable[..., "Weight"], tuple[Any, ...]]:
        # The packed layout may change, so it is never stored. The device goes as a tensor, which
        # torch.load's map_location can move.
        contents = self._contents()
        if "codes" in contents:  # plain pickle can't load an fp8 tensor
            contents["codes"] = contents["codes"].view(torch.int8)
        return _restore, (contents, torch.empty(1, device=self.device))

    def __repr__(self) -> str:
        options = self._options().items()
        listed = ", ".join(f"{name}={value!r}" for name, value in options if value is not None)
        return f"Weight({list(self.shape)}, {listed}, device='{self.device}')"

    def _of_dtype(self, dtype: torch.dtype) -> "Weight":
        """The same quantised weight, with another default for `dequantize`."""
        return Weight(self._arrays, self._scheme, check_float_dtype("Weight", "dtype", dtype))

    def _layout(self) -> dict[str, Any]:
        """All that a call takes from a weight, but for its values."""
        options = {name: value for name, value in self._options().items() if name != "dtype"}
        arrays = {name: (each.dtype, list(each.shape)) for name, each in self.buffers().items()}
        return {"shape": list(self.shape), **options, **arrays}

    def _unpack_to(
        self, device: torch.device
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        codes = torch.empty(self.shape, dtype=FORMATS[self.format].code_dtype, device=device)
        _native.call(_native.ops.unpack_codes, codes, *self._operands)
        groups = self._group_count()
        scales, *zeros = (
            (table[..., :groups] if self.group_size else table[..., None]).to(
                device, copy=True, memory_format=torch.contiguous_format
            )
            for table in (self._arrays.scales, self._arrays.zeros)
            if table is not None
        )
        if stored := FORMATS[self.format].scale_dtype:
            scales = scales.view(stored).float()
        return codes, scales, zeros[0].float() if zeros else None

    def _group_count(self) -> int:
        """Not the width of the tables, which are padded."""
        if self.group_size is None:
            return 1
        if self._arrays.places is None:
            return -(-self._scheme.k // self.group_size)
        # With `g_idx` there may be more, and each has its room among the codes.
        return self._arrays.values.shape[-1] * 8 // FORMATS[self.format].bits // self.group_size

    def _options(self) -> dict[str, Any]:
        """The arguments of `pack_quantized`, other than tensors, that gave this weight."""
        names = ("format", "group_size", "activations", "activation_scale", "gate", "dtype")
        return {name: getattr(self, name) for name in names}

    def _contents(self, device: torch.device = _CPU) -> dict[str, Any]:
        """All the arguments that `pack` or `pack_quantized` needs to make it again."""
        if self.format == "dense":
            return {"weight": self._arrays.values, "gate": self.gate}
        codes, scales, zeros = self._unpack_to(device)
        tensors = {"codes": codes, "scales": scales, "zeros": zeros, "g_idx": self.g_idx}
        if self._arrays.global_scales is not None:
            tensors |= {"global_scale": self.global_scale, "global_divisor": self.global_divisor}
        return tensors | self._options()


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
    """Packs `weight` [N, K] for `linear`, or [E, N, K] for `moe`.

    Args:
        format: "dense" shares a contiguous `weight`. "int8", "int4", "fp8", "mxfp4", "nvfp4" and
            "nf4" round it to nearest.
        group_size: how many inputs share a scale: a multiple of 32, or None for a whole row. For
            "mxfp4", "nvfp4" and "nf4", None is their own 32, 16 and 64.
        zero_point: fit each integer group's range with a zero point, not symmetrically.
        activations: the same as `format`, "int8" or "fp8", to quantise each token of x too (W8A8).
            With fp8 in groups of 128, x is quantised in those groups.
        gate: "stacked" (gate rows, then up rows) or "interleaved", for act(gate) * up.
        device: where the result lives; by default, with `weight`.
    """
    weight = check_tensor("pack", "weight", weight).detach()
    if not isinstance(zero_point, bool):
        raise TypeError(f"pack: zero_point is {zero_point!r}, expected True or False")
    scheme = checked_scheme("pack", weight, format, gate, group_size, activations)
    device = _native.resolve_device("pack", weight.device if device is None else device)
    if format == "dense":
        # The library shares a row-major matrix, so here it only checks the arguments.
        weight = weight.to(device).contiguous()
    source = _native.reachable_from(device, weight)
    packed = _native.call(_native.ops.pack, source, zero_point, _marker(device), *scheme.operands())
    if format == "dense":
        return Weight(Arrays(weight), scheme, weight.dtype)
    return _weight_of(packed, scheme, weight.dtype)


def pack_quantized(
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None = None,
    format: str = "int8",
    *,
    group_size: int | None = None,
    g_idx: torch.Tensor | None = None,
    words: str | None = None,
    k: int | None = None,
    activations: str | None = None,
    activation_scale: float | torch.Tensor | None = None,
    gate: str | None = None,
    dtype: torch.dtype | None = None,
    device: DeviceLike | None = None,
    global_scale: float | torch.Tensor | None = None,
    global_divisor: float | torch.Tensor | None = None,
) -> Weight:
    """Keeps another tool's quantised weight exactly: W = (codes - zeros) * scales.

    For experts, each tensor has E as a first axis.

    Args:
        codes: [N, K], one to a byte: float8_e4m3fn for "fp8", signed int8 for the integers, and
            the bits of a 4-bit float in int8 or uint8.
        scales: [N, groups]. Without groups, also [N] or one value for all. With a `group_size` of
            128, also [ceil(N / 128), groups] for square blocks. For "mxfp4", uint8 is
            an exponent plus 127.
        zeros: like `scales`; whole numbers from -128 to 128, or from -8 to 8 for "int4".
        g_idx: the group of each input, as in GPTQ's activation order.
        words: "gptq", "awq" or "compressed-tensors", for int32 codes in that layout. For two
            4-bit floats in each byte, "low-first" or "high-first" says where the even input is.
        k: the number of inputs, if the last words are not full.
        activations, activation_scale: W8A8 as in `pack`, and its static scale if it has one.
        dtype: what `dequantize` returns by default; that of `scales` if not given.
        device: where the result lives; by default, with `codes`.
        global_scale, global_divisor: what multiplies NVFP4's scales, and what then divides them.
            Each has one value, one for each expert, or one for each row.
    """
    name = "pack_quantized"
    codes = check_tensor(name, "codes", codes)
    scheme = checked_scheme(name, codes, format, gate, group_size, activations, activation_scale)
    device = _native.resolve_device(name, codes.device if device is None else device)
    info = FORMATS[format]
    if info.group_size and codes.dtype == torch.uint8:
        codes = codes.view(torch.int8)

    def given(argument: str, values: torch.Tensor) -> torch.Tensor:
        return _native.reachable_from(device, check_tensor(name, argument, values))

    def for_all_scales(argument: str, value: float | torch.Tensor | None) -> torch.Tensor | None:
        if value is None:
            return None
        if isinstance(value, numbers.Real):
            value = torch.tensor(float(value), dtype=torch.float32, device=_CPU)
        values = _per_row(given(argument, cast(torch.Tensor, value)), rows, None)
        return values.squeeze(-1)

    layout = enum_value(name, "words", words, _WORDS)
    rows, all_inputs = _shape_of_codes(codes, words, format)
    scheme = replace(scheme, k=all_inputs if k is None else check_integer(name, "k", k))
    if k == 0 and all_inputs:  # which the library would take for no k
        raise ValueError(f"{name}: k is 0, but codes has room for {all_inputs} inputs")
    scales = given("scales", scales)
    if info.scale_dtype and scales.dtype in (info.scale_dtype, torch.uint8):
        scales = scales.view(info.scale_dtype).float()
    scales = _per_row(scales, rows, scheme.group_size)
    dtype = check_float_dtype(name, "dtype" if dtype else "scales", dtype or scales.dtype)
    packed = _native.call(
        _native.ops.pack_quantized,
        given("codes", codes),
        scales,
        None if zeros is None else _per_row(given("zeros", zeros).float(), rows, scheme.group_size),
        None if g_idx is None else given("g_idx", g_idx).contiguous(),
        for_all_scales("global_scale", global_scale),
        for_all_scales("global_divisor", global_divisor),
        layout,
        _marker(device),
        *scheme.operands(),
    )
    return _weight_of(packed, scheme, dtype)


def _weight_of(packed: tuple[Any, ...], scheme: Scheme, dtype: torch.dtype) -> Weight:
    *arrays, fits_float16, has_block_scales = packed
    found = replace(scheme, fits_float16=fits_float16, has_block_scales=has_block_scales)
    return Weight(_settled(arrays), found, dtype)


def _shape_of_codes(
    codes: torch.Tensor, words: str | None, format: str
) -> tuple[tuple[int, ...], int]:
    """(N,) or (E, N), and K if every word is full."""
    *experts, first, last = codes.shape if codes.ndim > 1 else (codes.numel(),) * 2
    fields = 8 * codes.element_size() // max(FORMATS[format].bits, 1) if words else 1
    if words == "awq":
        return (*experts, last * fields), first
    if words == "gptq":
        return (*experts, last), first * fields
    return (*experts, first), last * fields


def _per_row(values: torch.Tensor, rows: tuple[int, ...], group_size: int | None) -> torch.Tensor:
    """Gives each row its own scales or zeros. The library refuses any other shape."""
    *experts, n = rows
    if group_size is None and values.numel() == 1:
        values = values.reshape(1).expand(*rows, 1)
    elif group_size is None and experts and values.shape == values.shape[:1] == rows[:1]:
        values = values[:, None, None].expand(*rows, 1)
    elif values.ndim == len(rows):
        values = values[..., None]
    elif group_size == _BLOCK and values.shape[:-1] == (*experts, -(-n // _BLOCK)):
        values = values.repeat_interleave(_BLOCK, -2)[..., :n, :]
    return values.contiguous() if experts else values


def _settled(arrays: list[Any]) -> Arrays:
    """Once their copies have ended, any stream may read them."""
    if arrays[0].is_cuda:
        torch.cuda.current_stream(arrays[0].device).synchronize()
    return Arrays(*arrays)


def _marker(device: torch.device) -> torch.Tensor:
    return torch.empty(0, device=device)


def _restore(contents: dict[str, Any], where: torch.device | torch.Tensor) -> Weight:
    device = where.device if isinstance(where, torch.Tensor) else where
    if "weight" in contents:
        return pack(**contents, device=device)
    codes = contents["codes"].view(FORMATS[contents["format"]].code_dtype)
    return pack_quantized(**contents | {"codes": codes}, device=device)
