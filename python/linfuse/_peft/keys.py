"""The spellings of a tensor's name in an adapter file, reduced to that of save_pretrained."""

from __future__ import annotations

import re
from dataclasses import dataclass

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
        rf"modules_to_save{_NAME}\.weight": "weight",
        rf"modules_to_save{_NAME}\.bias": "bias",
        r"original_module\.weight": "base_layer.weight",
        r"original_module\.bias": "base_layer.bias",
    }.items()
]


@dataclass(frozen=True)
class Key:
    module: str
    part: str
    is_lora: bool = False
    adapter_name: str | None = None

    def __str__(self) -> str:
        return f"{self.module}.{self.part}" if self.module else self.part


def parse_key(stored: str) -> Key:
    key = stored.removeprefix(_PEFT_PREFIX)
    for pattern, part in _SPELLINGS:
        if match := pattern.fullmatch(key):
            name = match.groupdict().get("name")
            return Key(match["module"], part, part.startswith("lora_"), name)
    module, _, part = key.rpartition(".")
    return Key(module, part)
