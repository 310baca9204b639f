"""The function that the Relax VM calls for a product."""

import torch
import tvm_ffi

import linfuse
from linfuse.integrations.tvm._form import FUNCTION, Form, parse
from linfuse.integrations.tvm._streams import on_tvm_stream


def run(text: str, *tensors: tvm_ffi.Tensor) -> None:
    form = parse(text)
    if len(tensors) != len(form.operands) + 1:
        raise TypeError(
            f"{FUNCTION}: got {len(tensors)} tensors, expected {', '.join(form.operands)} and out"
        )
    with on_tvm_stream(tensors[-1].device):
        *operands, out = map(_borrow, tensors)
        _multiply(form, out, **dict(zip(form.operands, operands, strict=True)))


def _borrow(tensor: tvm_ffi.Tensor) -> torch.Tensor:
    view: torch.Tensor = torch.from_dlpack(tensor)  # type: ignore[attr-defined]
    # A reader of DLPack that ignores its byte offset would silently give other elements.
    if view.numel() and view.data_ptr() != tensor.data_ptr():
        raise ValueError(
            f"{FUNCTION}: a tensor has a byte offset, which PyTorch {torch.__version__} drops; "
            "expected none, as after R.memory.ensure_zero_offset"
        )
    return view


def _multiply(
    form: Form,
    out: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None = None,
    scale_a: torch.Tensor | None = None,
    scale_b: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
) -> None:
    a = a if form.a_axes is None else a.permute(*form.a_axes)
    b = b if form.b_axes is None else b.permute(*form.b_axes)
    # An operand of the epilogue may have given the result more leading axes, each of size 1.
    product_axes = max(a.ndim, b.ndim) - (min(a.ndim, b.ndim) == 1)
    out = out.squeeze(tuple(range(out.ndim - product_axes))) if out.ndim > product_axes else out
    if bias is not None:
        bias = bias.flatten().expand(b.shape[-1] if b.ndim > 1 else 1)

    if residual is not None:
        residual = residual.view(out.shape)
        linfuse.linear(a, b.T, bias, activation=form.activation, residual=residual, out=out)
    else:
        scale_a, scale_b = _as_scale(scale_a), _as_scale(scale_b)
        linfuse.matmul(
            a, b, bias, activation=form.activation, scale_a=scale_a, scale_b=scale_b, out=out
        )
    if form.saturate:
        largest = torch.finfo(out.dtype).max
        out.clamp_(-largest, largest)


def _as_scale(scale: torch.Tensor | None) -> torch.Tensor | None:
    return scale[None] if scale is not None and scale.ndim == 1 else scale
