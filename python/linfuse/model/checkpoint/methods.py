"""Which tool quantised a checkpoint."""

from __future__ import annotations

from collections.abc import Callable

from linfuse.model.checkpoint.awq import Awq
from linfuse.model.checkpoint.compressed_tensors import CompressedTensors
from linfuse.model.checkpoint.fp8 import Fp8
from linfuse.model.checkpoint.gptq import Gptq
from linfuse.model.checkpoint.settings import Settings
from linfuse.model.checkpoint.source import Source, read_json
from linfuse.model.checkpoint.stored_layers import Method

# The second is from early versions of compressed-tensors.
CONFIG_KEYS = ("quantization_config", "compression_config")
_METHODS: dict[str, Callable[[Settings], Method]] = {
    "compressed-tensors": CompressedTensors,
    "gptq": Gptq,
    "awq": Awq,
    "fp8": Fp8,
}
# AutoGPTQ and AutoAWQ once kept their settings apart, without naming themselves.
_SEPARATE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


def read_method(source: Source) -> Method | None:
    """None for a checkpoint that is not quantised."""
    for fields in source.fields, source.fields.get("text_config"):
        for key in CONFIG_KEYS:
            if isinstance(fields, dict) and fields.get(key):
                return _method(Settings(fields[key], key), None)
    for file, name in _SEPARATE_FILES.items():
        if path := source.find(file):
            return _method(Settings(read_json(path), path.stem), name)
    return None


def _method(settings: Settings, default: str | None) -> Method:
    return _METHODS[settings.choice("quant_method", list(_METHODS), default)](settings)
