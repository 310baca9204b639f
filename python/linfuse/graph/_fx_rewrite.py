"""Puts a fused call in the place of each partition of an FX graph."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from linfuse import _native
from linfuse._native import GATES
from linfuse.graph._fx_translate import Translation
from linfuse.graph._graph import NO_VALUE, Value
from linfuse.graph._program import Partition, Program


@dataclass(frozen=True)
class _Branch:
    """With `_Call`, the fields that the op `program_call` lists."""

    weight: int
    weight_transposed: int
    bias: int
    a: int
    a_transposed: int
    b: int
    b_transposed: int
    scale: float


@dataclass(frozen=True)
class _Call:
    is_layer: int
    x: int
    x_transposed: int
    gated: int
    activation: int
    residual: int
    scale_a: int
    scale_b: int
    norm_weight: int
    norm_eps: float


def can_rewrite(translation: Translation, partition: Partition) -> bool:
    """Not if it begins or ends within an FX node, as between the product and the sum of `addmm`."""
    return all(v.index in translation.results for v in (*partition.inputs, *partition.outputs))


def rewrite(graph: fx.Graph, translation: Translation, program: Program) -> None:
    rewriter = _Rewriter(graph, translation, program.device)
    for index, partition in enumerate(program.partitions):
        if not can_rewrite(translation, partition):
            continue
        fields, eps, flat, scales = _native.ops.program_call(program._handle, index)
        width = len(flat) // len(scales)
        rows = ([*flat[i * width : (i + 1) * width], scale] for i, scale in enumerate(scales))
        call = _Call(*[*fields, eps])
        rewriter.replace(partition.outputs, call, [_Branch(*row) for row in rows])
    replaceable = {*translation.translated, *translation.norm_steps}
    for node in reversed(graph.nodes):
        if node in replaceable and not node.users:
            graph.erase_node(node)
    graph.lint()


class _Rewriter:
    def __init__(self, graph: fx.Graph, translation: Translation, device: torch.device) -> None:
        self._graph = graph
        self._nodes = dict(translation.nodes)
        self._numbers = translation.numbers
        self._device = device

    def replace(self, outputs: tuple[Value, ...], call: _Call, branches: list[_Branch]) -> None:
        with self._graph.inserting_before(self._nodes[outputs[0].index]):
            if call.is_layer:
                results = self._split(self._layer(call, branches, outputs[0].dtype), branches, call)
            else:
                results = [self._matmul(call, branches[0], outputs[0].dtype)]
        for output, result in zip(outputs, results, strict=True):
            self._nodes[output.index].replace_all_uses_with(result)
            self._nodes[output.index] = result

    def _layer(self, call: _Call, branches: list[_Branch], dtype: torch.dtype) -> fx.Node:
        adapted = {i: branch for i, branch in enumerate(branches) if branch.a != NO_VALUE}
        return self._call(
            _native.ops.adapted_linear.default,
            self._node(call.x),
            [self._node(branch.weight) for branch in branches],
            GATES["stacked" if call.gated else None],
            self._biases(branches),
            call.activation,
            list(adapted),
            [self._node(branch.a, not branch.a_transposed) for branch in adapted.values()],
            [self._node(branch.b, not branch.b_transposed) for branch in adapted.values()],
            [branch.scale for branch in adapted.values()],
            self._node(call.residual),
            self._node(call.norm_weight),
            call.norm_eps,
            dtype,
        )

    def _biases(self, branches: list[_Branch]) -> fx.Node | None:
        if all(branch.bias == NO_VALUE for branch in branches):
            return None
        parts = [
            self._method("new_zeros", self._node(branch.weight), [self._width(branch)])
            if branch.bias == NO_VALUE
            else self._method("flatten", self._node(branch.bias))
            for branch in branches
        ]
        return parts[0] if len(parts) == 1 else self._call(torch.cat, parts)

    def _split(self, whole: fx.Node, branches: list[_Branch], call: _Call) -> list[fx.Node]:
        if call.gated or len(branches) == 1:
            return [whole]
        parts = self._method("split", whole, [self._width(branch) for branch in branches], -1)
        # Later views may count on the strides and on an offset of 0, which `contiguous` would not
        # give one token's parts. Inductor folds most of these copies away.
        layout: dict[str, Any] = {"memory_format": torch.contiguous_format}
        return [
            self._graph.call_method("clone", (self._call(operator.getitem, parts, index),), layout)
            for index in range(len(branches))
        ]

    def _matmul(self, call: _Call, branch: _Branch, dtype: torch.dtype) -> fx.Node:
        return self._call(
            _native.ops.matmul.default,
            self._node(call.x, call.x_transposed),
            self._node(branch.weight, branch.weight_transposed),
            self._biases([branch]),
            call.activation,
            self._scale(call.scale_a),
            self._scale(call.scale_b, as_row=True),
            *(False, False, None, dtype),
        )

    def _scale(self, value: int, as_row: bool = False) -> fx.Node | None:
        if value in self._numbers:
            options: dict[str, Any] = {"dtype": torch.float32, "device": self._device}
            return self._graph.call_function(torch.full, ((), self._numbers[value]), options)
        if value == NO_VALUE:
            return None
        scale = self._method("float", self._node(value))
        return self._call(torch.atleast_2d, scale) if as_row else scale

    def _width(self, branch: _Branch) -> fx.Node:
        return self._method("size", self._node(branch.weight), 0)

    def _node(self, value: int, transposed: int = False) -> fx.Node | None:
        if value == NO_VALUE:
            return None
        return self._method("t", self._nodes[value]) if transposed else self._nodes[value]

    def _call(self, target: Any, *arguments: Any) -> fx.Node:
        return self._graph.call_function(target, arguments)

    def _method(self, name: str, *arguments: Any) -> fx.Node:
        return self._graph.call_method(name, arguments)
