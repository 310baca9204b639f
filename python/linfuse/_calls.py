"""What the public operations share around a compiled op: checks, and autograd's bookkeeping."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NoReturn

import torch

from linfuse import _native
from linfuse._torch_private import forward_ad_level

_NO_GRADIENTS = "linfuse is for inference and computes no gradients"


def kernel_name(operation: str, kernel: object) -> str | None:
    if kernel is not None and not isinstance(kernel, str):
        raise TypeError(f"{operation}: kernel is {kernel!r}, expected a kernel's name or None")
    return kernel or None


def check_out(operation: str, out: torch.Tensor | None, out_dtype: object) -> None:
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"{operation}: out_dtype is {out_dtype!r}, expected a torch.dtype")
    if out is None:
        return
    _native.check_tensor(operation, "out", out)
    if out_dtype is not None and out.dtype != out_dtype:
        raise ValueError(f"{operation}: out is {out.dtype}, expected out_dtype {out_dtype}")


def refuse_gradients(operation: str, *operands: Any) -> None:
    if forward_ad_level() >= 0:
        _refuse_forward_mode(operation)
    if torch.is_grad_enabled() and _tracked(operands):
        raise RuntimeError(f"{operation}: {_NO_GRADIENTS}; call it under torch.no_grad()")


def mark_written(tensor: torch.Tensor) -> torch.Tensor:
    """Makes a backward pass that saved `tensor` raise, as after any other in-place op."""
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(tensor)
    return tensor


def without_backward(operation: str, op: Any, operands: tuple[Any, ...]) -> Any:
    """Lets `op` run outside torch.no_grad(), and fails when gradients are asked for."""
    if forward_ad_level() >= 0:
        _refuse_forward_mode(operation)
    if torch.is_grad_enabled() and (tracked := _tracked(operands)):
        return _WithoutBackward.apply(operation, partial(_native.apply, op, operands), *tracked)
    return _native.apply(op, operands)


def _refuse_forward_mode(operation: str) -> NoReturn:
    # PyTorch would give an op without a rule a tangent of zero.
    raise RuntimeError(f"{operation}: {_NO_GRADIENTS}, in forward mode either")


def _tracked(operands: Iterable[Any]) -> list[torch.Tensor]:
    tracked = []
    for operand in operands:
        if type(operand) is list:
            tracked += _tracked(operand)
        elif isinstance(operand, torch.Tensor) and operand.requires_grad:
            tracked.append(operand)
    return tracked


class _WithoutBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, operation: str, compute: Any, *_tracked: torch.Tensor) -> Any:
        context.operation = operation
        return compute()

    @staticmethod
    def backward(context: Any, *_gradients: torch.Tensor) -> NoReturn:
        raise RuntimeError(f"{context.operation}: {_NO_GRADIENTS}")
