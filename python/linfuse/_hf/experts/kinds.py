"""Which modules of Transformers' experts registry compute what `moe` does."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from linfuse._hf.activations import epilogue_for
from linfuse._hf.blocks.untouched import has_users_hooks, is_stock, stock_class
from linfuse._hf.transformers_private import gate_function, has_default_gate

DOWN = "down_proj"


@dataclass(frozen=True)
class Gate:
    """The arguments of `moe` of these names."""

    activation: str | None
    swiglu_limit: float | None = None
    swiglu_alpha: float = 1.0
    swiglu_beta: float = 0.0


@dataclass(frozen=True)
class ExpertsKind:
    count: int
    hidden: int
    width: int
    gate: Gate
    # That of `pack`, or None if there is only an up_proj.
    layout: str | None
    # Whether its parameters are [E, K, N].
    is_transposed: bool

    @property
    def first(self) -> str:
        """The name of the parameter before down_proj."""
        return "gate_up_proj" if self.layout else "up_proj"

    def layout_of(self, parameter: str) -> str | None:
        return None if parameter == DOWN else self.layout

    def shapes(self) -> dict[str, tuple[int, int]]:
        """One expert's N and K in each parameter."""
        rows = self.width * (2 if self.layout else 1)
        return {self.first: (rows, self.hidden), DOWN: (self.hidden, self.width)}

    def slices(self, parameter: str) -> dict[str, int]:
        """The projections whose rows are consecutive in it, and their widths."""
        if self.layout_of(parameter) == "stacked":
            return dict.fromkeys(["gate_proj", "up_proj"], self.width)
        return {parameter: self.shapes()[parameter][0]}

    def as_matrices(self, parameter: torch.Tensor) -> torch.Tensor:
        """Turns a tensor shaped like a parameter into [E, N, K], and back."""
        return parameter.mT if self.is_transposed else parameter


def _plain(module: Any) -> Gate:
    return Gate(epilogue_for(module.act_fn))


def _plain_without_limit(module: Any) -> Gate:
    """With one, it clamps after the activation."""
    return _plain(module) if module.limit is None else Gate(None)


def _clamped(module: Any) -> Gate:
    return Gate("silu", module.swiglu_limit)


def _like_gpt_oss(module: Any) -> Gate:
    return Gate("silu", module.limit, module.alpha, 1.0)


# The classes that have a gate function of their own. `act_fn` alone says nothing of such a one.
_OWN_GATES: dict[str, Callable[[Any], Gate]] = {
    "BailingHybridExperts": _plain_without_limit,
    "BeamExperts": _plain,
    "DeepseekV4Experts": lambda each: Gate(epilogue_for(each.act_fn), each.limit),
    "Glm5NextTextExperts": _clamped,
    "GptOssExperts": _like_gpt_oss,
    "HYV4Experts": _clamped,
    "HYV4VLExperts": _clamped,
    "MiniMaxM3VLExperts": lambda each: Gate("silu", each.swiglu_limit, each.swiglu_alpha, 1.0),
    "OpenAIPrivacyFilterExperts": _like_gpt_oss,
    "Step3p7Experts": _plain_without_limit,
}


def is_in_registry(module: torch.nn.Module) -> bool:
    return "is_concatenated" in vars(module)


def find_experts(model: torch.nn.Module) -> dict[str, ExpertsKind]:
    """Those that linfuse can run, by name."""
    kinds = ((name, experts_kind(module)) for name, module in model.named_modules())
    return {name: kind for name, kind in kinds if kind is not None}


def experts_kind(module: Any) -> ExpertsKind | None:
    if not is_in_registry(module) or not _is_untouched(module):
        return None
    layout = ("stacked" if module.is_concatenated else "interleaved") if module.has_gate else None
    count, *sizes = module.down_proj.shape
    hidden, width = sizes[::-1] if module.is_transposed else sizes
    read_gate = _plain if has_default_gate(module) else _OWN_GATES.get(type(module).__name__)
    try:
        gate = read_gate(module) if read_gate else Gate(None)
    except AttributeError:  # another version of that class
        return None
    if gate.activation is None or getattr(module, "has_post_expert_norm", False):
        return None
    kind = ExpertsKind(count, hidden, width, gate, layout, module.is_transposed)
    expected = {*kind.shapes(), *(f"{name}_bias" for name in kind.shapes() if module.has_bias)}
    is_known = module.state_dict().keys() == expected and _gates_alike(module, kind)
    return kind if is_known else None


def _is_untouched(module: Any) -> bool:
    kind: Any = type(module)
    return (
        kind.__module__.startswith("transformers.models.")
        and stock_class(kind, kind.forward) is not None
        and is_stock(getattr(gate_function(module), "__func__", None))
        and not any(map(has_users_hooks, module.modules()))
    )


def _gates_alike(module: Any, kind: ExpertsKind) -> bool:
    """The table goes by names, and a later Transformers may compute something else under one."""
    if kind.layout is None:
        return True
    gate, limit = kind.gate, kind.gate.swiglu_limit
    steps = torch.linspace(-2, 2, 17, dtype=torch.float32, device="cpu")
    values = torch.cat([steps, steps * (limit or 100)])
    g, u = torch.cartesian_prod(values, values).T
    both = torch.stack([g, u], dim=0 if kind.layout == "stacked" else 1).view(1, -1)
    if limit is not None:
        g, u = g.clamp(max=limit), u.clamp(-limit, limit)
    opened = (
        g * (gate.swiglu_alpha * g).sigmoid() if gate.activation == "silu" else module.act_fn(g)
    )
    return torch.allclose(gate_function(module)(both), opened * (u + gate.swiglu_beta), 1e-4, 1e-5)
