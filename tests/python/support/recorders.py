"""Counts what `generate` records and replays. On the CPU, a trace stands in for the CUDA graph."""

from contextlib import contextmanager

import torch
from tiny_models import MIXED, assert_logits_close, left_padded_batch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from linfuse._hf.replay import decode_step, generation, stock_code
from linfuse._hf.replay.step_capture import recorder_for

TOKENS = 5
# The prompt gives the first token, and the watched step the second.
REPLAYS = TOKENS - 2


class Trace(TorchDispatchMode):
    """As a graph does, it keeps addresses and host decisions, and refuses to reach the host."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function.overloadpacket.__name__ not in ("_local_scalar_dense", "item", "lift_fresh")
        result = function(*args, **kwargs or {})
        call = args, kwargs or {}, result
        self.calls.append((function, *tree_map_only(torch.Tensor, torch.Tensor.detach, call)))
        return result

    @_disable_current_modes()
    def replay(self):
        for function, args, kwargs, result in self.calls:
            fresh = tree_leaves(function(*args, **kwargs))
            for old, new in zip(tree_leaves(result), fresh, strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextmanager
def traced(step):
    with Trace() as trace:
        result = step()
    yield lambda: (trace.replay(), result)[1]


class Counted:
    def __init__(self, monkeypatch):
        self.records = self.replays = self.open = 0
        monkeypatch.setattr(generation, "recorder_for", self._recorder_for)
        monkeypatch.setattr(decode_step, "FEWEST_REPLAYS", 1)
        monkeypatch.setattr(stock_code, "_STOCK_PACKAGES", {*stock_code._STOCK_PACKAGES, __name__})

    def _recorder_for(self, device):
        recorder = recorder_for(device) if device.type == "cuda" else traced

        @contextmanager
        def counting(step):
            def counted():
                self.replays += 1
                return replay()

            with recorder(step) as replay:
                self.records += 1
                self.open += 1
                yield counted
            self.open -= 1

        return counting


def scored(model, names=MIXED, batch=None, each_step=lambda step: None, **options):
    """The tokens, and each step's scores."""
    steps = []

    def keep(_, scores):
        each_step(len(steps))
        steps.append(scores.clone())
        return scores

    torch.manual_seed(3)
    tokens = model.generate(
        **(batch or left_padded_batch(model.device)),
        **{"max_new_tokens": TOKENS, "eos_token_id": None, **options},
        adapter_names=names,
        logits_processor=[keep],
    )
    return tokens, torch.stack(steps)


def assert_same(actual, expected):
    assert torch.equal(actual[0], expected[0])
    assert_logits_close(actual[1], expected[1])


def check(model, names=MIXED, batch=None, **options):
    expected = scored(model, names, batch, **{**options, "disable_compile": True})
    assert_same(scored(model, names, batch, **options), expected)
