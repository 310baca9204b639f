"""vLLM's Punica functions, on the caller's stacked weights. Each adds to `y` in place.

`indicies` (so spelled upstream) holds each row's slot. A negative one leaves its row untouched;
one past the slots raises on the CPU, and makes its row NaN on a GPU.
"""

import operator
import re

import torch

from linfuse import _calls, _native
from linfuse._native import check_tensor

__all__ = ["add_lora", "add_lora_slice", "bgmv", "dispatch_bgmv_low_level"]

_add_stacked_lora = _native.ops.add_stacked_lora.default


def add_lora(
    y: torch.Tensor,
    x: torch.Tensor,
    wa_t_all: torch.Tensor,
    wb_t_all: torch.Tensor,
    indicies: torch.Tensor,
    layer_idx: int,
    scale: float,
    *,
    buffer: torch.Tensor | None = None,
) -> None:
    """y[i] += scale * B @ (A @ x[i]), with the factors at [indicies[i], layer_idx].

    Args:
        wa_t_all: [slots, layers, rank, K].
        wb_t_all: [slots, layers, N, rank].
        buffer: [M, rank]. A @ x is added to it, so zero it first. By default A @ x is fp32 scratch.
    """
    a = _layer_of("add_lora", "wa_t_all", wa_t_all, layer_idx)
    b = _layer_of("add_lora", "wb_t_all", wb_t_all, layer_idx)
    _add("add_lora", y, x, a, b, indicies, scale, buffer)


def add_lora_slice(
    y: torch.Tensor,
    x: torch.Tensor,
    wa_t_all: torch.Tensor,
    wb_t_all: torch.Tensor,
    indicies: torch.Tensor,
    layer_idx: int,
    scale: float,
    y_offset: int,
    y_slice_size: int,
    *,
    buffer: torch.Tensor | None = None,
) -> None:
    """`add_lora` on the `y_slice_size` columns of `y` that start at `y_offset`."""
    name = "add_lora_slice"
    a = _layer_of(name, "wa_t_all", wa_t_all, layer_idx)
    b = _layer_of(name, "wb_t_all", wb_t_all, layer_idx)
    _add(name, _columns_of(name, y, y_offset, y_slice_size), x, a, b, indicies, scale, buffer)


def bgmv(
    y: torch.Tensor,
    x: torch.Tensor,
    w_t_all: torch.Tensor,
    indicies: torch.Tensor,
    layer_idx: int,
    scale: float,
) -> None:
    """y[i] += scale * w_t_all[indicies[i], layer_idx] @ x[i]."""
    _add("bgmv", y, x, None, _layer_of("bgmv", "w_t_all", w_t_all, layer_idx), indicies, scale)


def dispatch_bgmv_low_level(
    y: torch.Tensor,
    x: torch.Tensor,
    w_t_all: torch.Tensor,
    indicies: torch.Tensor,
    layer_idx: int,
    scale: float,
    y_offset: int,
    y_slice_size: int,
) -> None:
    """`bgmv` on the `y_slice_size` columns of `y` that start at `y_offset`."""
    name = "dispatch_bgmv_low_level"
    w = _layer_of(name, "w_t_all", w_t_all, layer_idx)
    _add(name, _columns_of(name, y, y_offset, y_slice_size), x, None, w, indicies, scale)


def _layer_of(operation: str, argument: str, stack: torch.Tensor, layer: int) -> torch.Tensor:
    if check_tensor(operation, argument, stack).ndim != 4:
        raise ValueError(
            f"{operation}: {argument} has shape {list(stack.shape)}, expected "
            "[slots, layers, outputs, inputs]"
        )
    if not 0 <= operator.index(layer) < stack.shape[1]:
        raise ValueError(
            f"{operation}: layer_idx is {layer}, expected one of the {stack.shape[1]} layers of "
            f"{argument}"
        )
    return stack.select(1, layer)


def _columns_of(operation: str, y: torch.Tensor, offset: int, size: int) -> torch.Tensor:
    if check_tensor(operation, "y", y).ndim != 2 or not 0 <= offset <= offset + size <= y.shape[1]:
        raise ValueError(
            f"{operation}: y_offset is {offset} and y_slice_size {size}, expected a range of the "
            f"columns of a matrix, and y has shape {list(y.shape)}"
        )
    return y.narrow(1, offset, size)


def _add(
    operation: str,
    y: torch.Tensor,
    x: torch.Tensor,
    a: torch.Tensor | None,
    b: torch.Tensor,
    ids: torch.Tensor,
    scale: float,
    buffer: torch.Tensor | None = None,
) -> None:
    check_tensor(operation, "y", y)
    check_tensor(operation, "x", x)
    check_tensor(operation, "indicies", ids)
    if buffer is not None:
        check_tensor(operation, "buffer", buffer)
    _calls.refuse_gradients(operation, y, x, a, b, buffer)
    try:
        _native.call(_add_stacked_lora, y, x, a, b, ids, scale, buffer)
    except ValueError as error:  # in the names of the C++ API
        names = {"add_lora": operation, "ids": "indicies", "a": "wa_t_all[:, layer_idx]"}
        names["b"] = f"{'w' if a is None else 'wb'}_t_all[:, layer_idx]"
        message = re.sub(r"^add_lora|(?<=: )(ids|a|b)\b", lambda m: names[m[0]], str(error))
        raise ValueError(message) from None
    _calls.mark_written(y)
    if buffer is not None:
        _calls.mark_written(buffer)


torch.library.register_fake(
    "linfuse::add_stacked_lora", lambda *arguments: _native.refuse_some_meta("add_lora", *arguments)
)
