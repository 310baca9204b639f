"""Adapters go to the device beside running batches, and after the batches that had their slots."""

from contextlib import contextmanager

import pytest
import torch
from tiny_models import assert_logits_close, random_tokens

from linfuse._serving import copy_stream

ABOUT_A_SECOND_IN_CYCLES = 2_000_000_000


@pytest.fixture
def log(monkeypatch):
    """What a model on the CPU would ask of CUDA's streams."""
    log = []

    class Event:
        def record(self, stream):
            self.stream = stream
            log.append(f"mark {stream}")

        def synchronize(self):
            log.append(f"wait for the mark on {self.stream}")

    class Stream:
        def synchronize(self):
            log.append("wait for the copies")

    @contextmanager
    def on_stream(_):
        log.append("enter")
        try:
            yield
        finally:
            log.append("leave")

    monkeypatch.setattr(copy_stream, "_new_stream", lambda _: Stream())
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "stream", on_stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: "first")
    return log


def test_the_order_of_waits_and_writes(llama, log, monkeypatch):
    model, tokens = llama.load(slots=1), random_tokens(1)
    monkeypatch.setattr(model.lm_head.pool, "_load_prepared", lambda *_, **__: log.append("load"))
    monkeypatch.setattr(model.lm_head.pool, "unload", lambda _: log.append("unload"))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: "second")
    waits = ["wait for the mark on first", "wait for the mark on second"]

    log.clear()
    model(tokens, adapter_names=["narrow"])
    assert log == ["mark second"]
    log.clear()
    model(tokens, adapter_names=["wide"])
    assert log == [*waits, "enter", "load", "wait for the copies", "leave", "mark second"]
    log.clear()
    model.unload_adapter("wide")
    assert log == [*waits, "enter", "unload", "wait for the copies", "leave"]


def test_a_failed_batch_is_waited_for_too(llama, log):
    model = llama.load()
    log.clear()
    with pytest.raises(IndexError):
        model(random_tokens(1) + 1000, adapter_names=["wide"])
    assert log == ["mark first"]


def test_an_ended_batch_keeps_its_adapter_until_the_gpu_is_done(llama, gpu):
    model, tokens = llama.load(slots=1, device=gpu), random_tokens(1, device=gpu)
    expected = model(tokens, adapter_names=["narrow"]).logits
    torch.cuda.synchronize()
    late = model.model.layers[-1].mlp.register_forward_pre_hook
    with torch.cuda.stream(torch.cuda.Stream()), late(_keep_the_gpu_busy):
        logits = model(tokens, adapter_names=["narrow"]).logits
    model(tokens, adapter_names=["wide"])
    torch.cuda.synchronize()
    assert_logits_close(logits, expected)


def test_loading_does_not_wait_for_a_running_batch(llama, gpu):
    model, tokens, busy = llama.load(device=gpu), random_tokens(1, device=gpu), []
    model.unload_adapter("wide")

    def load_meanwhile(*_):
        _keep_the_gpu_busy()
        model.load_adapter("wide", llama.adapters["wide"])
        busy.append(not torch.cuda.current_stream().query())

    with model.lm_head.register_forward_pre_hook(load_meanwhile):
        model(tokens, adapter_names=["narrow"])
    assert busy == [True]


def _keep_the_gpu_busy(*_):
    torch.cuda._sleep(ABOUT_A_SECOND_IN_CYCLES)
