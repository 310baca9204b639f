"""A capture, whether it succeeds or not, leaves the process around it working."""

import gc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from linfuse import _torch_private
from linfuse._hf.replay import step_capture


@pytest.fixture
def x(gpu):
    return torch.ones(64, 64, device=gpu)


@pytest.fixture
def record(x):
    return step_capture.recorder_for(x.device)


def in_another_thread(work):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


@pytest.fixture
def cuda(monkeypatch):
    """Stand-ins for the driver and the allocator, which log their calls together."""
    cuda = mock.MagicMock()
    for name in "StreamCreate", "StreamGetCtx", "CtxGetId", "StreamEndCapture", "GraphInstantiate":
        getattr(cuda, f"cu{name}").return_value = 0, 7
    for name in "CtxPushCurrent", "CtxPopCurrent", "StreamBeginCapture", "GraphLaunch":
        getattr(cuda, f"cu{name}").return_value = (0,)
    cuda.cuGraphDestroy.return_value = cuda.cuGraphExecDestroy.return_value = (0,)
    cuda.memory_snapshot.return_value = []
    monkeypatch.setattr(step_capture, "_driver", lambda: cuda)
    monkeypatch.setattr(step_capture, "_spare_lanes", {})
    stand_in = SimpleNamespace(cuda=cuda, _C=cuda, OutOfMemoryError=torch.OutOfMemoryError)
    monkeypatch.setattr(step_capture, "torch", stand_in)
    monkeypatch.setattr(_torch_private, "torch", stand_in)
    return cuda


def test_every_capture_is_ended_and_only_live_graphs_hold_streams(cuda):
    def record(step):
        return step_capture._graph_of(torch.device("cuda", 0), step)

    with record(lambda: "first") as first:
        for error in RuntimeError, KeyboardInterrupt:
            with pytest.raises(error), record(mock.Mock(side_effect=error)):
                pass
        with record(mock.Mock(side_effect=[torch.OutOfMemoryError, "second"])) as second:
            assert (first(), second()) == ("first", "second")
    assert cuda.cuStreamCreate.call_count == cuda.cuGraphExecDestroy.call_count == 2
    assert cuda.cuStreamEndCapture.call_count == cuda.cuGraphDestroy.call_count == 5
    # Each stream's pool has one user left.
    assert cuda._cuda_endAllocateToPool.call_count == cuda._cuda_releasePool.call_count + 2 == 7


def test_a_replay_reads_the_same_memory_again(record, x):
    x @ x
    with record(lambda: x @ x + 1) as replay:
        assert replay().eq(65).all()
        torch.cuda.empty_cache()
        others = [torch.zeros_like(x) for _ in range(20)]
        x.fill_(2)
        assert replay().eq(257).all()
    assert not any(each.any() for each in others)


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x * x.sum().item(),
        lambda x: torch.rand_like(x),
        lambda x: (in_another_thread(torch.cuda.synchronize), x + 1),
    ],
    ids=["read", "random", "wait"],
)
def test_a_failed_capture_harms_nobody(record, x, step):
    torch.manual_seed(1)
    expected = torch.rand_like(x)
    torch.manual_seed(1)
    with pytest.raises(RuntimeError), record(lambda: step(x + 1)):
        pass
    assert torch.equal(torch.rand_like(x), expected)
    torch.cuda.empty_cache()
    with record(lambda: x + 1) as replay:
        assert replay().eq(2).all()


def test_other_threads_work_during_a_capture(record, x):
    def work():
        torch.manual_seed(1)
        drawn = torch.rand_like(x).sum().item()
        torch.empty(1 << 28, device=x.device).record_stream(torch.cuda.Stream())
        with record(lambda: x.repeat(1 << 8, 1 << 7)) as replay:  # too large to be kept
            assert replay().eq(1).all()
        torch.cuda.empty_cache()
        return drawn

    def step():
        y = x + 1
        during.append(in_another_thread(work))
        return y + x

    during = []
    with record(step) as replay:
        assert replay().eq(3).all()
    assert during == [work()]


def test_a_large_step_gives_its_memory_back(record, x):
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    with record(lambda: x.new_ones(step_capture._MOST_KEPT_BYTES).sum()) as replay:
        assert replay() > 0
    assert torch.cuda.memory_reserved() <= before


def test_cached_blocks_are_freed_once_if_memory_runs_out(record, x):
    failures = [torch.OutOfMemoryError()]

    def step():
        if failures:
            raise failures.pop()
        return x + 1

    with record(step) as replay:
        assert replay().eq(2).all()
    failures += [torch.OutOfMemoryError("still full"), torch.OutOfMemoryError()]
    with pytest.raises(torch.OutOfMemoryError, match="still full"), record(step):
        pass
