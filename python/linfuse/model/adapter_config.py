"""PEFT's adapter_config.json: the scale of each module, and what linfuse has to refuse."""

from __future__ import annotations

import json
import math
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# Fields that change the arithmetic when they are set, with the name of the feature.
_UNSUPPORTED_FIELDS = {
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow routing",
    "enable_lora": "the merged q, k, v form of early PEFT",
    "ensure_weight_tying": "an adapter shared with the embedding",
    "kasa_config": "KaSA",
    "layer_replication": "layer replication",
    "lora_bias": "a bias on B",
    "modules_to_save": "replacing whole modules",
    "monteclora_config": "MonteCLoRA",
    "target_parameters": "LoRA on bare parameters",
    "trainable_token_indices": "replacing token embeddings",
    "use_bdlora": "block-diagonal LoRA",
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
}
_HONOURED_FIELDS = frozenset(
    {
        "alpha_pattern",
        "exclude_modules",
        "init_lora_weights",
        "layers_to_transform",
        "lora_alpha",
        "peft_type",
        "r",
        "rank_pattern",
        "target_modules",
        "use_rslora",
    }
)
# These matter only in training, or only through init_lora_weights or the tensors in the file.
_INERT_FIELDS = frozenset(
    {
        "astra_config",
        "auto_mapping",
        "base_model_name_or_path",
        "bias",
        "corda_config",
        "eva_config",
        "fan_in_fan_out",
        "inference_mode",
        "layers_pattern",
        "loftq_config",
        "lora_dropout",
        "lora_ga_config",
        "megatron_config",
        "megatron_core",
        "merge_weights",
        "peft_version",
        "qalora_group_size",
        "revision",
        "runtime_config",
        "task_type",
        "velora_config",
    }
)
KNOWN_FIELDS = _HONOURED_FIELDS.union(_INERT_FIELDS, _UNSUPPORTED_FIELDS)
_INITS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "mica")
_PEFT_DEFAULT_RANK = 8
_PEFT_DEFAULT_ALPHA = 8

# A regular expression for a whole module name, or a list of name endings.
ModuleFilter = re.Pattern[str] | list[str]


@dataclass(frozen=True)
class PerModule:
    """A number with exceptions. As in PEFT, the first pattern that matches wins."""

    default: float
    exceptions: list[tuple[re.Pattern[str], float]]

    def of(self, module: str) -> float:
        matches = (value for pattern, value in self.exceptions if pattern.fullmatch(module))
        return next(matches, self.default)


@dataclass(frozen=True)
class AdapterConfig:
    rank: PerModule
    alpha: PerModule
    rank_stabilized: bool
    targets: ModuleFilter | None
    excluded: ModuleFilter | None
    layers: list[int]

    def scale(self, module: str) -> float:
        rank = self.rank.of(module)
        return self.alpha.of(module) / (math.sqrt(rank) if self.rank_stabilized else rank)

    def field_that_omits(self, module: str) -> str | None:
        """The field that would make PEFT skip this module's tensors, if there is one."""
        if self.excluded is not None and _selects(self.excluded, module):
            return "exclude_modules"
        if self.targets is not None and not _selects(self.targets, module):
            return "target_modules"
        named_in_full = isinstance(self.targets, list) and module in self.targets
        numbers = {int(part) for part in module.split(".") if part.isdecimal()}
        if self.layers and not named_in_full and numbers.isdisjoint(self.layers):
            return "layers_to_transform"
        return None


def read_adapter_config(path: Path) -> AdapterConfig:
    """Read a plain LoRA configuration, or raise ValueError with the field that is not one."""
    fields = _read_fields(path)
    _refuse_other_methods(fields)
    _refuse_lora_variants(fields)
    if unknown := [name for name, value in fields.items() if value and name not in KNOWN_FIELDS]:
        warnings.warn(f"{path}: ignoring unknown fields: {', '.join(unknown)}", stacklevel=2)

    rank_stabilized = fields.get("use_rslora")
    if not isinstance(rank_stabilized, bool | None):
        raise _bad_value("use_rslora", rank_stabilized, "true or false")
    return AdapterConfig(
        rank=_per_module(fields, "r", "rank_pattern", _PEFT_DEFAULT_RANK),
        alpha=_per_module(fields, "lora_alpha", "alpha_pattern", _PEFT_DEFAULT_ALPHA),
        rank_stabilized=bool(rank_stabilized),
        targets=_module_filter(fields, "target_modules"),
        excluded=_module_filter(fields, "exclude_modules"),
        layers=_layer_numbers(fields.get("layers_to_transform")),
    )


