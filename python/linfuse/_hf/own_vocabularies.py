"""`generate` and its scores, where the rows of a batch have different vocabularies."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from transformers import GenerationMixin, LogitsProcessorList

from linfuse._hf.generate_arguments import GenerateArguments
from linfuse._hf.routing import generating
from linfuse._hf.vocabulary import with_vocabulary

_PROCESSORS_POSITION = 2


class OwnVocabularies:
    config: Any

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        generation = generating.get()
        selection = generation and generation.selection
        if selection and len({each.logits for each in selection.vocabularies.values()}) > 1:
            if GenerateArguments(self, args, kwargs).option("watermarking_config") is not None:
                raise ValueError(
                    "generate: a watermark depends on the size of the vocabulary, in which these "
                    "rows differ; make one call for each adapter"
                )
            if len(args) > (at := _PROCESSORS_POSITION):
                args = (*args[:at], _closing(args[at]), *args[at + 1 :])
            else:
                kwargs["logits_processor"] = _closing(kwargs.get("logits_processor"))
        return super().generate(*args, **kwargs)  # type: ignore[misc]

    def compute_transition_scores(
        self, sequences: Any, scores: Any, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        """Transformers', for scores as wide as the batch that they came from."""
        sized: Any = SimpleNamespace(config=with_vocabulary(self.config, scores[0].shape[-1]))
        return GenerationMixin.compute_transition_scores(sized, sequences, scores, *args, **kwargs)


def _closing(processors: Sequence[Any] | None) -> LogitsProcessorList:
    return LogitsProcessorList([*(processors or ()), _close_vocabularies])


def _close_vocabularies(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """Guidance subtracts -inf from -inf, and a NaN would be chosen before any token."""
    generation = generating.get()  # at each step, as Whisper drops rows
    if generation is not None and (selection := generation.selection) is not None:
        slots = selection.row_slots.repeat_interleave(len(scores) // len(selection.row_slots))
        selection.close_vocabularies(scores, slots[:, None].to(scores.device))
    return scores
