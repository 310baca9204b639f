"""compressed-tensors checkpoints, as llm-compressor writes them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch

from linfuse._checkpoint import inert_fields
from linfuse._checkpoint.bit_fields import unpack_words, word_count
from linfuse._checkpoint.four_bit_floats import E2M1_FORMATS, take_e2m1
from linfuse._checkpoint.settings import OTHER_FORMAT_REMEDY, Settings
from linfuse._checkpoint.stored_layers import INPUT_GROUP, LayerTensors, PackScheme, QuantizedLayer
from linfuse._formats import FORMATS

_E2M1_LAYOUTS = {f"{format}-pack-quantized": format for format in E2M1_FORMATS}
_LAYOUTS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", *_E2M1_LAYOUTS)
_UNSUPPORTED = {"transform_config": "rotating weights and activations"}
_FIELDS = ("quant_method", "format", "config_groups", "ignore", "sparsity_config")
# group_size and block_structure count only under their strategies, and actorder only for weights.
_NUMBER_FIELDS = (
    *("num_bits", "type", "symmetric", "dynamic", "strategy", "group_size", "block_structure"),
    *("actorder", "scale_dtype"),
)
_SCALE_TYPES = ("float16", "bfloat16", "float32", "float8_e8m0fnu")


class CompressedTensors:
    def __init__(self, settings: Settings) -> None:
        settings.require_unset(_UNSUPPORTED)
        sparsity = settings.section("sparsity_config")
        sparsity.choice("format", ["dense"], "dense")
        sparsity.refuse_unknown("format", *inert_fields.COMPRESSED_SPARSITY)
        # Its cache and its attention stay unquantised, and they may be all that was.
        has_cache = bool(settings.fields.get("kv_cache_scheme"))
        layouts = [*_LAYOUTS, "mixed-precision", *["dense"] * has_cache]
        layout = settings.choice("format", layouts, remedy=OTHER_FORMAT_REMEDY)
        settings.refuse_unknown(*_FIELDS, *inert_fields.COMPRESSED_TENSORS)
        groups = settings.section("config_groups")
        if not groups.fields and not has_cache:
            settings.refuse("config_groups", "at least one scheme")
        self._groups: dict[str, _Group | _E2M1Group] = {}
        self._targets = _Targets()
        for section in map(groups.section, groups.fields):
            if _is_for_attention(section):
                continue
            self._groups |= dict.fromkeys(section.names("targets"), _read_group(section, layout))
            self._targets.add(section, "targets")
        self._ignored = _Targets()
        self._ignored.add(settings, "ignore")

    def read_layer(self, layer: LayerTensors) -> QuantizedLayer | None:
        target = self._targets.closest(layer)
        if target is None or self._ignored.closest(layer) is not None:
            return None
        return self._groups[target].read_layer(layer)


class _Targets:
    """Names of layers, patterns after re:, and names of classes."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._patterns: dict[str, Callable[[str], object]] = {}

    def add(self, settings: Settings, key: str) -> None:
        for entry in settings.names(key):
            if entry.startswith("re:"):
                self._patterns[entry] = settings.pattern(key, entry.removeprefix("re:")).match
            else:
                self._names.add(entry)

    def closest(self, layer: LayerTensors) -> str | None:
        """As in compressed-tensors: a name, else a pattern, else a class, each alphabetically."""
        patterns = [
            entry for entry, match in self._patterns.items() if any(map(match, layer.names))
        ]
        for found in self._names & {*layer.names}, patterns, self._names & {*layer.classes}:
            if found:
                return min(found)
        return None


def _read_group(settings: Settings, layout: str) -> _Group | _E2M1Group:
    """One entry of config_groups."""
    settings.require_unset({"output_activations": "quantising a layer's output"})
    settings.refuse_unknown("targets", "format", "weights", "input_activations")
    if "weights" not in settings.fields:
        settings.refuse("weights", "a scheme for them")
    own = settings.choice("format", _LAYOUTS, layout)
    if own in _E2M1_LAYOUTS:
        return _E2M1Group(settings, _E2M1_LAYOUTS[own])
    return _Group(settings, is_packed=own == "pack-quantized")


