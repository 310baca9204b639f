"""What a quantised checkpoint must be like for Transformers to open it rightly.

Many valid ones make it raise, and some make it fill weights with noise.
"""

from __future__ import annotations

import copy
from collections.abc import Collection

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel

from linfuse._checkpoint.stored_layers import PackScheme
from linfuse._checkpoint.written_layers import is_packed, method_of
from linfuse._hf.checkpoint.config import read_config
from linfuse._hf.checkpoint.key_map import KeyMap
from linfuse._hf.checkpoint.reader import Checkpoint
from linfuse._hf.checkpoint.skeleton import build_skeleton
from linfuse._hf.transformers_private import (
    classes_of,
    is_swapped_for_quantization,
    mark_uninitialised,
)


class Opener:
    """A class that opens the checkpoint. Each has its own names for the stored tensors."""

    def __init__(self, model: PreTrainedModel, stored: Collection[str]) -> None:
        self._model = model
        keys = KeyMap(model)
        self._places = {key: keys[key] for key in stored if keys[key].name in keys.state}
        self._linear = {n for n, m in model.named_modules() if isinstance(m, torch.nn.Linear)}

    def dense_layers(self, quantized: Collection[str]) -> set[str]:
        """By this class's names. Here and below, `quantized` are the keys of stored weights."""
        return self._linear - self._layers_of(quantized)

    def lacks(self, key: str) -> bool:
        return key not in self._places

    def towers(self, quantized: Collection[str]) -> list[set[str]]:
        """The keys in each."""
        config = self._model.config
        kinds = config.model_type, config.get_text_config().model_type
        return [
            {key for key in quantized if self._name_of(key).startswith(f"{name}.")}
            for name, part in self._model.named_modules()
            if isinstance(part, PreTrainedModel) and part.config.model_type not in kinds
        ]

    def unpackable_towers(self, quantized: Collection[str]) -> set[str]:
        """The keys in those towers that can't be built around packed layers, such as SigLIP's."""
        towers = filter(None, self.towers(quantized))
        return {key for keys in towers if not self._initialises_without(keys) for key in keys}

    def obstacle(self, quantized: Collection[str], scheme: PackScheme) -> str | None:
        for module in self._model.modules():
            if is_swapped_for_quantization(type(module).__name__, method_of(scheme)):
                return f"beside the unquantised {type(module).__name__}"
        for key, place in self._places.items():
            is_layer = place.name.removesuffix(".weight") in self._linear
            is_harmless = key in quantized or (scheme.format in ("fp8", "nf4") and not is_layer)
            if not place.is_direct and not is_harmless:
                return f"beside unquantised weights that it merges or splits, such as {key}"
        if is_packed(scheme) and not self._initialises_without(quantized):
            return f"in {type(self._model).__name__}'s layers"
        return None

    def _name_of(self, key: str) -> str:
        return self._places[key].name if key in self._places else ""

    def _layers_of(self, keys: Collection[str]) -> set[str]:
        return {self._name_of(key).removesuffix(".weight") for key in keys} & self._linear

    def _initialises_without(self, keys: Collection[str]) -> bool:
        """A packed layer has no `weight`, and Transformers initialises what it loads."""
        model = copy.deepcopy(self._model)
        for name in self._layers_of(keys):
            del model.get_submodule(name).weight
        for module in model.modules():
            mark_uninitialised(module)
        try:
            with torch.device("meta"):
                model.initialize_weights()
        except AttributeError:
            return False
        return True


def opens_experts_in(scheme: PackScheme) -> bool:
    """It expands each expert from its codes and one scale tensor, and drops anything else."""
    if scheme.format == "fp8":
        return scheme.group_size is None
    return is_packed(scheme) and not scheme.zero_point and scheme.format != "nvfp4"


def openers(checkpoint: Checkpoint) -> list[Opener]:
    """Its own class, and those of its language model alone and with towers."""
    models = {type(checkpoint.skeleton): checkpoint.skeleton}
    for kind in AutoModelForCausalLM, AutoModelForImageTextToText:
        config = read_config(checkpoint.source)
        is_a_decoder = checkpoint.skeleton.can_generate() and not config.is_encoder_decoder
        if is_a_decoder and type(config) in classes_of(kind):
            model = build_skeleton(config, checkpoint.dtype, kind)
            models.setdefault(type(model), model)
    return [Opener(model, checkpoint.tensors) for model in models.values()]
