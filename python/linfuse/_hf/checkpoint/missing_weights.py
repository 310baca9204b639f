"""The weights that a model has and its checkpoint lacks, which Transformers would make up."""

from __future__ import annotations

import inspect
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from linfuse._files.messages import abridged
from linfuse._hf.checkpoint.key_map import Destination
from linfuse._hf.transformers_private import classes_of, optional_key_patterns

# Speech encoders mask their inputs with it, in training.
_TRAINING_ONLY = "masked_spec_embed"


@dataclass(frozen=True)
class MissingWeights:
    """Those that the model can do without."""

    stand_ins: dict[str, torch.Tensor] = field(default_factory=dict)
    # Of a task's head, which each row's adapter then has to bring.
    modules: frozenset[str] = frozenset()
    has_no_pooler: bool = False


def find_missing_weights(
    model: PreTrainedModel, places: Sequence[Destination], *, is_chosen: bool
) -> MissingWeights:
    """`is_chosen` says that the class is the caller's, and need not be the checkpoint's."""
    if not all(place.is_whole for place in places):
        return MissingWeights()  # Only loading them can tell.
    ties = model.all_tied_weights_keys
    found = {ties.get(place.name, place.name) for place in places}
    optional = optional_key_patterns(model)
    missing = {
        name: parameter
        for name, parameter in model.named_parameters()
        if ties.get(name, name) not in found and not any(re.search(p, name) for p in optional)
    }
    needs_no_pooler = "add_pooling_layer" in inspect.signature(type(model).__init__).parameters
    pooler = {name for name in missing if needs_no_pooler and name.startswith("pooler.")}
    head: set[str] = set()
    if is_chosen and model.base_model is not model and model.get_output_embeddings() is None:
        head = {name for name in missing if not name.startswith(f"{model.base_model_prefix}.")}
    spared = pooler | head | {name for name in missing if name.endswith(_TRAINING_ONLY)}
    refuse_missing(model, [name for name in missing if name not in spared])
    return MissingWeights(
        {name: torch.zeros_like(each, device="cpu") for name, each in missing.items()},
        frozenset(name.rpartition(".")[0] for name in head),
        bool(pooler),
    )


def holds_only_the_language_model(model: PreTrainedModel, places: Sequence[Destination]) -> bool:
    """As a fine-tune on text does that has kept the config of the model with towers."""
    config, head = model.config, model.get_output_embeddings()
    has_towers = config.get_text_config() is not config and not config.is_encoder_decoder
    if not has_towers or head is None or type(config) not in classes_of(AutoModelForCausalLM):
        return False
    language = {id(each) for part in (model.get_decoder(), head) for each in part.parameters()}
    others = {name for name, each in model.named_parameters() if id(each) not in language}
    return bool(others) and others.isdisjoint(place.name for place in places)


def refuse_missing(model: PreTrainedModel, names: list[str]) -> None:
    if names:
        raise ValueError(
            f"it has no weights for {abridged(names)}, which a {type(model).__name__} needs; if it "
            "holds a model of another class, pass that as load_model's model_class"
        )
