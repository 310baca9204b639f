"""A mixture of experts with each token's own adapter, after the router."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from linfuse import _calls, _native
from linfuse._native import ACTIVATIONS, check_tensor, enum_value
from linfuse._ops import Explanation, check_pool, explanation_by, weight_operands
from linfuse._pool import NO_POOL, AdapterPool
from linfuse.weight import Weight

_moe = _native.ops.moe.default


def moe(
    x: torch.Tensor,
    gate_up: Weight | torch.Tensor,
    down: Weight | torch.Tensor,
    expert_ids: torch.Tensor,
    expert_weights: torch.Tensor,
    *,
    activation: str | None = "silu",
    gate: str | None = None,
    gate_up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    swiglu_limit: float | None = None,
    swiglu_alpha: float = 1.0,
    swiglu_beta: float = 0.0,
    adapters: Sequence[AdapterPool | None] | None = None,
    adapter_ids: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
    kernel: str | None = None,
) -> torch.Tensor:
    """Returns the weighted sum of each token's experts, [..., H].

    Args:
        x: [..., H] in float32, float16 or bfloat16.
        gate_up: [E, 2I, H] with a gate, or [E, I, H] without.
        down: [E, H, I].
        expert_ids: int32 or int64 [..., choices]. A negative id adds nothing. One past the experts
            raises on the CPU, and gives a NaN row on a GPU.
        expert_weights: the router's weight of each choice, in any floating type.
        gate: the gate layout of a plain `gate_up`, as in `pack`.
        gate_up_bias, down_bias: [E, N] each.
        swiglu_limit, swiglu_alpha, swiglu_beta: with g = min(gate, limit) and u = clamp(up, -limit,
            limit), the hidden state is activation(g) * (u + beta), where "silu" is
            g * sigmoid(alpha * g). GPT-OSS has 7, 1.702 and 1.
        adapters: the pools of `gate_up` and `down`, made with `experts=E`. Either may be None.
        adapter_ids: each token's slot in both, as in `linear`.
        batch_invariant: a row's bits then depend on no other row, nor on whether there are pools.
        kernel: forces a kernel by name; `explain_moe` lists them.
    """
    operands = _operands(
        x,
        gate_up,
        down,
        expert_ids,
        expert_weights,
        activation=activation,
        gate=gate,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        swiglu_limit=swiglu_limit,
        swiglu_alpha=swiglu_alpha,
        swiglu_beta=swiglu_beta,
        adapters=adapters,
        adapter_ids=adapter_ids,
        out_dtype=out_dtype,
        batch_invariant=batch_invariant,
        kernel=kernel,
    )
    y: torch.Tensor = _calls.without_backward("moe", _moe, operands)
    return y


def explain_moe(*arguments: Any, **options: Any) -> Explanation:
    """Plans the call that `moe` would make of the same arguments, and runs nothing."""
    call = inspect.signature(moe).bind(*arguments, **options)
    call.apply_defaults()
    return explanation_by(_native.ops.explain_moe, *_operands(**call.arguments))


def _operands(
    x: torch.Tensor,
    gate_up: Weight | torch.Tensor,
    down: Weight | torch.Tensor,
    expert_ids: torch.Tensor,
    expert_weights: torch.Tensor,
    **options: Any,
) -> tuple[Any, ...]:
    """Checks what only Python can see, and returns the compiled op's operands."""
    check_tensor("moe", "x", x)
    for name, weight in ("gate_up", gate_up), ("down", down):
        if not isinstance(weight, Weight | torch.Tensor):
            raise TypeError(
                f"moe: {name} is a {type(weight).__name__}, expected a Weight or a tensor "
                "of shape [E, N, K]"
            )
    check_tensor("moe", "expert_ids", expert_ids)
    check_tensor("moe", "expert_weights", expert_weights)
    for name in "gate_up_bias", "down_bias", "adapter_ids":
        if options[name] is not None:
            check_tensor("moe", name, options[name])
    if not isinstance(invariant := options["batch_invariant"], bool):
        raise TypeError(f"moe: batch_invariant is {invariant!r}, expected True or False")
    _calls.check_out("moe", None, options["out_dtype"])
    up_pool, down_pool = _pool_operands(options["adapters"])
    limit = options["swiglu_limit"]
    return (
        x,
        *weight_operands("moe", "down", down, None),
        options["down_bias"],
        *down_pool,
        *weight_operands("moe", "gate_up", gate_up, options["gate"]),
        options["gate_up_bias"],
        *up_pool,
        expert_ids,
        expert_weights,
        options["adapter_ids"],
        enum_value("moe", "activation", options["activation"], ACTIVATIONS),
        None if limit is None else _number("swiglu_limit", limit),
        _number("swiglu_alpha", options["swiglu_alpha"]),
        _number("swiglu_beta", options["swiglu_beta"]),
        invariant,
        _calls.kernel_name("moe", options["kernel"]),
        options["out_dtype"],
    )


def _pool_operands(adapters: object) -> list[tuple[Any, ...]]:
    pools = (None, None) if adapters is None else adapters
    if not isinstance(pools, list | tuple) or len(pools) != 2:
        raise TypeError(f"moe: adapters is {adapters!r}, expected two pools: gate_up's and down's")
    for pool in pools:
        if pool is not None:
            check_pool("moe", pool)
    return [NO_POOL if pool is None else pool._operands for pool in pools]


def _number(name: str, value: object) -> float:
    if not isinstance(value, float | int):
        raise TypeError(f"moe: {name} is {value!r}, expected a number")
    return float(value)
