"""The layer: `linear`, its adapter part alone, and the planner's account of a call."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling, is_exporting

from linfuse import _calls, _native
from linfuse._native import ACTIVATIONS, GATES, check_tensor, enum_value
from linfuse._pool import NO_POOL, AdapterPool
from linfuse._scheme import Scheme
from linfuse.weight import Weight

WeightLike = Weight | torch.Tensor | Sequence[torch.Tensor]
_Options = tuple[Tensor | None, float, bool]  # norm_weight, norm_eps and batch_invariant

_linear = _native.ops.linear.default
_eager_linear = _native.ops._eager_linear.default
_lean_linear = _native.ops._eager_linear.lean
_linear_out = _native.ops.linear_out.default
_add_lora = _native.ops.add_lora.default
_add_embedding_lora = _native.ops.add_embedding_lora.default

_MAX_PARTS = 8  # WeightView::kMaxParts
_ACTIVATION_SPECS = {name: _native.spec_text([value]) for name, value in ACTIVATIONS.items()}
_DENSE_SCHEMES = {gate: Scheme("dense", gate, k=0).operands() for gate in GATES}
_DENSE_SPECS = {gate: Scheme("dense", gate, k=0).spec() for gate in GATES}


def linear(
    x: torch.Tensor,
    w: WeightLike,
    bias: torch.Tensor | None = None,
    *,
    activation: str | None = None,
    adapters: AdapterPool | None = None,
    adapter_ids: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    gate: str | None = None,
    out_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
    kernel: str | None = None,
    norm_weight: torch.Tensor | None = None,
    norm_eps: float = 1e-6,
    norm_residual: torch.Tensor | None = None,
    norm_sum: torch.Tensor | None = None,
    batch_invariant: bool = False,
) -> torch.Tensor:
    """Returns activation(x @ W.T + bias + each token's adapter) + residual, rounded once.

    Args:
        x: [..., K] in float32, float16 or bfloat16.
        w: a `Weight`, a plain [N, K] tensor, or a list of those tensors read as if stacked.
        activation: None, "relu", "silu", "gelu" (erf) or "gelu_tanh".
        adapter_ids: one int32 or int64 slot of `adapters` per token; negative for no adapter. An
            id past the pool or of an empty slot raises on the CPU, and gives a NaN row on a GPU.
        gate: the gate layout of plain tensors, as in `pack`. A gated layer returns
            activation(gate) * up, N / 2 wide.
        out: where to write the result. It may be `residual`, and no other input.
        kernel: forces a kernel by name; `explain` lists them.
        norm_weight, norm_eps: RMSNorm in front. The layer reads x * norm_weight / sqrt(mean(x * x)
            + norm_eps), rounded to x's type.
        norm_residual: like x. The norm takes x + norm_residual, and that sum is written to
            `norm_sum`, or else over `norm_residual`.
        batch_invariant: a row's bits then depend on no other row, nor on whether there is a pool.
    """
    writes = out is not None or norm_residual is not None or norm_sum is not None
    options = norm_weight, norm_eps, batch_invariant
    if not writes and out_dtype is None and kernel is None and not is_compiling():
        eager = _eager_call(x, w, bias, activation, adapters, adapter_ids, residual, gate, options)
        if eager is not None:
            return eager
    operands = _operands(
        x, w, bias, activation, adapters, adapter_ids, residual, gate, options, kernel, out_dtype
    )
    if not writes:
        y: torch.Tensor = _calls.without_backward("linear", _linear, operands)
        return y
    out, total, norm_residual = _written_operands(operands, out, norm_residual, norm_sum)
    _calls.refuse_gradients("linear", out, total, norm_residual, *operands)
    _native.call(_linear_out, out, total, norm_residual, *operands)
    if total is not None:
        _calls.mark_written(total)
    return _calls.mark_written(out)


def add_lora(
    y: torch.Tensor,
    x: torch.Tensor,
    adapters: AdapterPool,
    adapter_ids: torch.Tensor,
    *,
    kernel: str | None = None,
) -> torch.Tensor:
    """Adds each token's adapter to `y` [..., N] in place, and returns `y`.

    Rows with a negative id are left untouched.
    """
    name = "add_lora"
    check_tensor(name, "y", y)
    check_tensor(name, "x", x)
    check_tensor(name, "adapter_ids", adapter_ids)
    check_pool(name, adapters)
    _calls.refuse_gradients(name, y, x)
    kernel = _calls.kernel_name(name, kernel)
    _native.call(_add_lora, y, x, *adapters._operands, adapter_ids, kernel)
    return _calls.mark_written(y)


def add_embedding_lora(
    y: torch.Tensor, tokens: torch.Tensor, adapters: AdapterPool, adapter_ids: torch.Tensor
) -> torch.Tensor:
    """`add_lora` for an embedding: x is one-hot, and `tokens` [...] says where each row's 1 is.

    It costs tokens * rank * N whatever the vocabulary, which is the pool's `k`.
    """
    name = "add_embedding_lora"
    check_tensor(name, "y", y)
    check_tensor(name, "tokens", tokens)
    check_tensor(name, "adapter_ids", adapter_ids)
    check_pool(name, adapters)
    _calls.refuse_gradients(name, y)
    _native.call(_add_embedding_lora, y, tokens, *adapters._operands, adapter_ids)
    return _calls.mark_written(y)


@dataclass(frozen=True)
class Explanation:
    """The kernel that a call would run, and why each other one was not chosen."""

    kernel: str
    tiling: str
    scratch_bytes: int
    rejected: dict[str, str]

    def __str__(self) -> str:
        details = ", ".join(filter(None, [self.tiling, f"{self.scratch_bytes} bytes of scratch"]))
        others = (f"  not {name}: {reason}" for name, reason in self.rejected.items())
        return "\n".join([f"{self.kernel} ({details})", *others])


def explain(
    x: torch.Tensor,
    w: WeightLike,
    bias: torch.Tensor | None = None,
    *,
    activation: str | None = None,
    adapters: AdapterPool | None = None,
    adapter_ids: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    gate: str | None = None,
    out_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
    kernel: str | None = None,
    norm_weight: torch.Tensor | None = None,
    norm_eps: float = 1e-6,
    norm_residual: torch.Tensor | None = None,
    norm_sum: torch.Tensor | None = None,
    batch_invariant: bool = False,
) -> Explanation:
    """Plans the call that `linear` would make of the same arguments, and runs nothing."""
    options = norm_weight, norm_eps, batch_invariant
    operands = _operands(
        x, w, bias, activation, adapters, adapter_ids, residual, gate, options, kernel, out_dtype
    )
    written = _written_operands(operands, out, norm_residual, norm_sum)
    return explanation_by(_native.ops.explain, *written, *operands)


def explanation_by(op: Any, *operands: Any) -> Explanation:
    with torch.no_grad():
        chosen, tiling, scratch_bytes, *rest = _native.call(op, *operands)
    rejected = dict(zip(rest[::2], rest[1::2], strict=True))
    return Explanation(chosen, tiling, int(scratch_bytes), rejected)


def _eager_call(
    x: torch.Tensor,
    w: WeightLike,
    bias: torch.Tensor | None,
    activation: str | None,
    adapters: AdapterPool | None,
    adapter_ids: torch.Tensor | None,
    residual: torch.Tensor | None,
    gate: str | None,
    options: _Options,
) -> torch.Tensor | None:
    """The usual call, on an op that takes few operands. It gives None for any other, right or not.

    Every eager call pays for this, so it calls no helper to check an argument.
    """
    if isinstance(w, Weight) and gate is None:
        spec, values, scales, zeros, places, global_scales = w._eager_operands
    elif isinstance(w, Tensor) and (gate is None or (type(gate) is str and gate in GATES)):
        spec, values = _DENSE_SPECS[gate], w
        scales = zeros = places = global_scales = None
    else:
        return None
    if not (
        isinstance(x, Tensor)
        and (bias is None or isinstance(bias, Tensor))
        and (adapter_ids is None or isinstance(adapter_ids, Tensor))
        and (residual is None or isinstance(residual, Tensor))
        and (activation is None or (type(activation) is str and activation in ACTIVATIONS))
        and (adapters is None or isinstance(adapters, AdapterPool))
    ):
        return None
    spec += _ACTIVATION_SPECS[activation]
    table = None
    if adapters is not None:
        table = adapters._table
        spec += adapters._eager_spec
    norm_weight, norm_eps, batch_invariant = options
    if norm_weight is not None or batch_invariant is not False:
        if not (
            (norm_weight is None or isinstance(norm_weight, Tensor))
            and type(norm_eps) is float
            and type(batch_invariant) is bool
        ):
            return None
        spec += _options_spec(batch_invariant, norm_eps)

    # An operand that is left out takes less time than a None.
    operands: tuple[Any, ...]
    if not (
        bias is None
        and residual is None
        and zeros is None
        and places is None
        and norm_weight is None
        and global_scales is None
    ):
        op = _eager_linear
        operands = x, spec, values, scales, table, adapter_ids, bias, residual, zeros, places
        if global_scales is not None:
            operands += norm_weight, global_scales
        elif norm_weight is not None:
            operands += (norm_weight,)
    elif table is None and adapter_ids is None:
        op, operands = _lean_linear, (x, spec, values, scales)
    else:
        op, operands = _lean_linear, (x, spec, values, scales, table, adapter_ids)
    y: torch.Tensor = _calls.without_backward("linear", op, operands)
    return y


@lru_cache(maxsize=64)
def _options_spec(batch_invariant: bool, norm_eps: float) -> str:
    return _native.spec_text(
        [int(batch_invariant), *struct.unpack("q", struct.pack("d", norm_eps))]
    )


def _operands(
    x: torch.Tensor,
    w: WeightLike,
    bias: torch.Tensor | None,
    activation: str | None,
    adapters: AdapterPool | None,
    adapter_ids: torch.Tensor | None,
    residual: torch.Tensor | None,
    gate: str | None,
    options: _Options,
    kernel: str | None,
    out_dtype: torch.dtype | None,
) -> tuple[Any, ...]:
    """Checks what only Python can see, and returns the operands that the layer ops share."""
    check_tensor("linear", "x", x)
    norm_weight, norm_eps, batch_invariant = options
    optional = {"bias": bias, "adapter_ids": adapter_ids, "residual": residual}
    for argument, value in (optional | {"norm_weight": norm_weight}).items():
        if value is not None:
            check_tensor("linear", argument, value)
    weight = weight_operands("linear", "w", w, gate)
    activation_value = enum_value("linear", "activation", activation, ACTIVATIONS)
    if adapters is not None:
        check_pool("linear", adapters)
    pool = NO_POOL if adapters is None else adapters._operands
    kernel = _calls.kernel_name("linear", kernel)
    _calls.check_out("linear", None, out_dtype)
    if norm_weight is None:
        norm_eps = 0.0  # or dynamic shapes would trace the default as a symbol, and start again
    elif not isinstance(norm_eps, float | int):
        raise TypeError(f"linear: norm_eps is {norm_eps!r}, expected a number")
    if not isinstance(batch_invariant, bool):
        raise TypeError(f"linear: batch_invariant is {batch_invariant!r}, expected True or False")
    layer = x, *weight, bias, activation_value, residual, *pool, adapter_ids
    return *layer, norm_weight, float(norm_eps), batch_invariant, kernel, out_dtype


def _written_operands(
    operands: tuple[Any, ...],
    out: Tensor | None,
    norm_residual: Tensor | None,
    norm_sum: Tensor | None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The output, the norm's sum, and its residual unless the sum replaces that."""
    _calls.check_out("linear", out, operands[-1])
    for argument, value in ("norm_residual", norm_residual), ("norm_sum", norm_sum):
        if value is not None:
            check_tensor("linear", argument, value)
    if norm_sum is not None and norm_residual is None:
        raise ValueError("linear: got only norm_sum, expected norm_residual with it")
    if out is None:
        out = _native.empty_linear_output(*operands)
    return (out, norm_residual, None) if norm_sum is None else (out, norm_sum, norm_residual)


def weight_operands(operation: str, name: str, w: WeightLike, gate: str | None) -> tuple[Any, ...]:
    if isinstance(w, Weight):
        if gate is not None and gate != w.gate:
            raise ValueError(f"{operation}: gate is {gate!r}, expected the Weight's own {w.gate!r}")
        return w._operands
    enum_value(operation, "gate", gate, GATES)
    parts: Sequence[Any] = w if isinstance(w, list | tuple) else [w]
    if not parts:
        raise ValueError(f"{operation}: weight has 0 matrices, expected 1 to {_MAX_PARTS}")
    for part in parts:
        if not isinstance(part, Tensor):
            raise TypeError(
                f"{operation}: {name} holds a {type(part).__name__}, expected a Weight, a tensor "
                "or a list of tensors"
            )
    return list(parts), None, None, None, None, *_DENSE_SCHEMES[gate]


def check_pool(operation: str, adapters: object) -> None:
    if not isinstance(adapters, AdapterPool):
        raise TypeError(
            f"{operation}: adapters is a {type(adapters).__name__}, expected an AdapterPool"
        )
    # Some PyTorch versions claim to be exporting whenever Dynamo traces.
    if is_exporting() and not is_dynamo_compiling():
        raise RuntimeError(
            f"{operation}: a call with adapters can't be exported, as the program would keep "
            "addresses of memory that only the AdapterPool owns"
        )
