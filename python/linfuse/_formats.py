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


FORMATS = {
    name: FormatInfo(value, bits, _native.DTYPES[dtype], bool(zero_points), bool(quantizes_inputs))
    for value, (name, bits, dtype, zero_points, quantizes_inputs) in enumerate(
        zip(*_native.ops.formats(), strict=True)
    )
}
QUANTIZED_FORMATS = tuple(name for name, info in FORMATS.items() if info.bits)
ACTIVATION_FORMATS = tuple(name for name, info in FORMATS.items() if info.quantizes_inputs)
