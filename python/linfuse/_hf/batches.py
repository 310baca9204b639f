"""The rows of a call, whichever kind of input they come in."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

import torch

# The pictures and clips of a prompt are not rows, so its tokens come first.
_BY_ROWS = (
    *("decoder_input_ids", "decoder_inputs_embeds", "inputs", "input_ids", "inputs_embeds"),
    *("input_features", "input_values", "pixel_values", "flattened_patches"),
)


class Batch(NamedTuple):
    rows: int
    length: int
    input_ids: torch.Tensor | None


def batch_of(inputs: Mapping[str, Any]) -> Batch:
    prompts = (inputs.get(name) for name in ("inputs", "input_ids"))
    input_ids = next((each for each in prompts if is_tokens(each)), None)
    encoded = inputs.get("encoder_outputs")
    states = encoded if encoded is None or isinstance(encoded, torch.Tensor) else encoded[0]
    for given in *map(inputs.get, _BY_ROWS), states:
        if isinstance(given, torch.Tensor) and given.dim() > 1:
            return Batch(given.shape[0], given.shape[1], input_ids)
    return Batch(1, 1, None)  # Without a prompt, generate starts one row from the BOS token.


def is_tokens(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.dim() == 2 and not value.is_floating_point()


def by_name(
    method: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    return dict(zip(_positional(method) if args else (), args, strict=False), **kwargs)


@functools.lru_cache
def _positional(method: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(method).parameters)[1:]
