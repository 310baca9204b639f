"""Makes PyTorch, and so linfuse, work on TVM's current stream."""

import contextlib
import threading
from collections.abc import Iterator

import torch
import tvm_ffi

from linfuse.integrations.tvm._form import FUNCTION

# A CUDA graph keeps the address of its scratch, and PyTorch doesn't know of TVM's graphs. Memory of
# these pools, one for each thread and GPU, is never freed or given to other work.
_capture_pools: dict[tuple[int, int], torch.cuda.MemPool] = {}


def on_tvm_stream(device: tvm_ffi.Device) -> contextlib.AbstractContextManager[None]:
    if device.type == "cpu":
        return contextlib.nullcontext()
    if device.type == "cuda":
        return _on_cuda_stream(device.index, tvm_ffi.get_raw_stream(device))
    raise ValueError(f"{FUNCTION}: out is on {device}, expected a CPU or a CUDA device")


@contextlib.contextmanager
def _on_cuda_stream(index: int, handle: int) -> Iterator[None]:
    # PyTorch doesn't take a null handle for the default stream.
    stream = (
        torch.cuda.ExternalStream(handle, index) if handle else torch.cuda.default_stream(index)
    )
    with torch.cuda.device(index), torch.cuda.stream(stream), _scratch_source(index):
        yield


def _scratch_source(index: int) -> contextlib.AbstractContextManager[None]:
    if not torch.cuda.is_current_stream_capturing():
        return contextlib.nullcontext()
    key = threading.get_ident(), index
    if key not in _capture_pools:
        _capture_pools[key] = torch.cuda.MemPool()
    return torch.cuda.use_mem_pool(_capture_pools[key], index)
