"""The spellings of a tensor's name in an adapter file, reduced to that of save_pretrained."""

from __future__ import annotations

import re
from dataclasses import dataclass

TOKEN_VALUES = "trainable_tokens_delta"
_PEFT_PREFIX = "base_model.model."
# A raw state dict has the adapter's name in each key.
_NAME = r"(\.(?P<name>(?!weight$)[^.]+))?"
# What follows a module's name, and how save_pretrained writes it.
_SPELLINGS = [
    (re.compile(rf"(?P<module>.+)\.{stored}"), part)
    for stored, part in {
        rf"lora_A{_NAME}\.weight": "lora_A.weight",
        rf"lora_B{_NAME}\.weight": "lora_B.weight",
        rf"lora_B{_NAME}\.bias": "lora_B.bias",
        rf"lora_embedding_A{_NAME}": "lora_embedding_A",
        rf"lora_embedding_B{_NAME}": "lora_embedding_B",
        rf"lora_magnitude_vector{_NAME}(\.weight)?": "lora_magnitude_vector",
        r"weight_m_wdecomp\.weight": "lora_magnitude_vector",
        rf"token_adapter\.{TOKEN_VALUES}{_NAME}": TOKEN_VALUES,
    }.items()
]
# The steps that PEFT's wrappers add to a path: down to the base's module, or to a trained copy.
_TO_THE_ORIGINAL = re.compile(r"(\.token_adapter)?\.(base_layer|original_module)(?=\.)")
_TO_THE_COPY = re.compile(r"\.modules_to_save(\.(?P<name>[^.]+))?(?=\.)")
_TRAINING_STATE = re.compile(r"\.(lora_monteclora_sampler|lora_velora_\w+|\w+_tokens_original)\b")


@dataclass(frozen=True)
class Key:
    module: str
    part: str
    is_lora: bool = False
    # Whether it is of the base's module, within one of PEFT's.
    is_original: bool = False
    adapter_name: str | None = None

    def __str__(self) -> str:
        return ".".join(filter(None, [self.module, "base_layer" * self.is_original, self.part]))


def parse_key(stored: str) -> Key | None:
    """None for a tensor that only training reads."""
    key = stored.removeprefix(_PEFT_PREFIX)
    if _TRAINING_STATE.search(key):
        return None
    for pattern, part in _SPELLINGS:
        if match := pattern.fullmatch(key):
            name = match.groupdict().get("name")
            return Key(match["module"], part, part != TOKEN_VALUES, adapter_name=name)
    copy = _TO_THE_COPY.search(key)
    plain, steps = _TO_THE_ORIGINAL.subn("", _TO_THE_COPY.sub("", key))
    module, _, part = plain.rpartition(".")
    return Key(module, part, is_original=steps > 0, adapter_name=copy["name"] if copy else None)
