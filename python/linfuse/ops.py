"""The layer: `linear`, its adapter part alone, and the planner's account of a call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from linfuse import _calls, _native
from linfuse._native import ACTIVATIONS, FORMATS, GATES, check_tensor, enum_value
from linfuse.pool import AdapterPool
from linfuse.weight import Weight

WeightLike = Weight | torch.Tensor | Sequence[torch.Tensor]

_linear = _native.ops.linear.default
_linear_out = _native.ops.linear_out.default
_add_lora = _native.ops.add_lora.default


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
    arguments = _arguments(x, w, bias, activation, adapters, adapter_ids, residual, gate, kernel)
    _calls.check_out("linear", out, out_dtype)
    inputs = x, *arguments[1], bias, residual
    if out is not None:
        _calls.refuse_gradients("linear", out, *inputs)
        _native.call(_linear_out, *arguments, out)
        return _calls.mark_written(out)
    return _calls.without_backward(
        "linear", lambda: _native.call(_linear, *arguments, out_dtype), inputs
    )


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
    _native.call(_add_lora, y, x, adapters._table, adapters._spec, adapter_ids, kernel)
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
    arguments = _arguments(x, w, bias, activation, adapters, adapter_ids, residual, gate, kernel)
    _calls.check_out("linear", out, out_dtype)
    if out is None:
        out = x.new_empty(_native.output_shape(*arguments[:3]), dtype=out_dtype)
    with torch.no_grad():
        chosen, tiling, scratch_bytes, *rest = _native.call(_native.ops.explain, *arguments, out)
    rejected = dict(zip(rest[::2], rest[1::2], strict=True))
    return Explanation(chosen, tiling, int(scratch_bytes), rejected)


def _arguments(
    x: torch.Tensor,
    w: WeightLike,
    bias: torch.Tensor | None,
    activation: str | None,
    adapters: AdapterPool | None,
    adapter_ids: torch.Tensor | None,
    residual: torch.Tensor | None,
    gate: str | None,
    kernel: str | None,
) -> tuple[Any, ...]:
    """Checks what only Python can see, and returns the arguments that the layer ops share."""
    name = "linear"
    check_tensor(name, "x", x)
    for argument, value in ("bias", bias), ("adapter_ids", adapter_ids), ("residual", residual):
        if value is not None:
            check_tensor(name, argument, value)
    arrays, spec = _weight_arguments(w, gate)
    table, pool_spec = None, []
    if adapters is not None:
        _check_pool(name, adapters)
        table, pool_spec = adapters._table, adapters._spec
    act = enum_value(name, "activation", activation, ACTIVATIONS)
    kernel = _calls.kernel_name(name, kernel)
    return x, arrays, spec, bias, act, table, pool_spec, adapter_ids, residual, kernel


def _weight_arguments(w: WeightLike, gate: str | None) -> tuple[list[torch.Tensor], list[int]]:
    if isinstance(w, Weight):
        if gate is not None and gate != w.gate:
            raise ValueError(f"linear: gate is {gate!r}, expected the Weight's own {w.gate!r}")
        return w._arrays, w._spec
    parts: list[Any] = list(w) if isinstance(w, list | tuple) else [w]
    for part in parts:
        if not isinstance(part, torch.Tensor):
            raise TypeError(
                f"linear: w holds a {type(part).__name__}, expected a Weight, a tensor or a list "
                "of tensors"
            )
    return parts, [FORMATS["dense"], enum_value("linear", "gate", gate, GATES)]


def _check_pool(operation: str, adapters: object) -> None:
    if not isinstance(adapters, AdapterPool):
        raise TypeError(
            f"{operation}: adapters is a {type(adapters).__name__}, expected an AdapterPool"
        )
    # Some PyTorch versions claim to be exporting whenever Dynamo traces.
    if not torch.compiler.is_dynamo_compiling() and torch.compiler.is_exporting():
        raise RuntimeError(
            f"{operation}: a call with adapters can't be exported, as the program would keep "
            "addresses of memory that only the AdapterPool owns"
        )
