"""Finds RMSNorm in an FX graph, as one operation or as the steps that models write."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from linfuse.graph._fx_nodes import CASTS, arguments_of, example, float_tensor, operation_of


@dataclass(frozen=True)
class Norm:
    x: Any
    weight: Any
    eps: Any
    steps: tuple[fx.Node, ...]
    """The nodes between x and the result."""


def norm_ending_at(node: fx.Node) -> Norm | None:
    if operation_of(node) == "rms_norm":
        return _as_one_operation(node)
    product = _before_cast(node)
    for weight, scaled in _factors(product):
        # Llama rounds before the weight, and Gemma after it.
        normed = _before_cast(scaled)
        for wide, factor in _factors(normed):
            if (found := _reciprocal_rms(factor, wide)) is None:
                continue
            x = wide if example(wide).dtype == example(node).dtype else _before_cast(wide)
            eps, steps = found
            between = {wide, *steps, normed, scaled, product} - {x, node}
            # A call would leave out a rounding to a third type.
            types = {example(each).dtype for each in between} - {torch.float32}
            if example(x).dtype == example(node).dtype and types <= {example(x).dtype}:
                return Norm(x, weight, eps, tuple(between))
    return None


def _as_one_operation(node: fx.Node) -> Norm | None:
    given = arguments_of(node, "input", "normalized_shape", "weight", "eps") or {}
    x = float_tensor(given.get("input"))
    eps = given.get("eps")
    # PyTorch's versions disagree on the default for 16 bits.
    if eps is None and x is not None and x.dtype == torch.float32:
        eps = torch.finfo(x.dtype).eps
    return None if x is None or eps is None else Norm(given["input"], given.get("weight"), eps, ())


def _reciprocal_rms(factor: fx.Node, x: fx.Node) -> tuple[Any, list[fx.Node]] | None:
    """The eps and the steps, if `factor` is rsqrt(mean(x ** 2) + eps) along the last axis."""
    total = _arguments(factor, "rsqrt", "input").get("input")
    terms = _arguments(total, "add", "input", "other")
    mean = _arguments(terms.get("input"), "mean", "input", "dim", "keepdim")
    power = _arguments(mean.get("input"), "pow", "input", "exponent")
    if power.get("input") is not x or power.get("exponent") != 2:
        return None
    if mean.get("keepdim") is not True or mean.get("dim") not in (-1, example(x).ndim - 1):
        return None
    return terms.get("other"), [mean["input"], terms["input"], *factor.all_input_nodes, factor]


def _arguments(node: Any, operation: str, *names: str) -> dict[str, Any]:
    """Empty unless the node is that operation."""
    if float_tensor(node) is None or operation_of(node) != operation:
        return {}
    return arguments_of(node, *names) or {}


def _factors(node: fx.Node) -> list[tuple[fx.Node, fx.Node]]:
    """A product's two tensors, in both orders."""
    factors = [*_arguments(node, "mul", "input", "other").values()]
    if len(factors) != 2 or any(float_tensor(factor) is None for factor in factors):
        return []
    return [(factors[0], factors[1]), (factors[1], factors[0])]


def _before_cast(node: fx.Node) -> fx.Node:
    source: Any = node.args[0] if node.args else None
    return source if operation_of(node) in CASTS and float_tensor(source) is not None else node
