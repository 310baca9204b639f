"""Counts what `generate` records and replays. On the CPU, a trace stands in for the CUDA graph."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from linfuse.model.step_capture import recorder_for


class Traces:
    """As a graph does, a trace keeps addresses and host decisions, and refuses to read a value."""

    memory = 1 << 30

    def record(self, step):
        results = []

        def keeping_the_result():
            results.append(step())
            return results[0]

        trace = make_fx(keeping_the_result)()
        # A capture can't copy from the host either.
        assert not any("lift_fresh" in str(node.target) for node in trace.graph.nodes)
        fixed = torch.empty_like(results[0])
        return results[0], lambda: fixed.copy_(trace())

    def wait(self):
        pass


class Counted:
    def __init__(self, device):
        self._recorder = recorder_for(torch.device(device)) or Traces()
        self.memory, self.wait = self._recorder.memory, self._recorder.wait
        self.records = self.replays = 0

    def record(self, step):
        result, replay = self._recorder.record(step)
        assert replay is not None
        self.records += 1

        def counted():
            self.replays += 1
            return replay()

        return result, counted
