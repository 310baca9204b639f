"""What a capture asks of CUDA, with stand-ins for its streams and graphs."""

from unittest import mock

import pytest
import torch

from linfuse.model import copy_stream, step_capture


@pytest.fixture
def cuda(monkeypatch):
    cuda = mock.MagicMock()
    for name in "Stream", "stream", "current_stream", "CUDAGraph", "empty_cache":
        monkeypatch.setattr(torch.cuda, name, getattr(cuda, name))
    monkeypatch.setattr(step_capture, "_spare_streams", {})
    return cuda


def record(*captures):
    """After its eager run, the step returns or raises each of `captures` in turn."""
    step = mock.Mock(side_effect=[mock.Mock(), *captures])
    return step_capture.recorder_for(torch.device("cuda", 0)).record(step)[1]


def test_only_live_graphs_hold_streams_and_nobody_shares_those(cuda):
    first = record("first")
    for _ in range(3):
        assert record("other")() == "other"
    assert first() == "first"
    priorities = [call.args[1] for call in cuda.Stream.call_args_list]
    assert len(priorities) == 2
    assert {0, copy_stream._HIGH_PRIORITY}.isdisjoint(priorities)


def test_cached_blocks_are_freed_once_if_memory_runs_out(cuda):
    assert record(torch.OutOfMemoryError(), "logits")() == "logits"
    assert cuda.empty_cache.call_count == 1
    with pytest.warns(RuntimeWarning, match="runs eagerly: still full"):
        assert record(torch.OutOfMemoryError(), torch.OutOfMemoryError("still full")) is None


def test_the_first_error_of_a_capture_is_the_one_reported(cuda):
    cuda.CUDAGraph().capture_end.side_effect = RuntimeError("invalidated")
    with pytest.warns(RuntimeWarning, match="runs eagerly: the cause"):
        assert record(RuntimeError("the cause")) is None
    with pytest.raises(KeyboardInterrupt):
        record(KeyboardInterrupt())
