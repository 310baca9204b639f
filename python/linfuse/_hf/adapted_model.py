"""`generate` with an adapter for each prompt."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from transformers import MaxTimeCriteria

from linfuse._hf.generate_arguments import GenerateArguments
from linfuse._hf.own_vocabularies import OwnVocabularies
from linfuse._hf.replay.generation import ReplayingModel
from linfuse._hf.routed_model import Names, RoutedModel
from linfuse._hf.routing import ForwardPass, Generation, generating, holding, running
from linfuse._hf.sharding import share_random_state

_ROW_COPIES = ("num_beams", "num_return_sequences")


class AdaptedModel(RoutedModel, OwnVocabularies, ReplayingModel):
    """For the Transformers classes that generate."""

    def generate(self, *args: Any, adapter_names: Names = None, **kwargs: Any) -> Any:
        """Transformers' generate, with an adapter's name or "__base__" for all prompts, or each."""
        arguments = GenerateArguments(self, args, kwargs)
        if arguments.option("adapter_names") is not None:
            raise ValueError(
                "generate: adapter_names is in a GenerationConfig, where it has no effect; pass it "
                "to generate as a keyword"
            )
        if (group := getattr(self, "_process_group", None)) is not None and group.size() > 1:
            _refuse_time_limit(arguments)
        inputs = {**kwargs, "inputs": args[0]} if args else kwargs
        with self._routed(adapter_names, inputs, by_rows=False) as call:
            selection = call.selection
            if selection is not None:
                if selection.classifies:
                    names = adapter_names or self.active_adapters()
                    raise ValueError(
                        f"generate: the adapters are {names!r}, and one of those is a sequence "
                        "classifier; call the model itself for its logits"
                    )
                copies = max(arguments.option(name) or 1 for name in _ROW_COPIES)
                repeats = call.rows // len(selection.row_slots) * copies
                selection = replace(selection, repeats=repeats)
            if group is not None:
                share_random_state(group, self.device)
            with holding(generating, Generation(self._adapter_registry, selection)):
                return super().generate(*args, **kwargs)

    def generate_batch(self, *args: Any, **kwargs: Any) -> Any:
        # It runs the model in a thread of its own, which knows nothing of this call's adapters.
        names, generation = kwargs.pop("adapter_names", None), generating.get()
        configured = GenerateArguments(self, args, kwargs).option("adapter_names")
        is_within = generation is not None and generation.selection is not None
        if names is not None or configured is not None or is_within or self.active_adapters():
            raise NotImplementedError(
                "adapter_names is not supported with continuous batching, and nor is set_adapter"
            )
        return super().generate_batch(*args, **kwargs)  # type: ignore[misc]

    def _get_static_cache_init_shape(self) -> Any:
        # It would count the config's heads, not this rank's. With None, the first keys decide.
        if getattr(self, "_process_group", None) is not None:
            return None
        return super()._get_static_cache_init_shape()  # type: ignore[misc]


class AdaptedWhisper(AdaptedModel):
    """Its `generate` goes through clips a segment at a time, and drops those that have ended."""

    def generate_with_fallback(self, **arguments: Any) -> Any:
        generate = super().generate_with_fallback  # type: ignore[misc]
        generation = generating.get()
        selection = generation and generation.selection
        if selection is None or selection.is_uniform:
            return generate(**arguments)
        if len(arguments["temperatures"]) > 1:
            raise ValueError(
                "generate: with several temperatures, Whisper retries some rows without saying "
                "which, so their adapters are unknown; make one call for each adapter"
            )
        copies = len(arguments["seek"]) // len(selection.row_slots)
        rows = torch.tensor(arguments["batch_idx_map"], device=self.device) // copies
        beams = arguments["generation_config"].num_beams or 1
        remaining = replace(selection, row_slots=selection.row_slots[rows], repeats=beams)
        with (
            holding(generating, Generation(self._adapter_registry, remaining)),
            holding(running, ForwardPass(remaining, len(rows), 1, by_rows=False)),
        ):
            return generate(**arguments)


def _refuse_time_limit(arguments: GenerateArguments) -> None:
    if arguments.option("max_time") is not None or arguments.has_criterion(MaxTimeCriteria):
        raise ValueError(
            "generate: max_time is not supported with tp_group, as ranks that stop at different "
            "tokens wait for each other forever; use max_new_tokens"
        )
