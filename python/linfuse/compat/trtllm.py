"""TensorRT-LLM's LoRA plugin, as an eager function on torch tensors."""

import re
from collections.abc import Sequence

import torch

from linfuse import _calls, _native
from linfuse._native import check_float_dtype, check_integer, check_tensor

__all__ = ["lora_plugin"]

_NAME = "lora_plugin"
_lora_by_request = _native.ops.lora_by_request.default
# The C++ API's names, which its errors use.
_UPSTREAM_NAMES = {
    "lora_by_request": _NAME,
    "x": "input",
    "request_types": "host_request_types",
    "context_lengths": "host_context_lengths",
    "ranks": "lora_ranks",
    "pointers": "lora_weights_pointers",
}


# The tables are read on the host at every call, so a traced program must not keep them.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def lora_plugin(
    input: torch.Tensor | None = None,
    in_hidden_size: int = 0,
    out_hidden_sizes: Sequence[int] = (0,),
    host_request_types: torch.Tensor | None = None,
    transa: bool = False,
    transb: bool = False,
    host_context_lengths: torch.Tensor | None = None,
    max_low_rank: int = 0,
    lora_ranks: Sequence[torch.Tensor] | None = None,
    lora_weights_pointers: Sequence[torch.Tensor] | None = None,
    weight_index: int = 0,
    *,
    dtype: torch.dtype | None = None,
) -> torch.Tensor | list[torch.Tensor]:
    """Returns B @ (A @ row) for each row, with its request's factors: a tensor for each module.

    Args:
        input: [M, K] packed, or [batch, length, K] padded.
        out_hidden_sizes: each module's N. With one module the result is a tensor, not a list.
        host_request_types: CPU int32 [batch]: 0 for a context, 1 for a generation (one row).
        transb: A is [rank, K] and B is [N, rank]; otherwise [K, rank] and [rank, N].
        host_context_lengths: CPU int32 [batch], for packed input.
        lora_ranks: for each module, CPU int32 [batch]. The rows of rank 0 are zero.
        lora_weights_pointers: for each module, CPU int64 [batch, 2 or 3]: the `data_ptr()` of A and
            of B, which must be contiguous, on the input's device, and alive until the call is done.
        weight_index: skips this many whole matrices at each address.
        dtype: that of the factors, to which the input is cast; by default, the input's.
    """
    x = check_tensor(_NAME, "input", input)
    types = check_tensor(_NAME, "host_request_types", host_request_types)
    if host_context_lengths is not None:
        check_tensor(_NAME, "host_context_lengths", host_context_lengths)
    if transa:
        raise ValueError(f"{_NAME}: transa is True, expected False and an input of [..., K]")
    if x.ndim not in (2, 3) or x.shape[-1] != in_hidden_size:
        raise ValueError(
            f"{_NAME}: input has shape {list(x.shape)}, expected [M, {in_hidden_size}] or "
            f"[batch, length, {in_hidden_size}]"
        )
    if not out_hidden_sizes or min(out_hidden_sizes) < 0:
        raise ValueError(
            f"{_NAME}: out_hidden_sizes is {out_hidden_sizes}, expected a width for each module"
        )
    modules = zip(
        out_hidden_sizes,
        _per_module("lora_ranks", lora_ranks, len(out_hidden_sizes)),
        _per_module("lora_weights_pointers", lora_weights_pointers, len(out_hidden_sizes)),
        strict=True,
    )
    _calls.refuse_gradients(_NAME, x)
    working = x if dtype is None else x.to(check_float_dtype(_NAME, "dtype", dtype))
    options = (
        check_integer(_NAME, "max_low_rank", max_low_rank),
        check_integer(_NAME, "weight_index", weight_index),
        transb,
    )
    results = [
        _run(working, n, x.dtype, types, host_context_lengths, *tables, *options)
        for n, *tables in modules
    ]
    return results[0] if len(results) == 1 else results


def _run(*arguments: object) -> torch.Tensor:
    try:
        result: torch.Tensor = _native.call(_lora_by_request, *arguments)
    except ValueError as error:
        message = re.sub(r"\w+", lambda word: _UPSTREAM_NAMES.get(word[0], word[0]), str(error))
        raise ValueError(message) from None
    return result


def _per_module(
    argument: str, tables: Sequence[torch.Tensor] | None, modules: int
) -> list[torch.Tensor]:
    if not isinstance(tables, list | tuple) or len(tables) != modules:
        got = f"{len(tables)} long" if isinstance(tables, list | tuple) else "not a list"
        raise ValueError(f"{_NAME}: {argument} is {got}, expected a list of {modules} tensors")
    return [check_tensor(_NAME, argument, table) for table in tables]
