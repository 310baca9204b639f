"""fp8 checkpoints: Transformers' two kinds, and GPTQModel's, whose scales divide."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from linfuse._checkpoint import inert_fields
from linfuse._checkpoint.gptq_family import LayerRules
from linfuse._checkpoint.settings import Settings
from linfuse._checkpoint.skip_lists import SkipList
from linfuse._checkpoint.stored_layers import (
    INPUT_GROUP,
    LayerTensors,
    Method,
    PackScheme,
    QuantizedLayer,
)

_E4M3 = ("e4m3", "float8_e4m3fn", "float8_e4m3")
_SKIP_LISTS = ("ignored_layers", "modules_to_not_convert")
_SHARED = ("quant_method", "fmt", "activation_scheme", "weight_block_size", *_SKIP_LISTS)
_DEFAULT_BLOCK = (128, 128)
# GPTQModel names its format as the others do. Only it writes these.
_GPTQMODEL_FIELDS = ("weight_scale_semantics", "weight_scale_method")


def read_fp8(settings: Settings) -> Method:
    is_gptqmodel = any(key in settings.fields for key in _GPTQMODEL_FIELDS)
    return _InverseFp8(settings) if is_gptqmodel else _NativeFp8(settings)


class _NativeFp8:
    def __init__(self, settings: Settings) -> None:
        settings.choice("fmt", _E4M3, "e4m3")
        # The stored scales are rounded to powers of two already.
        self._rounds_scales = settings.choice("scale_fmt", ["float", "ue8m0"], "float") == "ue8m0"
        for key in "store_dtype", "expert_dtype":
            settings.choice(key, ["fp8"], "fp8")
        settings.refuse_unknown(
            *_SHARED, "scale_fmt", "store_dtype", "expert_dtype", *inert_fields.NATIVE_FP8
        )
        has_blocks = "weight_block_size" in settings.fields
        self._block = settings.block("weight_block_size") if has_blocks else None
        schemes = ["dynamic", "static"]
        self._is_static = settings.choice("activation_scheme", schemes, "dynamic") == "static"
        self._unquantized = SkipList(settings, *_SKIP_LISTS)

    def read_layer(self, layer: LayerTensors) -> QuantizedLayer | None:
        if self._unquantized.has(layer.names):
            return None
        # Despite its name, the second multiplies too.
        stored = [name for name in ("weight_scale", "weight_scale_inv") if name in layer]
        scale_name = next(iter(stored), "weight_scale_inv" if self._block else "weight_scale")
        block = self._block
        # Without a size, Transformers means its default, and AutoFP8 one scale.
        if stored == ["weight_scale_inv"] and math.prod(layer.remaining[scale_name].shape) > 1:
            block = block or _DEFAULT_BLOCK
        rows, columns = block or (None, None)
        group_size, groups = layer.groups(columns)
        read_scales = layer.take_scales(scale_name, rows, groups)
        codes = layer.take("weight", [torch.float8_e4m3fn], (layer.n, layer.k))
        input_name = "activation_scale" if "activation_scale" in layer else "input_scale"
        input_scale = layer.take_number(input_name) if self._is_static else None
        # Beside blocks, activations have a scale for each group of a block's width.
        has_kernel_groups = columns == INPUT_GROUP and not (self._is_static or self._rounds_scales)
        activations = "fp8" if block is None or has_kernel_groups else None
        return QuantizedLayer(
            PackScheme("fp8", group_size, activations=activations),
            (layer.n, layer.k),
            codes.copy_to,
            read_scales,
            activation_scale=None if block else input_scale,
            skipped_activations="static fp8 activations beside blocks"
            if block and input_scale
            else None,
        )


class FbgemmFp8:
    """A scale for each row."""

    def __init__(self, settings: Settings) -> None:
        settings.refuse_unknown("quant_method", "activation_scale_ub", *_SKIP_LISTS)
        self._unquantized = SkipList(settings, *_SKIP_LISTS)

    def read_layer(self, layer: LayerTensors) -> QuantizedLayer | None:
        if self._unquantized.has(layer.names):
            return None
        return QuantizedLayer(
            PackScheme("fp8"),
            (layer.n, layer.k),
            layer.take("weight", [torch.float8_e4m3fn], (layer.n, layer.k)).copy_to,
            layer.take_scales("weight_scale", 1, 1),
            skipped_activations="fp8 activations with a bound on their scales",
        )


@dataclass(frozen=True)
class _Tile:
    """The rows and columns that share a scale. None is all of them."""

    rows: int | None
    columns: int | None


class _InverseFp8:
    """W = codes / weight_scale_inv, beside unquantised activations."""

    def __init__(self, settings: Settings) -> None:
        self._rules = LayerRules(settings, _inverse_tile, *_SHARED, *_GPTQMODEL_FIELDS)
        self._unquantized = SkipList(settings, *_SKIP_LISTS)

    def read_layer(self, layer: LayerTensors) -> QuantizedLayer | None:
        tile = self._rules.scheme_of(layer.names)
        if tile is None or "weight_scale_inv" not in layer or self._unquantized.has(layer.names):
            return None
        group_size, groups = layer.groups(tile.columns)
        read_divisors = layer.take_scales("weight_scale_inv", tile.rows, groups)
        return QuantizedLayer(
            PackScheme("fp8", group_size),
            (layer.n, layer.k),
            layer.take("weight", [torch.float8_e4m3fn], (layer.n, layer.k)).copy_to,
            lambda: read_divisors().float().reciprocal(),
        )


def _inverse_tile(settings: Settings) -> _Tile:
    for key in "format", "checkpoint_format", "fmt":
        settings.choice(key, (*_E4M3, "fp8"), "e4m3")
    settings.choice("weight_scale_semantics", ["inverse"], "inverse")
    fixed = {"bits": 8, "group_size": -1, "sym": True, "desc_act": False, "act_bits": 16}
    for key, value in (*fixed.items(), ("activation_scheme", "dynamic"), ("data_type", "fp")):
        settings.choice(key, [value], value)
    implied = "block" if "weight_block_size" in settings.fields else "row"
    match settings.choice("weight_scale_method", ["tensor", "row", "block"], implied):
        case "tensor":
            return _Tile(None, None)
        case "row":
            return _Tile(1, None)
    return _Tile(*settings.block("weight_block_size"))
