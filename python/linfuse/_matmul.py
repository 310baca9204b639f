"""The general product of two tensors."""

from functools import partial
from typing import Any

import torch

from linfuse import _calls, _native
from linfuse._native import ACTIVATIONS, FLOAT_DTYPES, check_tensor, enum_value

_matmul = _native.ops.matmul.default
_matmul_out = _native.ops.matmul_out.default

_INT32_PRODUCTS = 1 << 17  # so many int8 products may sum past int32


def matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    activation: str | None = None,
    scale_a: torch.Tensor | None = None,
    scale_b: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
    fast_accum: bool = False,
    allow_tf32: bool = False,
    kernel: str | None = None,
) -> torch.Tensor:
    """Returns activation(scale_a * scale_b * (a @ b) + bias), rounded once.

    Args:
        a: [..., M, K] with any strides. Shapes combine as in `torch.matmul`.
        b: [..., K, N], of a's type: float32, float16, bfloat16 or int8; or each any kind of fp8.
        bias: [N], floating; or int32 for int8 inputs.
        activation: as in `linear`.
        scale_a: float32, with one element or [..., M, 1].
        scale_b: float32, with one element or [..., 1, N].
        out_dtype: by default that of the inputs; for 8-bit inputs, int32 where that is exact (int64
            from K = 131,072, or 65,536 with a bias) and otherwise float32. fp8 results saturate.
        fast_accum: lets fp8 sums stay in the tensor cores' narrower type.
        allow_tf32: lets a GPU round float32 inputs to TF32.
        kernel: forces a kernel by name.
    """
    name = "matmul"
    check_tensor(name, "a", a)
    check_tensor(name, "b", b)
    for argument, value in ("bias", bias), ("scale_a", scale_a), ("scale_b", scale_b):
        if value is not None:
            check_tensor(name, argument, value)
    _calls.check_out(name, out, out_dtype)
    act = enum_value(name, "activation", activation, ACTIVATIONS)
    options = bool(fast_accum), bool(allow_tf32), _calls.kernel_name(name, kernel)
    arguments = a, b, bias, act, scale_a, scale_b, *options
    if out is not None:
        _calls.refuse_gradients(name, out, *arguments)
        _native.call(_matmul_out, *arguments, out)
        return _calls.mark_written(out)

    if out_dtype is None:
        exact = a.dtype == torch.int8 and scale_a is None and scale_b is None
        exact = exact and activation in (None, "relu")
        exact = exact and (bias is None or bias.dtype == torch.int32)
        out_dtype = a.dtype if a.dtype in FLOAT_DTYPES else torch.float32
        if exact:
            too_many = _INT32_PRODUCTS if bias is None else _INT32_PRODUCTS // 2  # room for a bias
            out_dtype = torch.int64 if a.ndim and a.shape[-1] >= too_many else torch.int32
    result: torch.Tensor = _calls.without_backward(name, _matmul, (*arguments, out_dtype))
    return result


def _fake_matmul(a: torch.Tensor, b: torch.Tensor, *rest: Any) -> torch.Tensor:
    _native.refuse_some_meta("matmul", a, b, *rest)
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    columns = b.shape[-1:] if b.ndim > 1 else ()
    return a.new_empty((*batch, *a.shape[-2:-1], *columns), dtype=rest[-1])


torch.library.register_fake("linfuse::matmul", _fake_matmul)
torch.library.register_fake("linfuse::matmul_out", partial(_native.refuse_some_meta, "matmul"))
