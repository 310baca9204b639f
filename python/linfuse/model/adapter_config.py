"""PEFT's adapter_config.json: the scale of each module, and what linfuse has to refuse."""

from __future__ import annotations

import math
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from linfuse.model.files import read_json, refuse_lfs_pointer

MERGE_REMEDY = "merge it into its base with PEFT's merge_and_unload(), and load that as the model"
CLASSIFIERS = ("score", "classifier")

# Fields that change the arithmetic when they are set: the name of the feature, and any remedy.
_UNSUPPORTED_FIELDS = {
    "alora_invocation_tokens": ("activated LoRA", None),
    "arrow_config": ("Arrow routing", "load the adapters that it routes among one by one"),
    "enable_lora": ("the merged q, k, v form of early PEFT", MERGE_REMEDY),
    "kasa_config": ("KaSA", MERGE_REMEDY),
    "layer_replication": ("layer replication", None),
    "monteclora_config": ("MonteCLoRA", MERGE_REMEDY),
    "target_parameters": ("LoRA on experts or other bare parameters", MERGE_REMEDY),
    "trainable_token_indices": ("training single or added tokens", MERGE_REMEDY),
    "use_bdlora": ("block-diagonal LoRA", MERGE_REMEDY),
    "use_qalora": ("QA-LoRA", None),
}
_HONOURED_FIELDS = frozenset(
    {
        "alpha_pattern",
        "ensure_weight_tying",
        "exclude_modules",
        "init_lora_weights",
        "layers_to_transform",
        "lora_alpha",
        "lora_bias",
        "modules_to_save",
        "peft_type",
        "r",
        "rank_pattern",
        "target_modules",
        "task_type",
        "use_dora",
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
        "velora_config",
    }
)
KNOWN_FIELDS = _HONOURED_FIELDS.union(_INERT_FIELDS, _UNSUPPORTED_FIELDS)
_INITS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
_INITS_THAT_PEFT_CONVERTS = {
    "astra": "Astra",
    "corda": "CorDA",
    "lora_ga": "LoRA-GA",
    "olora": "OLoRA",
    "pissa": "PiSSA",
}
_TIED_HEAD = "lm_head"
_HIGHEST_RANK = 1024
_LARGEST_NUMBER = 1e30  # a scale has to fit fp32
_LARGEST_FILE_BYTES = 16 << 20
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
    targets_all_linear: bool
    excluded: ModuleFilter | None
    layers: list[int]
    dora: bool
    lora_bias: bool
    ties_head: bool
    """The head repeats what the adapter does to the embedding."""
    saved_endings: list[str]
    classifies: bool

    def scale(self, module: str) -> float:
        rank = self.rank.of(module)
        return self.alpha.of(module) / (math.sqrt(rank) if self.rank_stabilized else rank)

    def saves(self, module: str) -> bool:
        """Whether the file has a whole replacement for this module."""
        # PEFT lists the embedding in place of a head that is tied to it.
        tied = self.ties_head and module == _TIED_HEAD
        if tied and any(ending.endswith(("embed_tokens", "wte")) for ending in self.saved_endings):
            return True
        return module.endswith(tuple(self.saved_endings))

    def field_that_omits(self, module: str) -> str | None:
        """The field that would make PEFT skip this module's factors, if there is one."""
        if self.saves(module):
            return "modules_to_save"
        if self.ties_head and module == _TIED_HEAD:
            return None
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
    """Read a LoRA configuration, or raise ValueError with the field that can't be honoured."""
    fields = _read_fields(path)
    _refuse_other_methods(fields)
    _refuse_lora_variants(fields)
    _refuse_an_altered_base(fields.get("init_lora_weights"))
    if unknown := [name for name, value in fields.items() if value and name not in KNOWN_FIELDS]:
        warnings.warn(f"{path}: ignoring unknown fields: {', '.join(unknown)}", stacklevel=2)

    dora, lora_bias = _flag(fields, "use_dora"), _flag(fields, "lora_bias")
    if dora and lora_bias:
        raise ValueError("use_dora and lora_bias are both set, which PEFT does not allow")
    classifies = fields.get("task_type") == "SEQ_CLS"
    return AdapterConfig(
        rank=_per_module(fields, "r", "rank_pattern", _PEFT_DEFAULT_RANK),
        alpha=_per_module(fields, "lora_alpha", "alpha_pattern", _PEFT_DEFAULT_ALPHA),
        rank_stabilized=_flag(fields, "use_rslora"),
        targets=_module_filter(fields, "target_modules"),
        targets_all_linear=_is_all_linear(fields.get("target_modules")),
        excluded=_module_filter(fields, "exclude_modules"),
        layers=_layer_numbers(fields.get("layers_to_transform")),
        dora=dora,
        lora_bias=lora_bias,
        ties_head=_flag(fields, "ensure_weight_tying"),
        # PEFT saves the classifier of this task whether or not the config lists it.
        saved_endings=_saved_endings(fields) + list(CLASSIFIERS) * classifies,
        classifies=classifies,
    )


