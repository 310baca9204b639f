"""A pass over vLLM's compiled graph that moves RMSNorm and the residual add into the next call."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.operator_schemas import normalize_function
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.logger import init_logger

_LOGGER = init_logger("vllm.linfuse")
_RESHAPE = torch.ops.aten.reshape.default
_VIEWS = (_RESHAPE, torch.ops.aten.view.default)


@dataclass
class _Norm:
    x: fx.Node
    weight: fx.Node
    eps: float
    residual: fx.Node | None = None
    sums: tuple[fx.Node, ...] = ()  # each is x + residual


class NormFusion(InductorPass):  # type: ignore[misc]
    def __call__(self, graph: fx.Graph) -> None:
        layers = graph.find_nodes(op="call_function", target=torch.ops.vllm.linfuse_linear.default)
        norms = [norm for layer in layers if (norm := _fuse(graph, layer))]
        adds = sum(norm.residual is not None for norm in norms)
        _LOGGER.debug(
            "linfuse took %d norms and %d adds into %d calls", len(norms), adds, len(layers)
        )


def _fuse(graph: fx.Graph, layer: fx.Node) -> _Norm | None:
    x, *rest = _arguments(layer)
    normed = x
    while normed.target in _VIEWS and len(normed.users) == 1:
        normed = normed.args[0]
    norm = _norm_behind(normed, layer)
    if norm is None or _value(x).shape[-1] != _value(normed).shape[-1]:
        return None
    with graph.inserting_before(layer):
        if norm.residual is None:
            y = _add_node(
                graph,
                torch.ops.vllm.linfuse_norm_linear.default,
                norm.x,
                norm.weight,
                norm.eps,
                *rest,
            )
        else:
            op = torch.ops.vllm.linfuse_add_norm_linear.default
            both = _add_node(graph, op, norm.x, norm.residual, norm.weight, norm.eps, *rest)
            y, total = (_add_node(graph, operator.getitem, both, index) for index in (0, 1))
            for each in norm.sums:
                each.replace_all_uses_with(total, lambda user: user > layer)
        if x is not normed:
            y = _add_node(graph, _RESHAPE, y, [*x.args[1][:-1], rest[-1]])
    layer.replace_all_uses_with(y)
    graph.erase_node(layer)  # vLLM then drops the norm, which has no user left
    return norm


def _norm_behind(normed: fx.Node, layer: fx.Node) -> _Norm | None:
    """The norm that gives `normed`, if nothing else reads that and linfuse computes the same."""
    ops = torch.ops.vllm_ir
    source: Any = (
        normed.args[0] if normed.target is operator.getitem and normed.args[1] == 0 else normed
    )
    if len(normed.users) != 1 or source.target not in (
        ops.rms_norm.default,
        ops.fused_add_rms_norm.default,
    ):
        return None
    x, *residual, weight, eps, variance_size = _arguments(source)
    if weight is None or variance_size is not None or _value(weight).shape != _value(x).shape[-1:]:
        return None
    plain = _Norm(x, weight, eps)
    if residual:
        sums = tuple(user for user in source.users if user is not normed)
        added = _Norm(x, weight, eps, residual[0], sums)
        return (
            added
            if all(each.args[1] == 1 for each in sums) and _can_add(added, source, layer)
            else None
        )
    if x.target is torch.ops.aten.add.Tensor and not x.kwargs:
        added = _Norm(x.args[0], weight, eps, x.args[1], (x,))
        if _can_add(added, source, layer):
            return added
    return plain


def _can_add(norm: _Norm, source: fx.Node, layer: fx.Node) -> bool:
    """The sum will exist only from the layer on."""
    if not (isinstance(norm.x, fx.Node) and isinstance(norm.residual, fx.Node)):
        return False
    values = [_value(each) for each in (norm.x, norm.residual, *norm.sums)]
    if not all(isinstance(each, torch.Tensor) for each in values):
        return False
    # Comparing symbolic sizes themselves would add guards.
    alike = len({(each.dtype, each.device, str(each.shape)) for each in values}) == 1
    users = (user for each in norm.sums for user in each.users)
    return alike and all(user is source or user > layer for user in users)


def _arguments(node: Any) -> list[Any]:
    """In the schema's order, with its defaults."""
    named = normalize_function(
        node.target, node.args, node.kwargs, normalize_to_only_use_kwargs=True
    )
    return list(named.kwargs.values())  # type: ignore[union-attr]


def _value(node: fx.Node) -> Any:
    return node.meta["val"]


def _add_node(graph: fx.Graph, target: Any, *arguments: Any) -> fx.Node:
    node = graph.call_function(target, arguments)
    node.meta["val"] = target(*fx.map_arg(arguments, _value))
    return node
