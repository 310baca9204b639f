"""PEFT's adapter_config.json: the modules that it adapts or saves, and the scale of each."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from typing import Any

from linfuse._files.messages import bad_value, shown
from linfuse._files.patterns import PatternBudget
from linfuse._peft import variants
from linfuse._peft.fields import refuse_what_cannot_be_honoured
from linfuse._peft.targets import (
    LayerFilter,
    ModuleFilter,
    PerModule,
    endings,
    is_list_of_strings,
    with_parents,
)

CLASSIFIERS = ("score", "classifier")

_TIED_HEAD = "lm_head"
_HIGHEST_RANK = 1024
_LARGEST_NUMBER = 1e30  # a scale has to fit fp32
_MOST_SAVED_MODULES = 512
_MOST_EXCEPTIONS = 8192
_PEFT_DEFAULT_RANK = 8
_PEFT_DEFAULT_ALPHA = 8


@dataclass(frozen=True)
class AdapterConfig:
    rank: PerModule
    alpha: PerModule
    rank_stabilized: bool
    targets: ModuleFilter | None
    targets_all_linear: bool
    excluded: ModuleFilter | None
    layers: LayerFilter | None
    starts_at_random: bool
    """PEFT gives random factors to a module that has none in the file."""
    dora: bool
    lora_bias: bool
    ties_head: bool
    """The head repeats what the adapter does to the embedding."""
    saved_endings: tuple[str, ...]
    task: str | None
    trained_tokens: variants.TrainedTokens | None
    target_parameters: frozenset[str]
    blocks: variants.Blocks | None
    pooling: int
    merged_parts: tuple[bool, ...]
    base_name: str | None
    base_class: str | None
    fields: dict[str, Any]

    def scale(self, module: str) -> float:
        rank = self.rank.of(module)
        return self.alpha.of(module) / (math.sqrt(rank) if self.rank_stabilized else rank)

    def saves(self, module: str) -> bool:
        """Whether tensors of this module are those of a trained copy."""
        # PEFT lists the embedding in place of a head that is tied to it.
        tied = self.ties_head and module == _TIED_HEAD
        if tied and any(ending.endswith(("embed_tokens", "wte")) for ending in self.saved_endings):
            return True
        # Earlier versions of PEFT matched any ending, even within a word.
        return any(name.endswith(self.saved_endings) for name in with_parents(module))

    def targets_weight_of(self, module: str) -> bool:
        return self.targets_parameter(f"{module}.weight")

    def targets_parameter(self, name: str) -> bool:
        return not self.target_parameters.isdisjoint(endings(name))

    def field_that_omits(self, module: str) -> str | None:
        """The field that would make PEFT skip this module's factors, if there is one."""
        is_tied = self.ties_head and module == _TIED_HEAD
        if self.saves(module) and (is_tied or self._is_within_saved(module)):
            return "modules_to_save"
        if is_tied or self.targets_weight_of(module):
            return None
        if self.excluded is not None and self.excluded.selects(module):
            return "exclude_modules"
        if self.targets is not None and not self.targets.selects(module):
            return "target_modules"
        # PEFT counts layers only for a module that it found by an ending.
        named_in_full = self.targets is not None and module in self.targets.names
        if self.layers is not None and not named_in_full and not self.layers.selects(module):
            return "layers_to_transform"
        return None

    def _is_within_saved(self, module: str) -> bool:
        return any(f".{ending}." in f".{module}." for ending in self.saved_endings)


