"""The fields of those variants that are plain LoRA once they are written out, and of tokens."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from linfuse._files.messages import bad_value
from linfuse._peft.fields import MERGE_REMEDY
from linfuse._peft.targets import endings, is_list_of_strings

# In the order in which a module of experts has them. It has the first or the second.
EXPERT_PARAMETERS = ("gate_up_proj", "up_proj", "down_proj")

_MOST_NAMES = 512
_MOST_MERGED_PARTS = 4
_LARGEST_COUNT = 1 << 24
_PEFT_DEFAULT_POOLING = 16


@dataclass(frozen=True)
class Blocks:
    """use_bdlora: the parts of names whose A is block-diagonal, and those whose B is."""

    in_a: list[str]
    in_b: list[str]
    count: int

    def of(self, module: str) -> tuple[int, int]:
        a, b = (any(part in module for part in parts) for parts in (self.in_a, self.in_b))
        return self.count if a else 1, self.count if b else 1


@dataclass(frozen=True)
class TrainedTokens:
    """trainable_token_indices: for the input embedding, or by the endings of modules."""

    default: list[int] | None
    by_ending: dict[str, list[int]]

    def of(self, module: str) -> list[int] | None:
        own = (self.by_ending[name] for name in endings(module) if name in self.by_ending)
        return next(own, self.default)


def read_blocks(fields: dict[str, Any]) -> Blocks | None:
    value = fields.get("use_bdlora")
    if not value:
        return None
    if isinstance(value, dict):
        in_a, in_b = (value.get(f"target_modules_bd_{factor}") or [] for factor in "ab")
        count = value.get("nblocks", 1)
        if _are_names(in_a) and _are_names(in_b) and _is_count(count) and count > 0:
            return Blocks(in_a, in_b, count)
    raise bad_value("use_bdlora", value, "an object with lists of names and a positive nblocks")


def read_pooling(fields: dict[str, Any]) -> int:
    if not fields.get("use_qalora"):
        return 1
    size: int = fields.get("qalora_group_size", _PEFT_DEFAULT_POOLING)
    if not _is_count(size) or size == 0:
        raise bad_value("qalora_group_size", size, "a positive integer")
    return size


def read_merged_parts(fields: dict[str, Any]) -> tuple[bool, ...]:
    """enable_lora: which of a fused layer's equal parts, such as q, k and v, are adapted."""
    value = fields.get("enable_lora")
    if not value:
        return ()
    are_flags = isinstance(value, list) and all(type(flag) is bool for flag in value)
    if not are_flags or not any(value) or len(value) > _MOST_MERGED_PARTS:
        raise bad_value(
            "enable_lora", value, f"up to {_MOST_MERGED_PARTS} flags, of which one is on"
        )
    return tuple(value)


def read_target_parameters(fields: dict[str, Any]) -> frozenset[str]:
    """The endings of their names."""
    value = fields.get("target_parameters") or []
    if not is_list_of_strings(value) or not all(
        name.rpartition(".")[2] in ("weight", *EXPERT_PARAMETERS) for name in value
    ):
        expected = f"the weights of layers, routers or experts; {MERGE_REMEDY}"
        raise bad_value("target_parameters", value, expected)
    return frozenset(value)


def read_trained_tokens(fields: dict[str, Any]) -> TrainedTokens | None:
    value = fields.get("trainable_token_indices")
    if not value:
        return None
    lists = value.values() if isinstance(value, dict) else [value]
    if not all(isinstance(each, list) and all(map(_is_count, each)) for each in lists):
        raise bad_value(
            "trainable_token_indices", value, "a list of tokens, or one for each module"
        )
    return TrainedTokens(None, value) if isinstance(value, dict) else TrainedTokens(value, {})


def _are_names(value: Any) -> bool:
    return is_list_of_strings(value) and len(value) <= _MOST_NAMES


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < _LARGEST_COUNT
