"""MXFP4 and NVFP4, which every maker stores as two E2M1 codes in a byte, the even input low."""

from __future__ import annotations

from dataclasses import replace

import torch

from linfuse._checkpoint.bit_fields import copy_nibbles
from linfuse._checkpoint.settings import Settings
from linfuse._checkpoint.stored_layers import LayerTensors, PackScheme, QuantizedLayer
from linfuse._formats import FORMATS

_SCALE_TYPES = {"mxfp4": (torch.uint8, torch.float8_e8m0fnu), "nvfp4": (torch.float8_e4m3fn,)}
E2M1_FORMATS = tuple(_SCALE_TYPES)


def take_e2m1(
    layer: LayerTensors, format: str, codes: str, scales: str, *, has_activations: bool = False
) -> QuantizedLayer:
    """`codes` and `scales` are the suffixes of those tensors."""
    n, k, size = layer.n, layer.k, FORMATS[format].group_size
    assert size is not None, "both formats have their own groups"
    groups = -(-k // size)
    packed = layer.take(codes, [torch.uint8], (n, -(-k // 2)), (n, groups, size // 2))
    stored = layer.take(scales, _SCALE_TYPES[format], (n, groups))

    def copy_codes_to(out: torch.Tensor) -> None:
        for rows, pairs in packed.slabs():
            copy_nibbles(pairs.flatten(1), out[rows])

    return QuantizedLayer(
        PackScheme(format, size),
        (n, k),
        copy_codes_to,
        lambda: stored.read().view(_SCALE_TYPES[format][-1]).float(),
        skipped_activations=f"quantised activations beside {format}" if has_activations else None,
    )


def take_nvfp4_of_modelopt(layer: LayerTensors) -> QuantizedLayer:
    has_activations = layer.remaining.pop("input_scale", None) is not None
    found = take_e2m1(layer, "nvfp4", "weight", "weight_scale", has_activations=has_activations)
    return replace(found, global_scale=layer.take_number("weight_scale_2"))


class Mxfp4:
    """GPT-OSS's own method. Only the tensors show which layers have it."""

    def __init__(self, settings: Settings) -> None:
        settings.refuse_unknown("quant_method", "modules_to_not_convert", "dequantize")

    def read_layer(self, layer: LayerTensors) -> QuantizedLayer:
        return take_e2m1(layer, "mxfp4", "weight_blocks", "weight_scales")
