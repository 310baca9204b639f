"""A checkpoint's model on the meta device: its modules and shapes, from the config alone."""

from __future__ import annotations

import re
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel

from linfuse._checkpoint.methods import CONFIG_KEYS
from linfuse._checkpoint.source import CONFIG_FILE, Source
from linfuse._files.messages import cut, naming_checkpoint
from linfuse._hf.checkpoint.config import blaming_config, own_code_refusal, read_config
from linfuse._hf.transformers_private import build_model, classes_of

_GENERATIVE = ("Seq2SeqLM", "SpeechSeq2Seq", "ImageTextToText")
_TASK = re.compile(r"\w+For(?P<task>\w*(Classification|QuestionAnswering|MultipleChoice|MaskedLM))")
_GENERATES = re.compile(r"\w+(ForCausalLM|LMHeadModel|ForConditionalGeneration)")


def check_model_class(model_class: object) -> None:
    is_model = isinstance(model_class, type) and issubclass(model_class, PreTrainedModel)
    if not is_model and not (isinstance(model_class, type) and classes_of(model_class)):
        raise TypeError(
            f"load_model: model_class is {model_class!r}, expected a class of Transformers, such "
            "as AutoModelForSequenceClassification"
        )


def build_skeleton(config: Any, dtype: torch.dtype, model_class: Any = None) -> PreTrainedModel:
    """Removes any quantisation from `config`, and never runs a checkpoint's own code."""
    with blaming_config():
        # With these, Transformers would look for the library that wrote the checkpoint.
        for part in config, config.get_text_config():
            for key in CONFIG_KEYS:
                vars(part).pop(key, None)
    kind = model_class or _class_named_by(config)
    if issubclass(kind, PreTrainedModel):
        # A language model has only its part of the config of one with towers.
        parts = (each for each in (config, config.get_text_config()) if _takes(kind, each))
        own = next(parts, None)
    else:
        own = config if type(config) in classes_of(kind) else None
    if own is None:
        if kind.__name__ in (getattr(config, "auto_map", None) or ()):
            raise own_code_refusal(config.model_type)
        raise ValueError(f"it is a {config.model_type} model, which {kind.__name__} can't open")
    with blaming_config(), torch.device("meta"):
        return build_model(kind, own, dtype)


def read_skeleton(operation: str, name_or_folder: str, model_class: Any = None) -> PreTrainedModel:
    with naming_checkpoint(operation, name_or_folder):
        return build_skeleton(read_config(Source(name_or_folder)), torch.float32, model_class)


def _takes(kind: Any, config: Any) -> bool:
    return kind.config_class is not None and isinstance(config, kind.config_class)


def _class_named_by(config: Any) -> Any:
    """If Transformers has none of that name for this config, one for the task in the name."""
    stated = config.architectures
    names = [str(name) for name in stated] if isinstance(stated, list | tuple) else []
    for name in names:
        kind = getattr(transformers, name, None) if re.fullmatch(r"[A-Z]\w+", name) else None
        if isinstance(kind, type) and issubclass(kind, PreTrainedModel) and _takes(kind, config):
            return kind
    name = next(iter(names), "")
    has_own_code = bool(getattr(config, "auto_map", None))
    if match := _TASK.fullmatch(name):
        tasks = [] if has_own_code else [match["task"]]
    elif has_own_code and name and not _GENERATES.fullmatch(name):
        tasks = []
    else:
        tasks = [*["CausalLM"] * (not config.is_encoder_decoder), *_GENERATIVE]
    for task in tasks:
        kind = getattr(transformers, f"AutoModelFor{task}", None)
        if kind is not None and type(config) in classes_of(kind):
            return kind
    if has_own_code:
        raise own_code_refusal(name or config.model_type)
    raise ValueError(
        f"{CONFIG_FILE} names {cut(name) or 'no class'}, and Transformers has none for it; pass "
        "one as load_model's model_class"
    )
