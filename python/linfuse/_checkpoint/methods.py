"""Which tool quantised a checkpoint."""

from __future__ import annotations

from collections.abc import Callable

from linfuse._checkpoint import inert_fields
from linfuse._checkpoint.auto_round import AutoRound
from linfuse._checkpoint.awq import Awq
from linfuse._checkpoint.bitsandbytes import BitsAndBytes
from linfuse._checkpoint.compressed_tensors import CompressedTensors
from linfuse._checkpoint.four_bit_floats import Mxfp4
from linfuse._checkpoint.fp8 import FbgemmFp8, read_fp8
from linfuse._checkpoint.gptq import Gptq
from linfuse._checkpoint.modelopt import ModelOpt
from linfuse._checkpoint.settings import OTHER_FORMAT_REMEDY, Settings
from linfuse._checkpoint.source import Source
from linfuse._checkpoint.stored_layers import Method
from linfuse._files.reading import read_json

# The second is from early versions of compressed-tensors.
CONFIG_KEYS = ("quantization_config", "compression_config")
_METHODS: dict[str, Callable[[Settings], Method]] = {
    "compressed-tensors": CompressedTensors,
    "gptq": Gptq,
    "awq": Awq,
    "fp8": read_fp8,
    "fbgemm_fp8": FbgemmFp8,
    "auto-round": AutoRound,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
    "bitsandbytes": BitsAndBytes,
}
_OTHER_NAMES = {"intel/auto-round": "auto-round", "modelopt_fp4": "modelopt"}
_MODELOPT_FILE = "hf_quant_config.json"
# AutoGPTQ and AutoAWQ once kept their settings apart, without naming themselves. They and GPTQModel
# still write these files beside the config.
_SEPARATE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
SETTINGS_FILES = (_MODELOPT_FILE, *_SEPARATE_FILES)
# Each layer's tensors show which file is right about these.
_SHOWN_BY_TENSORS = ("bits", "group_size", "sym", "desc_act", "dynamic", "modules_to_not_convert")


def read_method(source: Source) -> Method | None:
    """None for a checkpoint that is not quantised."""
    settings, default = _in_config(source), None
    name = _name(settings, None) if settings else None
    if name in (None, "modelopt") and (path := source.find(_MODELOPT_FILE)):
        return ModelOpt(Settings(read_json(path), path.stem))
    if settings and name and name not in ("gptq", "awq", "fp8"):
        return _METHODS[name](settings)
    for file, maker in _SEPARATE_FILES.items():
        if path := source.find(file):
            separate = Settings(read_json(path), path.stem)
            if settings:
                settings = _joined(settings, separate)
            else:
                settings, default = separate, maker
    return _METHODS[_name(settings, default)](settings) if settings else None


def _in_config(source: Source) -> Settings | None:
    for fields in source.fields, source.fields.get("text_config"):
        for key in CONFIG_KEYS:
            if isinstance(fields, dict) and fields.get(key):
                return Settings(fields[key], key)
    return None


def _name(settings: Settings, default: str | None) -> str:
    key = settings.spelling("quant_method", "method")
    stated = settings.fields.get(key)
    if stated is None and "quant_algo" in settings.fields:
        return "modelopt"
    if isinstance(stated, str) and stated in _OTHER_NAMES:
        return _OTHER_NAMES[stated]
    name: str = settings.choice(key, list(_METHODS), default, OTHER_FORMAT_REMEDY)
    return name


def _joined(config: Settings, separate: Settings) -> Settings:
    config.require_agreement(separate, but={*_SHOWN_BY_TENSORS, *inert_fields.GPTQ_FAMILY})
    joined = separate.changed_by(config)
    # Transformers sorts the keys of a config, and the order of these rules matters.
    if "dynamic" in separate.fields and separate.fields["dynamic"] == joined.fields["dynamic"]:
        joined.fields["dynamic"] = separate.fields["dynamic"]
    # Only a stored g_idx could settle these, and desc_act makes it required.
    stated = [key for key in ("group_size", "desc_act") if key in separate.fields]
    if any(joined.fields[key] != separate.fields[key] for key in stated):
        joined.fields["desc_act"] = True
    return joined
