"""Every private name of Transformers that linfuse uses, but for the method that it overrides."""

from __future__ import annotations

from collections.abc import Collection, Container
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)
from transformers.integrations.moe import _default_apply_gate
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION
from transformers.utils.generic import TransformersKwargs

# Where the hooks that collect hidden states and attentions are defined.
OUTPUT_HOOKS_MODULE = "transformers.utils.output_capturing"
# What every model takes among its **kwargs.
SHARED_KEYWORDS = TransformersKwargs.__optional_keys__
_KEEP_EVERY_VALUE = (Concatenate, MergeModulelist, Transpose)
_STACK_EXPERTS = [(MergeModulelist, 0), (Concatenate, 1)]


class KeyRules:
    """How the loader renames a model's stored tensors, and merges or splits them."""

    def __init__(self, model: PreTrainedModel) -> None:
        transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._prefix = model.base_model_prefix
        # Of the conversions that put all a stored tensor's values in one of the model's.
        self.whole_patterns = {
            pattern
            for converter in self._converters
            if all(isinstance(step, _KEEP_EVERY_VALUE) for step in converter.operations)
            for pattern in converter.source_patterns
        }
        # Of those that only stack experts: which of how many parts of an expert's rows it is.
        self.expert_parts = {
            pattern: (place, len(converter.source_patterns))
            for converter in self._converters
            if [(type(step), getattr(step, "dim", None)) for step in converter.operations]
            == _STACK_EXPERTS[: len(converter.source_patterns)]
            for place, pattern in enumerate(converter.source_patterns)
        }

    def apply(self, key: str, state: dict[str, Any]) -> tuple[str, str | None]:
        """The name in the model, and the pattern of the conversion if there is one."""
        return rename_source_key(key, self._renamings, self._converters, self._prefix, state)


def classes_of(auto_class: Any) -> Container[type]:
    """The types of config that an auto class has a model for. It is empty for any other class."""
    mapping: Container[type] | None = getattr(auto_class, "_model_mapping", None)
    return () if mapping is None else mapping


def build_model(kind: Any, config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """`kind` is a model's class, or an auto class."""
    model: PreTrainedModel = (
        kind._from_config(config, dtype=dtype)
        if issubclass(kind, PreTrainedModel)
        else kind.from_config(config, dtype=dtype, trust_remote_code=False)
    )
    return model


def optional_key_patterns(model: PreTrainedModel) -> Collection[str]:
    """Of the model's tensors that a checkpoint need not have."""
    return model._keys_to_ignore_on_load_missing or ()


def unused_key_patterns(model: PreTrainedModel) -> Collection[str]:
    """Of the stored tensors that the model is known to have no use for."""
    return model._keys_to_ignore_on_load_unexpected or ()


def fp32_patterns(model: PreTrainedModel) -> Collection[str]:
    """Parts of the names of the modules that it keeps in fp32, and that quantisers leave out."""
    return model._keep_in_fp32_modules or ()


def mark_uninitialised(module: torch.nn.Module) -> None:
    """So that `initialize_weights` visits it again."""
    vars(module).pop("_is_hf_initialized", None)


def is_swapped_for_quantization(class_name: str, method: str) -> bool:
    """Whether the loader puts another module in its place, in a checkpoint of that method."""
    patch: Any = MODULES_TO_PATCH_FOR_QUANTIZATION.get(class_name)
    return bool(patch and method in patch["quantization_methods"])


def gate_function(experts: Any) -> Any:
    """From the output of gate_up_proj to the hidden state, in a module of the experts registry."""
    return experts._apply_gate


def has_default_gate(experts: Any) -> bool:
    return getattr(gate_function(experts), "__func__", None) is _default_apply_gate


def attention_name(config: PreTrainedConfig) -> str | None:
    name: str | None = config._attn_implementation
    return name


def uses_stock_sdpa(config: PreTrainedConfig) -> bool:
    is_stock = ALL_ATTENTION_FUNCTIONS["sdpa"] is sdpa_attention_forward
    return is_stock and config._attn_implementation == "sdpa"


def attention_functions(name: str) -> tuple[Any, Any]:
    """What now computes that kind of attention, and its mask. Users may register others."""
    return ALL_ATTENTION_FUNCTIONS[name], ALL_MASK_ATTENTION_FUNCTIONS[name]
