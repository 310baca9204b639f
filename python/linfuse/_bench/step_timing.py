"""The time of each decode step within one call of `generate`."""

import itertools
import time
from dataclasses import dataclass
from typing import Any

import torch

# The prompt, the step that is watched, and the one that is captured.
UNTIMED = 3


@dataclass(frozen=True)
class Steps:
    forward_ms: list[float]
    # From the end of one step to the end of the next, so with the choice of tokens.
    period_ms: list[float]
    replayed: bool
    last_logits: torch.Tensor


class _ForceNext:
    """As a plain function, it would make Transformers leave the collector a class at every step."""

    def __init__(self, tokens: torch.Tensor) -> None:
        self._tokens = tokens
        self.last_logits = torch.empty(0)

    def __call__(self, so_far: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self.last_logits = scores
        return torch.zeros_like(scores).scatter_(1, self._tokens[:, so_far.shape[1], None], 1)


def time_steps(model: Any, tokens: torch.Tensor, prompt: int, **options: Any) -> Steps:
    """`model` must continue the first `prompt` of `tokens` with the rest, so logits compare."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    starts: list[float] = []
    ends: list[float] = []
    eager_steps: list[None] = []
    force_next = _ForceNext(tokens)

    def now_ms() -> float:
        if tokens.is_cuda:
            torch.cuda.current_stream(tokens.device).synchronize()
        return 1e3 * time.perf_counter()

    with (
        torch.inference_mode(),
        inner.register_forward_pre_hook(lambda *_: starts.append(now_ms())),
        inner.register_forward_hook(lambda *_: ends.append(now_ms())),
        inner.get_input_embeddings().register_forward_hook(lambda *_: eager_steps.append(None)),
    ):
        model.generate(
            input_ids=tokens[:, :prompt],
            attention_mask=torch.ones_like(tokens[:, :prompt]),
            max_new_tokens=tokens.shape[1] - prompt,
            do_sample=False,
            eos_token_id=None,
            logits_processor=[force_next],
            **options,
        )
    return Steps(
        [end - start for start, end in zip(starts, ends, strict=True)][UNTIMED:],
        [end - before for before, end in itertools.pairwise(ends[UNTIMED - 1 :])],
        len(eager_steps) < len(ends),
        force_next.last_logits.cpu(),
    )