def parse_adapter_config(content: bytes, budget: PatternBudget) -> AdapterConfig:
    """A LoRA configuration, or ValueError with the field that can't be honoured."""
    fields = _parse_fields(content)
    refuse_what_cannot_be_honoured(fields)
    dora, lora_bias = _flag(fields, "use_dora"), _flag(fields, "lora_bias")
    if dora and lora_bias:
        raise ValueError("use_dora and lora_bias are both set, which PEFT does not allow")
    task, mapping = _text(fields, "task_type"), fields.get("auto_mapping")
    return AdapterConfig(
        rank=_per_module(fields, "r", "rank_pattern", _PEFT_DEFAULT_RANK, budget),
        alpha=_per_module(fields, "lora_alpha", "alpha_pattern", _PEFT_DEFAULT_ALPHA, budget),
        rank_stabilized=_flag(fields, "use_rslora"),
        targets=_module_filter(fields, "target_modules", budget),
        targets_all_linear=_is_all_linear(fields.get("target_modules")),
        excluded=_module_filter(fields, "exclude_modules", budget),
        layers=_layer_filter(fields, budget),
        starts_at_random=not fields.get("init_lora_weights", True),
        dora=dora,
        lora_bias=lora_bias,
        ties_head=_flag(fields, "ensure_weight_tying"),
        # PEFT saves the classifier of this task whether or not the config lists it.
        saved_endings=_saved_endings(fields) + CLASSIFIERS * (task in ("SEQ_CLS", "TOKEN_CLS")),
        task=task,
        trained_tokens=variants.read_trained_tokens(fields),
        target_parameters=variants.read_target_parameters(fields),
        blocks=variants.read_blocks(fields),
        pooling=variants.read_pooling(fields),
        merged_parts=variants.read_merged_parts(fields),
        base_name=_text(fields, "base_model_name_or_path"),
        base_class=_text(mapping, "base_model_class") if isinstance(mapping, dict) else None,
        fields=fields,
    )


def _parse_fields(content: bytes) -> dict[str, Any]:
    try:
        # Given bytes, json detects UTF-8 and UTF-16, with or without a byte order mark.
        fields = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the config is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise ValueError(f"the config holds a {type(fields).__name__}, expected a JSON object")
    return fields


def _per_module(
    fields: dict[str, Any], name: str, pattern_name: str, default: int, budget: PatternBudget
) -> PerModule:
    def checked(field: str, value: Any) -> float:
        finite = type(value) in (int, float) and abs(value) <= _LARGEST_NUMBER
        if name == "r" and not (finite and 1 <= value <= _HIGHEST_RANK and value == int(value)):
            raise bad_value(field, value, f"an integer from 1 to {_HIGHEST_RANK}")
        if not finite:
            raise bad_value(field, value, f"a number within ±{_LARGEST_NUMBER}")
        return float(value)

    patterns = fields.get(pattern_name) or {}
    if not isinstance(patterns, dict) or len(patterns) > _MOST_EXCEPTIONS:
        raise bad_value(pattern_name, patterns, f"an object with at most {_MOST_EXCEPTIONS:,} keys")
    exceptions = {
        key: checked(f"{pattern_name}[{shown(key)}]", value) for key, value in patterns.items()
    }
    return PerModule(pattern_name, checked(name, fields.get(name, default)), exceptions, budget)


def _text(fields: dict[str, Any], name: str) -> str | None:
    value = fields.get(name)
    return value if isinstance(value, str) and value.isprintable() else None


def _flag(fields: dict[str, Any], name: str) -> bool:
    value = fields.get(name)
    if not isinstance(value, bool | None):
        raise bad_value(name, value, "true or false")
    return bool(value)


def _saved_endings(fields: dict[str, Any]) -> tuple[str, ...]:
    value = fields.get("modules_to_save") or []
    if not is_list_of_strings(value) or not all(value) or len(value) > _MOST_SAVED_MODULES:
        raise bad_value("modules_to_save", value, f"a list of at most {_MOST_SAVED_MODULES} names")
    return tuple(value)


def _is_all_linear(value: Any) -> bool:
    return isinstance(value, str) and value.lower() == "all-linear"


def _module_filter(fields: dict[str, Any], name: str, budget: PatternBudget) -> ModuleFilter | None:
    value = fields.get(name)
    return None if not value or _is_all_linear(value) else ModuleFilter(name, value, budget)


def _layer_filter(fields: dict[str, Any], budget: PatternBudget) -> LayerFilter | None:
    value = fields.get("layers_to_transform")
    numbers = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(number) is int for number in numbers):
        raise bad_value("layers_to_transform", value, "an integer or a list of integers")
    return LayerFilter(numbers, fields.get("layers_pattern"), budget) if numbers else None