def refuse_lfs_pointer(path: Path) -> None:
    signature = b"version https://git-lfs"
    with path.open("rb") as file:
        if file.read(len(signature)) == signature:
            raise ValueError(f"{path.name} is a Git LFS pointer; fetch it with `git lfs pull`")


def _read_fields(path: Path) -> dict[str, Any]:
    refuse_lfs_pointer(path)
    try:
        # Given bytes, json detects UTF-8 and UTF-16, with or without a byte order mark.
        fields = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path.name} is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise ValueError(f"{path.name} holds a {type(fields).__name__}, expected a JSON object")
    return fields


def _refuse_other_methods(fields: dict[str, Any]) -> None:
    if "lora_parameters" in fields:
        raise ValueError("lora_parameters marks an MLX adapter; only PEFT's format is supported")
    if "alpha" in fields and "lora_alpha" not in fields:
        raise ValueError("the config has alpha but no lora_alpha; rename it if that is its meaning")
    method = fields.get("peft_type")
    if method is None and not {"r", "lora_alpha"} <= fields.keys():
        raise ValueError("the config has no peft_type, expected 'LORA'")
    if method not in (None, "LORA"):
        raise _bad_value("peft_type", method, "'LORA'")


def _refuse_lora_variants(fields: dict[str, Any]) -> None:
    for name, feature in _UNSUPPORTED_FIELDS.items():
        value = fields.get(name)
        # An empty object turns a variant on with its default settings.
        if value or (value == {} and name.endswith("_config")):
            raise ValueError(f"{name} is set, and {feature} is not supported")
    init = fields.get("init_lora_weights")
    if (init.lower() if isinstance(init, str) else init) not in _INITS_THAT_KEEP_THE_BASE:
        raise ValueError(
            f"init_lora_weights is {init!r}, so the adapter expects altered base weights; PEFT "
            "converts most such adapters to plain LoRA with "
            "save_pretrained(..., path_initial_model_for_weight_conversion=...)"
        )


def _per_module(fields: dict[str, Any], name: str, pattern_name: str, default: int) -> PerModule:
    def checked(field: str, value: Any) -> float:
        if type(value) not in (int, float) or not math.isfinite(value):
            raise _bad_value(field, value, "a finite number")
        if name == "r" and (value < 1 or value != int(value)):
            raise _bad_value(field, value, "a positive integer")
        return float(value)

    patterns = fields.get(pattern_name) or {}
    if not isinstance(patterns, dict):
        raise _bad_value(pattern_name, patterns, "an object")
    exceptions = [
        (_compiled(pattern_name, key, r"(.*\.)?({})"), checked(f"{pattern_name}[{key!r}]", value))
        for key, value in patterns.items()
    ]
    return PerModule(checked(name, fields.get(name, default)), exceptions)


def _module_filter(fields: dict[str, Any], name: str) -> ModuleFilter | None:
    value = fields.get(name)
    if not value or (isinstance(value, str) and value.lower() == "all-linear"):
        return None
    if isinstance(value, str):
        return _compiled(name, value)
    if isinstance(value, list) and all(isinstance(entry, str) for entry in value):
        return value
    raise _bad_value(name, value, "a regular expression or a list of names")


def _layer_numbers(value: Any) -> list[int]:
    numbers = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(number) is int for number in numbers):
        raise _bad_value("layers_to_transform", value, "an integer or a list of integers")
    return numbers


def _selects(modules: ModuleFilter, module: str) -> bool:
    if isinstance(modules, list):
        return any(f".{module}".endswith(f".{ending}") for ending in modules)
    return modules.fullmatch(module) is not None


def _compiled(field: str, pattern: str, template: str = "{}") -> re.Pattern[str]:
    try:
        return re.compile(template.format(pattern))
    except re.error as error:
        raise _bad_value(field, pattern, f"a regular expression ({error.msg})") from error


def _bad_value(field: str, value: Any, expected: str) -> ValueError:
    return ValueError(f"{field} is {value!r}, expected {expected}")
