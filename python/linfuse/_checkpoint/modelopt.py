"""Checkpoints from NVIDIA's ModelOpt, in its 8-bit algorithms and NVFP4."""

from __future__ import annotations

from dataclasses import dataclass

from linfuse._checkpoint import inert_fields
from linfuse._checkpoint.four_bit_floats import take_nvfp4_of_modelopt
from linfuse._checkpoint.settings import OTHER_FORMAT_REMEDY, Settings
from linfuse._checkpoint.skip_lists import WildcardList
from linfuse._checkpoint.stored_layers import LayerTensors, PackScheme, QuantizedLayer
from linfuse._formats import FORMATS

_SKIP_LISTS = ("exclude_modules", "ignore")
_MIXED = "mixed_precision"


@dataclass(frozen=True)
class _Algorithm:
    format: str
    # The rows and columns that share a scale. None is all of them.
    rows: int | None
    columns: int | None = None
    activations: str | None = None
    is_static: bool = False


_ALGORITHMS = {
    "fp8": _Algorithm("fp8", None, activations="fp8", is_static=True),
    "fp8_per_channel_per_token": _Algorithm("fp8", 1, activations="fp8"),
    "w8a16_fp8": _Algorithm("fp8", None),
    "w8a16": _Algorithm("int8", 1),
    **dict.fromkeys(["nvfp4", "w4a16_nvfp4"], _Algorithm("nvfp4", 1, FORMATS["nvfp4"].group_size)),
}
_BLOCKS = "fp8_pb_wo"


class ModelOpt:
    def __init__(self, settings: Settings) -> None:
        if "quantization" in settings.fields:  # as in hf_quant_config.json
            settings.refuse_unknown("quantization", "quant_method", *inert_fields.MODELOPT)
            settings = settings.section("quantization")
        self._unquantized = WildcardList(settings, *_SKIP_LISTS)
        self._default, self._layers = None, {}
        if str(settings.fields.get("quant_algo")).lower() == _MIXED:
            layers = settings.section("quantized_layers")
            self._layers = {name: _algorithm(layers.section(name)) for name in layers.fields}
        elif "quant_algo" in settings.fields:  # Without one, only the KV cache was quantised.
            self._default = _algorithm(settings)
        settings.refuse_unknown(
            *("quant_method", "quant_algo", "group_size", "quantized_layers", *_SKIP_LISTS),
            *inert_fields.MODELOPT,
        )

    def read_layer(self, layer: LayerTensors) -> QuantizedLayer | None:
        own = (self._layers[name] for name in layer.names if name in self._layers)
        algorithm = next(own, self._default)
        if algorithm is None or self._unquantized.has(layer.names):
            return None
        if algorithm.format == "nvfp4":
            return take_nvfp4_of_modelopt(layer)
        group_size, groups = layer.groups(algorithm.columns)
        read_scales = layer.take_scales("weight_scale", algorithm.rows, groups)
        codes = layer.take("weight", [FORMATS[algorithm.format].code_dtype], (layer.n, layer.k))
        # A layer whose inputs were left alone has no scale for them.
        is_static = algorithm.is_static and "input_scale" in layer
        activations = algorithm.activations if is_static == algorithm.is_static else None
        return QuantizedLayer(
            PackScheme(algorithm.format, group_size, activations=activations),
            (layer.n, layer.k),
            codes.copy_to,
            read_scales,
            activation_scale=layer.take_number("input_scale") if is_static else None,
        )


def _algorithm(settings: Settings) -> _Algorithm:
    name = settings.choice("quant_algo", [*_ALGORITHMS, _BLOCKS], remedy=OTHER_FORMAT_REMEDY)
    if name != _BLOCKS:
        if size := _ALGORITHMS[name].columns:
            settings.choice("group_size", [size], size)
        return _ALGORITHMS[name]
    side = settings.group_size("group_size", 128)
    return _Algorithm("fp8", side, side)
