"""The layer: `linear`, its adapter part alone, and the planner's account of a call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

from linfuse import _native
from linfuse._native import ACTIVATIONS, FORMATS, GATES, check_tensor, enum_value
from linfuse.pool import AdapterPool
from linfuse.weight import Weight

WeightLike = Weight | torch.Tensor | Sequence[torch.Tensor]

_linear = _native.ops.linear.default
_linear_out = _native.ops.linear_out.default
_add_lora = _native.ops.add_lora.default

_NO_GRADIENTS = "linfuse is for inference and computes no gradients"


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
    _check_out(out, out_dtype)
    _refuse_forward_mode("linear")
    tracked = _tracked(x, *arguments[1], bias, residual, out) if torch.is_grad_enabled() else None
    if out is not None:
        if tracked:
            raise RuntimeError(f"linear: {_NO_GRADIENTS}; use out= under torch.no_grad()")
        _native.call(_linear_out, *arguments, out)
        return _mark_written(out)

    def compute() -> Any:
        return _native.call(_linear, *arguments, out_dtype)

    result: torch.Tensor = _WithoutBackward.apply(compute, *tracked) if tracked else compute()
    return result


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
    _refuse_forward_mode(name)
    _native.refuse_gradients(name, y, x)
    kernel = _kernel_name(name, kernel)
    _native.call(_add_lora, y, x, adapters._table, adapters._spec, adapter_ids, kernel)
    return _mark_written(y)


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
    _check_out(out, out_dtype)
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
    kernel = _kernel_name(name, kernel)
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


def _kernel_name(operation: str, kernel: object) -> str:
    if kernel is not None and not isinstance(kernel, str):
        raise TypeError(f"{operation}: kernel is {kernel!r}, expected a kernel's name or None")
    return kernel or ""


def _check_out(out: torch.Tensor | None, out_dtype: object) -> None:
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"linear: out_dtype is {out_dtype!r}, expected a torch.dtype")
    if out is None:
        return
    check_tensor("linear", "out", out)
    if out_dtype is not None and out.dtype != out_dtype:
        raise ValueError(f"linear: out is {out.dtype}, expected out_dtype {out_dtype}")


def _mark_written(tensor: torch.Tensor) -> torch.Tensor:
    """Makes a backward pass that saved `tensor` raise, as after any other in-place op."""
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(tensor)
    return tensor


def _refuse_forward_mode(operation: str) -> None:
    # PyTorch would give an op without a rule a tangent of zero.
    if forward_ad._current_level >= 0:
        raise RuntimeError(f"{operation}: {_NO_GRADIENTS}, in forward mode either")


def _tracked(*tensors: torch.Tensor | None) -> list[torch.Tensor]:
    return [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]


class _WithoutBackward(torch.autograd.Function):
    """Lets a forward pass run outside torch.no_grad(), and fails when gradients are asked for."""

    @staticmethod
    def forward(_context: Any, compute: Any, *_tracked: torch.Tensor) -> Any:
        return compute()

    @staticmethod
    def backward(_context: Any, *_gradients: torch.Tensor) -> NoReturn:
        raise RuntimeError(f"linear: {_NO_GRADIENTS}")
