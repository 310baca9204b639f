"""Runs a program on its device."""

from contextvars import ContextVar
from dataclasses import dataclass

import torch

from linfuse import _calls, _native
from linfuse._owner import Owner
from linfuse.graph._graph import OpaqueFunction
from linfuse.graph._program import Program

_NAME = "Executor"


@dataclass(frozen=True)
class Statistics:
    captures: int
    replays: int
    """Runs that found their capture made."""
    cached: int
    packed_bytes: int
    """Constants that were packed, or brought to the device."""
    buffer_bytes: int
    """Intermediates and scratch of the latest run."""


class Executor(Owner):
    """Packs a program's constants once. A call takes its inputs in order and returns its outputs.

    Args:
        cuda_graphs: on a GPU, how many bound shapes keep a captured CUDA graph and its buffers.
            Weights are read in place, so a capture is for their addresses too.
    """

    def __init__(self, program: Program, *, cuda_graphs: int = 0) -> None:
        if not isinstance(program, Program):
            raise TypeError(f"{_NAME}: program is a {type(program).__name__}, expected a Program")
        self._functions = program._graph._functions
        cuda_graphs = _native.check_integer(_NAME, "cuda_graphs", cuda_graphs)
        handle = _native.call(
            _native.ops.executor_create, program._handle, cuda_graphs, program._cuda_index
        )
        self._own(handle, _native.ops.executor_destroy)

    def __call__(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        for tensor in inputs:
            _native.check_tensor(_NAME, "an input", tensor)
        _calls.refuse_gradients(_NAME, *inputs)
        run = _Run(self._functions)
        token = _current_run.set(run)
        try:
            return tuple(_native.call(_native.ops.executor_run, self._handle, inputs))
        except RuntimeError:
            if run.error is None:
                raise
        finally:
            _current_run.reset(token)
        raise run.error

    def statistics(self) -> Statistics:
        return Statistics(*_native.ops.executor_statistics(self._handle))


@dataclass
class _Run:
    functions: list[tuple[str, OpaqueFunction]]
    error: BaseException | None = None


_current_run: ContextVar[_Run] = ContextVar("linfuse.graph.run")


def _run_opaque(number: int, operands: list[torch.Tensor], out: torch.Tensor) -> bool:
    """The C++ executor calls this. An exception could not pass through it, so it is kept."""
    run = _current_run.get()
    name, function = run.functions[number]
    try:
        with torch.no_grad():
            result = _native.check_tensor(_NAME, f"the result of {name}", function(*operands))
            if (result.shape, result.dtype) != (out.shape, out.dtype):
                raise ValueError(
                    f"{_NAME}: {name} returned {result.dtype} {list(result.shape)}, expected "
                    f"{out.dtype} {list(out.shape)}"
                )
            out.copy_(result)
    except BaseException as error:
        run.error = error
    return run.error is None


torch.library.impl("linfuse::run_opaque", "CompositeExplicitAutograd", _run_opaque)
