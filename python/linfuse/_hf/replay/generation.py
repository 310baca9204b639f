"""Has Transformers' `generate` replay its decode step, and leaves it the choice of tokens."""

from __future__ import annotations

import functools
from contextlib import closing
from contextvars import ContextVar
from typing import Any

import torch

from linfuse._hf.generate_arguments import GenerateArguments
from linfuse._hf.model_class import Forward, extend_class
from linfuse._hf.replay.decode_step import DecodeSteps
from linfuse._hf.replay.step_capture import recorder_for
from linfuse._hf.replay.stock_code import looks_stock
from linfuse._hf.routing import holding

_DEFAULT_NEW_TOKENS = 20

_steps: ContextVar[DecodeSteps | None] = ContextVar("linfuse_decode_steps", default=None)


class ReplayingModel(torch.nn.Module):
    """Comes before the Transformers class, whose `forward` gives way to `replaying_forward`."""

    device: torch.device

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        generate = super().generate  # type: ignore[misc]
        arguments = GenerateArguments(self, args, kwargs)
        recorder = None if arguments.option("disable_compile") else recorder_for(self.device)
        if recorder is None:
            with holding(_steps, None):  # this may be within another call
                return generate(*args, **kwargs)
        if (
            arguments.option("cache_implementation") == "static"
            and not arguments.option("return_dict_in_generate")
            and looks_stock(self)
        ):
            kwargs["cache_implementation"] = "dynamic"  # the steps make that one static
        steps = DecodeSteps(self, recorder, functools.partial(_steps_after, arguments))
        with closing(steps), holding(_steps, steps):
            return generate(*args, **kwargs)


def replay_decode_steps(model: Any) -> None:
    """Changes a plain Transformers model in place. One from `load_model` replays already."""
    extend_class(model, ReplayingModel, replaying_forward)


def replaying_forward(original: Any) -> Forward:
    def forward(self: ReplayingModel, *args: Any, **kwargs: Any) -> Any:
        steps = _steps.get()
        if steps is None or steps.model is not self or args:
            return original.forward(self, *args, **kwargs)
        return steps.run(functools.partial(original.forward, self), kwargs)

    return forward


def _steps_after(arguments: GenerateArguments, prompt: int) -> int:
    tokens, length = arguments.option("max_new_tokens"), arguments.option("max_length")
    if tokens is None:
        tokens = _DEFAULT_NEW_TOKENS if length is None else length - prompt
    return int(tokens) - 1  # the prompt gives the first
