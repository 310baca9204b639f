"""Four processes joined by gloo over loopback, which run a test's function together."""

import multiprocessing
import os
import traceback
from contextlib import contextmanager
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

WORLD = 4
PATIENCE_SECONDS = 120


class Ranks:
    """They start once, as that takes far longer than any test."""

    def __init__(self, folder):
        self._folder = folder
        self._starts = 0
        self._workers = []

    def run(self, size, function, *arguments):
        """Calls function(group, *arguments) on every rank, in groups of `size`."""
        if not self._workers:
            self._start()
        for _, pipe in self._workers:
            pipe.send((size, function, arguments))
        for rank, (_, pipe) in enumerate(self._workers):
            if failure := pipe.recv() if pipe.poll(PATIENCE_SECONDS) else "no answer":
                self.stop()  # the others may be waiting for it
                pytest.fail(f"rank {rank}: {failure}", pytrace=False)

    def stop(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers = []

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["linfuse._hf", "peft", "pytest"])
        self._starts += 1
        for rank in range(WORLD):
            ours, theirs = context.Pipe()
            store = self._folder / f"store{self._starts}"
            process = context.Process(target=_serve, args=(rank, store, theirs), daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))


@contextmanager
def alone_on_nccl(folder):
    """NCCL takes one rank for each GPU, so this is what one GPU can run of it."""
    with mock.patch.dict(os.environ, NCCL_SOCKET_IFNAME="lo"):
        dist.init_process_group("nccl", f"file://{folder / 'store'}", world_size=1, rank=0)
        try:
            yield dist.group.WORLD
        finally:
            dist.destroy_process_group()


def _serve(rank, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = timedelta(seconds=PATIENCE_SECONDS / 2)
    dist.init_process_group("gloo", f"file://{store}", timeout, WORLD, rank)
    groups = {WORLD: dist.group.WORLD, 2: dist.new_subgroups(2, timeout=timeout)[0]}
    while True:
        size, function, arguments = pipe.recv()
        try:
            torch.manual_seed(0)
            function(groups[size], *arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())
