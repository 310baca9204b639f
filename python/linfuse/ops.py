"""The layer: `linear`, its adapter part alone, and the planner's account of a call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling, is_exporting

from linfuse import _calls, _native
from linfuse._native import ACTIVATIONS, GATES, check_tensor, enum_value
from linfuse._scheme import Scheme
from linfuse.pool import AdapterPool
from linfuse.weight import Weight, weight_operands

WeightLike = Weight | torch.Tensor | Sequence[torch.Tensor]

_linear = _native.ops.linear.default
_linear_lean = _native.ops.linear.lean
_linear_out = _native.ops.linear_out.default
_add_lora = _native.ops.add_lora.default
_add_embedding_lora = _native.ops.add_embedding_lora.default

_LEAN_OPERANDS = len(_linear_lean._schema.arguments)
_MAX_PARTS = 8  # WeightView::kMaxParts
_ACTIVATION_SPECS = {name: _native.spec_text([value]) for name, value in ACTIVATIONS.items()}
_DENSE_SPECS = {gate: _native.spec_text(Scheme("dense", gate, k=0).spec()) for gate in GATES}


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
    """
    operands = _operands(
        x, w, bias, activation, adapters, adapter_ids, residual, gate, kernel, out_dtype
    )
    if out is None:
        op = _linear_lean if len(operands) <= _LEAN_OPERANDS else _linear
        y: torch.Tensor = _calls.without_backward("linear", op, operands)
        return y
    _calls.check_out("linear", out, out_dtype)
    _calls.refuse_gradients("linear", out, *operands)
    _native.call(_linear_out, out, *operands)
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
    _check_pool(name, adapters)
    _calls.refuse_gradients(name, y, x)
    kernel = _calls.kernel_name(name, kernel)
    _native.call(_add_lora, y, x, adapters._table, adapters._spec_text, adapter_ids, kernel)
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
    _check_pool(name, adapters)
    _calls.refuse_gradients(name, y)
    _native.call(_add_embedding_lora, y, tokens, adapters._table, adapters._spec_text, adapter_ids)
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
) -> Explanation:
    """Plans the call that `linear` would make of the same arguments, and runs nothing."""
    operands = _operands(
        x, w, bias, activation, adapters, adapter_ids, residual, gate, kernel, out_dtype
    )
    _calls.check_out("linear", out, out_dtype)
    if out is None:
        out = _native.empty_linear_output(*operands)
    with torch.no_grad():
        chosen, tiling, scratch_bytes, *rest = _native.call(_native.ops.explain, out, *operands)
    rejected = dict(zip(rest[::2], rest[1::2], strict=True))
    return Explanation(chosen, tiling, int(scratch_bytes), rejected)


def _operands(
    x: torch.Tensor,
    w: WeightLike,
    bias: torch.Tensor | None,
    activation: str | None,
    adapters: AdapterPool | None,
    adapter_ids: torch.Tensor | None,
    residual: torch.Tensor | None,
    gate: str | None,
    kernel: str | None,
    out_dtype: torch.dtype | None,
) -> tuple[Any, ...]:
    """Checks what only Python can see, and returns the operands that the layer ops share.

    Every eager call pays for this, so the usual arguments pass without a call to a helper.
    """
    if not (
        isinstance(x, Tensor)
        and (bias is None or isinstance(bias, Tensor))
        and (adapter_ids is None or isinstance(adapter_ids, Tensor))
        and (residual is None or isinstance(residual, Tensor))
    ):
        _check_tensors(x, bias=bias, adapter_ids=adapter_ids, residual=residual)
    if isinstance(w, Weight) and gate is None:
        spec, first, second, rest = w._operands
    else:
        spec, first, second, rest = _weight_operands(w, gate)
    if activation is not None:
        enum_value("linear", "activation", activation, ACTIVATIONS)
    spec += _ACTIVATION_SPECS[activation]
    table = None
    if adapters is not None:
        if not isinstance(adapters, AdapterPool) or is_exporting():
            _check_pool("linear", adapters)
        table = adapters._table
        spec += adapters._spec_text

    # An operand that is left out takes less time than a None.
    if kernel is None and out_dtype is None:
        if rest is not None:
            return x, spec, first, second, table, adapter_ids, bias, residual, rest
        if bias is not None or residual is not None:
            return x, spec, first, second, table, adapter_ids, bias, residual
        if table is not None or adapter_ids is not None:
            return x, spec, first, second, table, adapter_ids
        return x, spec, first, second
    kernel = _calls.kernel_name("linear", kernel)
    _calls.check_out("linear", None, out_dtype)
    return x, spec, first, second, table, adapter_ids, bias, residual, rest, kernel, out_dtype


def _check_tensors(x: object, **optional: object) -> None:
    check_tensor("linear", "x", x)
    for argument, value in optional.items():
        if value is not None:
            check_tensor("linear", argument, value)


def _weight_operands(w: WeightLike, gate: str | None) -> tuple[Any, ...]:
    if isinstance(w, Weight):
        if gate != w.gate:
            raise ValueError(f"linear: gate is {gate!r}, expected the Weight's own {w.gate!r}")
        return w._operands
    if gate is not None:
        enum_value("linear", "gate", gate, GATES)
    if isinstance(w, Tensor):
        return _DENSE_SPECS[gate], w, None, None
    parts: Sequence[Any] = w if isinstance(w, list | tuple) else [w]
    if not parts:
        raise ValueError(f"linear: weight has 0 matrices, expected 1 to {_MAX_PARTS}")
    for part in parts:
        if not isinstance(part, Tensor):
            raise TypeError(
                f"linear: w holds a {type(part).__name__}, expected a Weight, a tensor or a list "
                "of tensors"
            )
    return weight_operands(parts, _DENSE_SPECS[gate])


def _check_pool(operation: str, adapters: object) -> None:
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
