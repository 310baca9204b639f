"""The weight formats, as the library's table has them."""

from dataclasses import dataclass

import torch

from linfuse import _native


@dataclass(frozen=True)
class FormatInfo:
    value: int  # of the enum
    bits: int  # of a code; 0 if it is not quantised
    code_dtype: torch.dtype
    zero_points: bool
    quantizes_inputs: bool
    group_size: int | None  # its own, if it always has groups
    scale_dtype: torch.dtype | None  # if its scales are kept in a byte


# By the values of `ScaleType` in include/linfuse/info.h.
_SCALE_DTYPES = None, torch.float8_e8m0fnu, torch.float8_e4m3fn

FORMATS = {
    name: FormatInfo(
        value,
        bits,
        _native.DTYPES[dtype],
        bool(zeros),
        bool(inputs),
        group or None,
        _SCALE_DTYPES[scales],
    )
    for value, (name, bits, dtype, zeros, inputs, group, scales) in enumerate(
        zip(*_native.ops.formats(), strict=True)
    )
}
QUANTIZED_FORMATS = tuple(name for name, info in FORMATS.items() if info.bits)
ACTIVATION_FORMATS = tuple(name for name, info in FORMATS.items() if info.quantizes_inputs)