def _read_fields(path: Path) -> dict[str, Any]:
    refuse_lfs_pointer(path)
    if (size := path.stat().st_size) > _LARGEST_FILE_BYTES:
        raise ValueError(
            f"{path.name} has {size:,} bytes, expected at most {_LARGEST_FILE_BYTES:,}"
        )
    return read_json(path)


def _refuse_other_methods(fields: dict[str, Any]) -> None:
    if "lora_parameters" in fields:
        raise ValueError(
            "lora_parameters marks an MLX adapter, and only PEFT's format is supported; merge it "
            "into its base with mlx_lm.fuse, and load that as the model"
        )
    if "alpha" in fields and "lora_alpha" not in fields:
        raise ValueError("the config has alpha but no lora_alpha; rename it if that is its meaning")
    method = fields.get("peft_type")
    if method is None and not {"r", "lora_alpha"} <= fields.keys():
        raise ValueError("the config has no peft_type, expected 'LORA'")
    if method not in (None, "LORA"):
        raise _bad_value("peft_type", method, f"'LORA'; if its method allows, {MERGE_REMEDY}")
    if fields.get("task_type") == "TOKEN_CLS":
        raise ValueError("task_type is 'TOKEN_CLS', and token classification is not supported")


def _refuse_lora_variants(fields: dict[str, Any]) -> None:
    for name, (feature, remedy) in _UNSUPPORTED_FIELDS.items():
        value = fields.get(name)
        # An empty object turns a variant on with its default settings.
        if value or (value == {} and name.endswith("_config")):
            refusal = f"{name} is set, and {feature} is not supported"
            raise ValueError(f"{refusal}; {remedy}" if remedy else refusal)


def _refuse_an_altered_base(init: Any) -> None:
    if (init.lower() if isinstance(init, str) else init) in _INITS_THAT_KEEP_THE_BASE:
        return
    method = _INITS_THAT_PEFT_CONVERTS.get(str(init).lower().partition("_niter_")[0])
    conversion = (
        "convert it to plain LoRA with PEFT's "
        "save_pretrained(..., path_initial_model_for_weight_conversion=...)"
    )
    raise ValueError(
        f"init_lora_weights is {init!r}, and {method or 'such'} adapters expect altered base "
        f"weights; {conversion if method else MERGE_REMEDY}"
    )


def _per_module(fields: dict[str, Any], name: str, pattern_name: str, default: int) -> PerModule:
    def checked(field: str, value: Any) -> float:
        finite = type(value) in (int, float) and abs(value) <= _LARGEST_NUMBER
        if name == "r" and not (finite and 1 <= value <= _HIGHEST_RANK and value == int(value)):
            raise _bad_value(field, value, f"an integer from 1 to {_HIGHEST_RANK}")
        if not finite:
            raise _bad_value(field, value, f"a number within ±{_LARGEST_NUMBER}")
        return float(value)

    patterns = fields.get(pattern_name) or {}
    if not isinstance(patterns, dict):
        raise _bad_value(pattern_name, patterns, "an object")
    exceptions = [
        (_compiled(pattern_name, key, r"(.*\.)?({})"), checked(f"{pattern_name}[{key!r}]", value))
        for key, value in patterns.items()
    ]
    return PerModule(checked(name, fields.get(name, default)), exceptions)


def _flag(fields: dict[str, Any], name: str) -> bool:
    value = fields.get(name)
    if not isinstance(value, bool | None):
        raise _bad_value(name, value, "true or false")
    return bool(value)


def _saved_endings(fields: dict[str, Any]) -> list[str]:
    value = fields.get("modules_to_save") or []
    if not isinstance(value, list) or not all(entry and isinstance(entry, str) for entry in value):
        raise _bad_value("modules_to_save", value, "a list of names")
    return value


def _is_all_linear(value: Any) -> bool:
    return isinstance(value, str) and value.lower() == "all-linear"


def _module_filter(fields: dict[str, Any], name: str) -> ModuleFilter | None:
    value = fields.get(name)
    if not value or _is_all_linear(value):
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
    except (OverflowError, RecursionError) as error:
        raise ValueError(f"{field} has a regular expression that is too large: {error}") from error


def _bad_value(field: str, value: Any, expected: str) -> ValueError:
    return ValueError(f"{field} is {value!r}, expected {expected}")
