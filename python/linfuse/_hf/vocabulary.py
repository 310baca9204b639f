"""What a model's own code must see of a batch whose adapters have added or removed tokens."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch

from linfuse._hf.routing import running


def with_vocabulary(config: Any, size: int) -> Any:
    text, resized = config.get_text_config(decoder=True), copy.copy(config)
    holder = next((name for name, value in vars(config).items() if value is text), None)
    if holder is not None:
        vars(resized)[holder] = copy.copy(text)
    # Not through setattr, whose checks are foreign code to a step that is to be replayed.
    name = text.attribute_map.get("vocab_size", "vocab_size")
    vars(resized if holder is None else vars(resized)[holder])[name] = size
    if "decoder_vocab_size" in vars(resized):  # Marian's
        vars(resized)["decoder_vocab_size"] = size
    return resized


def close_vocabularies(output: Any) -> Any:
    """The head gave -inf beyond each row's own tokens, but a soft cap makes that finite."""
    call = running.get()
    selection = None if call is None else call.selection
    if selection is None or not (width := selection.logit_width):
        return output
    for value in output.values() if isinstance(output, Mapping) else output:
        if isinstance(value, torch.Tensor) and value.dim() == 3 and value.shape[-1] == width:
            slots = selection.row_slots.repeat_interleave(len(value) // len(selection.row_slots))
            selection.close_vocabularies(value, slots[:, None, None])
            break
    return output
