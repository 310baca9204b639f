"""A checkpoint's model on the meta device: its modules and shapes, from the config alone."""

from __future__ import annotations

import re
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from linfuse._checkpoint.methods import CONFIG_KEYS
from linfuse._checkpoint.source import Source
from linfuse._files.messages import naming_checkpoint
from linfuse._hf.checkpoint.config import blaming_config, read_config

_OTHER_HEAD = re.compile(r"\w+For\w*(Classification|QuestionAnswering|MultipleChoice)")


def build_skeleton(config: Any, dtype: torch.dtype) -> PreTrainedModel:
    """Removes any quantisation from `config`, and never runs a checkpoint's own code."""
    _refuse_other_models(config)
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
        return build_skeleton(read_config(Source(name_or_folder)), torch.float32)


def _refuse_other_models(config: Any) -> None:
    """Transformers would open a part of these as a causal model, and drop the rest."""
    names = [str(name) for name in config.architectures or ()]
    kind = " or ".join(names) or f"{config.model_type} model"
    if config.is_encoder_decoder:
        raise ValueError(
            f"it is a {kind}, whose encoder would be left out; expected a causal language model"
        )
    if names and all(map(_OTHER_HEAD.fullmatch, names)):
        raise ValueError(
            f"it is a {kind}, whose head would be left out; expected a causal language model"
        )
