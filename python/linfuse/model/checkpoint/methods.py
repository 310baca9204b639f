"""Which tool quantised a checkpoint."""

from __future__ import annotations

from collections.abc import Callable

from linfuse.model.checkpoint.awq import Awq
from linfuse.model.checkpoint.compressed_tensors import CompressedTensors
from linfuse.model.checkpoint.fp8 import Fp8
from linfuse.model.checkpoint.gptq import Gptq
from linfuse.model.checkpoint.settings import Settings
from linfuse.model.checkpoint.source import Source
from linfuse.model.checkpoint.stored_layers import Method
from linfuse.model.files import read_json

# The second is from early versions of compressed-tensors.
CONFIG_KEYS = ("quantization_config", "compression_config")
_METHODS: dict[str, Callable[[Settings], Method]] = {
    "compressed-tensors": CompressedTensors,
    "gptq": Gptq,
    "awq": Awq,
    "fp8": Fp8,
}
# AutoGPTQ and AutoAWQ once kept their settings apart, without naming themselves.
_GPTQ_FILE = "quantize_config.json"
_SEPARATE_FILES = {_GPTQ_FILE: "gptq", "quant_config.json": "awq"}


def read_method(source: Source) -> Method | None:
    """None for a checkpoint that is not quantised."""
    for fields in source.fields, source.fields.get("text_config"):
        for key in CONFIG_KEYS:
            if isinstance(fields, dict) and fields.get(key):
                return _method_in_config(Settings(fields[key], key), source)
    for file, name in _SEPARATE_FILES.items():
        if path := source.find(file):
            return _method(Settings(read_json(path), path.stem), name)
    return None


def _method_in_config(settings: Settings, source: Source) -> Method:
    # GPTQModel writes both, and the version may be in either.
    is_gptq = settings.choice("quant_method", list(_METHODS)) == "gptq"
    if is_gptq and (path := source.find(_GPTQ_FILE)):
        return Gptq(settings, Settings(read_json(path), path.stem))
    return _method(settings, None)


def _method(settings: Settings, default: str | None) -> Method:
    return _METHODS[settings.choice("quant_method", list(_METHODS), default)](settings)