class _E2M1Group:
    def __init__(self, settings: Settings, format: str) -> None:
        self._format = format
        self._has_activations = "input_activations" in settings.fields
        weights = settings.section("weights")
        weights.choice("num_bits", [4])
        weights.choice("type", ["float"])
        weights.choice("group_size", [FORMATS[format].group_size])
        strategy = "tensor_group" if format == "nvfp4" else "group"
        for key, value in ("strategy", strategy), ("symmetric", True), ("dynamic", False):
            weights.choice(key, [value], value)
        weights.choice("actorder", [False, "weight", "static"], False)
        weights.refuse_unknown(*_NUMBER_FIELDS, *inert_fields.COMPRESSED_NUMBERS)

    def read_layer(self, layer: LayerTensors) -> QuantizedLayer:
        format, has_activations = self._format, self._has_activations
        if has_activations:
            layer.remaining.pop("input_global_scale", None)
        found = take_e2m1(
            layer, format, "weight_packed", "weight_scale", has_activations=has_activations
        )
        if format == "mxfp4":
            return found
        return replace(found, global_divisor=layer.take_number("weight_global_scale"))


class _Group:
    """Integers or fp8."""

    def __init__(self, settings: Settings, *, is_packed: bool) -> None:
        self._is_packed = is_packed
        weights = settings.section("weights")
        kind = weights.choice("type", ["int"] if self._is_packed else ["int", "float"], "int")
        widths = [4, 8] if kind == "int" else [8]
        self._bits = weights.choice("num_bits", widths, 8, OTHER_FORMAT_REMEDY)
        self._format = f"int{self._bits}" if kind == "int" else "fp8"
        symmetries = [True, False] if kind == "int" else [True]
        self._is_symmetric = weights.choice("symmetric", symmetries, True)
        weights.choice("dynamic", [False], False)
        orders = [False, "weight", "static", True, "group", "dynamic"]
        self._is_reordered = weights.choice("actorder", orders, False) in orders[3:]
        self._rows, self._group_size = _tile(weights)
        _check_other_fields(weights)

        self._activations: str | None = None
        self._skipped_activations: str | None = None
        self._is_static = False
        if "input_activations" in settings.fields:
            self._plan_activations(settings.section("input_activations"))

    def _plan_activations(self, inputs: Settings) -> None:
        inputs.choice("num_bits", [8], 8)
        format = "int8" if inputs.choice("type", ["int", "float"], "int") == "int" else "fp8"
        is_symmetric = inputs.choice("symmetric", [True, False], True)
        is_dynamic = inputs.choice("dynamic", [True, False], False)
        strategies = ["tensor", "token", "group"] if is_dynamic else ["tensor"]
        is_grouped = inputs.choice("strategy", strategies, _implied_strategy(inputs)) == "group"
        _check_other_fields(inputs)

        weights = PackScheme(self._format, self._group_size, not self._is_symmetric)
        if weights == PackScheme(format) and is_symmetric and not is_grouped:
            self._activations, self._is_static = format, not is_dynamic
        elif (
            (format, weights) == ("fp8", PackScheme("fp8", INPUT_GROUP))
            and (is_symmetric and is_grouped and not self._is_reordered)
            and inputs.fields.get("group_size") == INPUT_GROUP
            and "e8m0" not in str(inputs.fields.get("scale_dtype"))
        ):
            self._activations = format
        # Block fp8 always has such activations, so a warning would tell nobody anything.
        elif not (is_grouped and format == self._format == "fp8" and self._rows != 1):
            traits = ["asymmetric"] * (not is_symmetric) + ["grouped"] * is_grouped
            self._skipped_activations = (
                f"{' '.join([*traits, format])} activations beside {weights}"
            )

    def read_layer(self, layer: LayerTensors) -> QuantizedLayer:
        group_size, groups = layer.groups(self._group_size)
        read_scales = layer.take_scales("weight_scale", self._rows, groups)
        has_g_idx = "weight_g_idx" in layer or (self._is_reordered and groups > 1)
        if self._skipped_activations:
            layer.remaining.pop("input_scale", None)
            layer.remaining.pop("input_zero_point", None)
        _drop_null_zero_point(layer, "input_zero_point")
        g_idx = (
            layer.take_g_idx("weight_g_idx", group_size, may_be_unset=True) if has_g_idx else None
        )
        # Groups of inputs must be the weight's.
        activations = self._activations if g_idx is None else None
        return QuantizedLayer(
            PackScheme(self._format, group_size, not self._is_symmetric, activations),
            (layer.n, layer.k),
            self._take_codes(layer),
            read_scales,
            self._take_zeros(layer, groups),
            g_idx=g_idx,
            activation_scale=layer.take_number("input_scale") if self._is_static else None,
            skipped_activations=self._skipped_activations,
        )

    def _take_codes(self, layer: LayerTensors) -> Callable[[torch.Tensor], None]:
        n, k, bits = layer.n, layer.k, self._bits
        if not self._is_packed:
            dtype = FORMATS[self._format].code_dtype
            return layer.take("weight", [dtype], (n, k)).copy_to
        packed = layer.take("weight_packed", [torch.int32], (n, word_count(k, bits)))
        if "weight_shape" in layer:
            shape = layer.take("weight_shape", [torch.int64, torch.int32], (2,))
            if (stated := shape.read().tolist()) != [n, k]:
                raise ValueError(f"{shape.name} is {stated}, but the config gives {[n, k]}")

        def copy_codes_to(out: torch.Tensor) -> None:
            for rows, words in packed.slabs():
                out[rows].copy_(unpack_words(words, bits)[:, :k])

        return copy_codes_to

    def _take_zeros(self, layer: LayerTensors, groups: int) -> Callable[[], torch.Tensor] | None:
        suffix, n, bits = "weight_zero_point", layer.n, self._bits
        if self._is_symmetric:
            _drop_null_zero_point(layer, suffix)
            return None
        # Older versions did not pack them, and none does for a whole tensor or a block.
        if suffix in layer and layer.remaining[suffix].dtype == torch.int32 and self._rows == 1:
            packed = layer.take(suffix, [torch.int32], (word_count(n, bits), groups))
            return lambda: unpack_words(packed.read().T, bits)[:, :n].T
        return layer.take_tiled(suffix, [torch.int8], self._rows, groups)


