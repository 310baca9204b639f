"""A checkpoint's model on the meta device: its modules and shapes, from the config alone."""

from __future__ import annotations

from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from linfuse.model.checkpoint.methods import CONFIG_KEYS
from linfuse.model.checkpoint.source import Source, blaming_config
from linfuse.model.messages import naming_checkpoint


def build_skeleton(config: Any, dtype: torch.dtype) -> PreTrainedModel:
    """Removes any quantisation from `config`, and never runs a checkpoint's own code."""
    with blaming_config(), torch.device("meta"):
        # With these, Transformers would look for the library that wrote the checkpoint.
        for part in config, config.get_text_config():
            for key in CONFIG_KEYS:
                vars(part).pop(key, None)
        model: PreTrainedModel = AutoModelForCausalLM.from_config(
            config, dtype=dtype, trust_remote_code=False
        )
    return model


def read_skeleton(operation: str, name_or_folder: str) -> PreTrainedModel:
    with naming_checkpoint(operation, name_or_folder):
        return build_skeleton(Source(name_or_folder).read_config(), torch.float32)
