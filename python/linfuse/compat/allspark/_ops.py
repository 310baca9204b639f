"""The repack and the GEMM, and the PyTorch ops behind them."""

from typing import Any

import torch

from linfuse import _calls, _native
from linfuse._native import check_float_dtype, check_tensor
from linfuse.weight import pack_quantized

_REPACK = "allspark_repack_weight"
_GEMM = "allspark_w8a16_gemm"
_gemm = _native.ops.allspark_w8a16_gemm.default


def allspark_repack_weight(
    qweight: torch.Tensor,
    scale: torch.Tensor,
    zero_point: torch.Tensor | None = None,
    has_zp: bool = False,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """Readies W = (qweight - 128 - zero_point) * scale for `allspark_w8a16_gemm`.

    Args:
        qweight: uint8 [K, N].
        scale: [1, N].
        zero_point: [1, N], whole numbers from -128 to 128. It counts only with `has_zp`.

    Returns:
        The codes, scales and zero points, with N rounded up to 32 and K to 16. Their layout is
        private and may change, so don't store them.
    """
    if check_tensor(_REPACK, "qweight", qweight).ndim != 2:
        raise ValueError(f"{_REPACK}: qweight has shape {list(qweight.shape)}, expected [K, N]")
    check_tensor(_REPACK, "scale", scale)
    if has_zp and zero_point is None:
        raise ValueError(f"{_REPACK}: zero_point is None, expected zero points with has_zp")
    zeros = check_tensor(_REPACK, "zero_point", zero_point) if has_zp else None
    k, n = qweight.shape
    padded = _round_up(n, 32)
    codes_out = qweight.new_empty(padded, _round_up(k, 16))
    scale_out = scale.new_empty(1, padded)
    zeros_out = None if zeros is None else scale.new_empty(1, padded)
    _rearrange(qweight, scale, zeros, has_zp, codes_out, scale_out, zeros_out, k, n, padded)
    return codes_out, scale_out, zeros_out


def allspark_w8a16_gemm(
    a: torch.Tensor,
    b_qweight: torch.Tensor,
    b_scales: torch.Tensor,
    b_qzeros: torch.Tensor | None,
    n: int,
    group_size: int,
    sm_count: int,
    sm_version: int,
    CUBLAS_M_THRESHOLD: int,
    has_zp: bool,
    n32k16_reorder: bool,
) -> torch.Tensor:
    """Returns a @ W, [M, n], for the results of `allspark_repack_weight`.

    `group_size` must be -1. Zero points apply whenever they are given. The planner chooses the
    kernel, so `sm_count`, `sm_version`, `CUBLAS_M_THRESHOLD` and `n32k16_reorder` have no effect.
    """
    check_tensor(_GEMM, "a", a)
    check_tensor(_GEMM, "b_qweight", b_qweight)
    check_tensor(_GEMM, "b_scales", b_scales)
    if b_qzeros is not None:
        check_tensor(_GEMM, "b_qzeros", b_qzeros)
    _calls.refuse_gradients(_GEMM, a, b_scales, b_qzeros)
    hints = sm_count, sm_version, CUBLAS_M_THRESHOLD
    result: torch.Tensor = _native.call(
        _gemm, a, b_qweight, b_scales, b_qzeros, n, group_size, *hints, has_zp, n32k16_reorder
    )
    return result


@torch.library.custom_op(
    "linfuse::rearrange_kn_weight_as_n32k16_order",
    mutates_args=("b_qweight_reorder", "b_scales_reorder", "b_zeros_reorder"),
)
def _rearrange(
    b_qweight: torch.Tensor,
    b_scales: torch.Tensor,
    b_zeros: torch.Tensor | None,
    has_zp: bool,
    b_qweight_reorder: torch.Tensor,
    b_scales_reorder: torch.Tensor,
    b_zeros_reorder: torch.Tensor | None,
    K: int,
    N: int,
    N_32align: int,
) -> None:
    device, padded = b_qweight.device, _round_up(N, 32)
    if N_32align != padded:
        raise ValueError(f"{_REPACK}: N_32align is {N_32align}, expected {padded}")
    _check("qweight", b_qweight, (K, N), device, torch.uint8)
    _check("b_qweight_reorder", b_qweight_reorder, (padded, _round_up(K, 16)), device, torch.uint8)
    rows = [_row_pair("scale", b_scales, b_scales_reorder, N, device)]
    if has_zp:
        rows.append(_row_pair("zero_point", b_zeros, b_zeros_reorder, N, device))

    signed = (b_qweight.T.contiguous() ^ 0x80).view(torch.int8)
    zeros = rows[1][0][0] if has_zp else None
    weight = pack_quantized(signed, b_scales[0], zeros, format="int8")
    b_qweight_reorder[:N] = weight._arrays.values.view(torch.uint8).view(N, _round_up(K, 16))
    b_qweight_reorder[N:] = 0
    for source, destination in rows:
        destination[:, :N] = source
        destination[:, N:] = 0


def _fake_gemm(
    a: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, zeros: Any, n: int, *_hints: Any
) -> torch.Tensor:
    _native.refuse_some_meta(_GEMM, a, codes, scales, zeros)
    return a.new_empty(*a.shape[:-1], n)


def _row_pair(
    argument: str, source: object, destination: object, n: int, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    source = check_tensor(_REPACK, argument, source)
    destination = check_tensor(_REPACK, f"the repacked {argument}", destination)
    _check(argument, source, (1, n), device, source.dtype)
    dtype = check_float_dtype(_REPACK, argument, destination.dtype)
    _check(f"the repacked {argument}", destination, (1, _round_up(n, 32)), device, dtype)
    return source, destination


def _check(
    argument: str,
    tensor: torch.Tensor,
    shape: tuple[int, int],
    device: torch.device,
    dtype: torch.dtype,
) -> None:
    if (tensor.shape, tensor.device, tensor.dtype) != (shape, device, dtype):
        raise ValueError(
            f"{_REPACK}: {argument} is {tensor.dtype} {list(tensor.shape)} on {tensor.device}, "
            f"expected {dtype} {list(shape)} on {device}"
        )


def _round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple


torch.library.register_fake("linfuse::allspark_w8a16_gemm", _fake_gemm)