def _is_for_attention(group: Settings) -> bool:
    targets = group.names("targets")
    ends = ("Attention", "attn", "attn$")
    return "weights" not in group.fields and all(target.endswith(ends) for target in targets)


def _check_other_fields(numbers: Settings) -> None:
    types = [prefix + name for name in _SCALE_TYPES for prefix in ("torch.", "")]
    numbers.choice("scale_dtype", types, types[0])
    numbers.refuse_unknown(*_NUMBER_FIELDS, *inert_fields.COMPRESSED_NUMBERS)


def _implied_strategy(settings: Settings) -> str:
    size = settings.fields.get("group_size")
    return "tensor" if size is None else "channel" if size == -1 else "group"


def _tile(weights: Settings) -> tuple[int | None, int | None]:
    """The rows and columns that share a scale. None is all of them."""
    strategies = ["tensor", "channel", "group", "block"]
    match weights.choice("strategy", strategies, _implied_strategy(weights)):
        case "tensor":
            return None, None
        case "channel":
            return 1, None
        case "group":
            return 1, weights.group_size("group_size")
    return weights.block("block_structure")


def _drop_null_zero_point(layer: LayerTensors, suffix: str) -> None:
    """Older versions wrote zeros for symmetric schemes. Anything else is left, to be refused."""
    if suffix in layer and not layer.remaining[suffix].read().float().any():
        del layer.remaining[suffix]
