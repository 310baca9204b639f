"""A small typed graph of the operations around linear layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from linfuse import _native
from linfuse._native import ACTIVATIONS, DTYPES, check_integer, check_tensor, enum_value
from linfuse._owner import Owner

Shape = Sequence[int | str]
OpaqueFunction = Callable[..., torch.Tensor]

NO_VALUE = -1
_ACTIVATIONS = {name: number for name, number in ACTIVATIONS.items() if name is not None}


@dataclass(frozen=True)
class Value:
    """A node of a graph, and its one result."""

    graph: "Graph" = field(repr=False)
    index: int

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[int(_native.ops.graph_type(self.graph._handle, self.index)[0])]

    @property
    def shape(self) -> tuple[int | str, ...]:
        _, sizes, symbols = _native.ops.graph_type(self.graph._handle, self.index)
        return tuple(symbol or size for size, symbol in zip(sizes, symbols, strict=True))

    def __repr__(self) -> str:
        return f"%{self.index}"


class Graph(Owner):
    """Each method adds a node and infers its type, or raises and adds nothing.

    An axis is a size, or the name of one that the inputs of each run give. Build a graph on one
    thread.
    """

    def __init__(self) -> None:
        self._own(_native.ops.graph_create(), _native.ops.graph_destroy)
        self._functions: list[tuple[str, OpaqueFunction]] = []

    def input(self, name: str, shape: Shape, dtype: torch.dtype) -> Value:
        _check_name("input", name)
        return self._add(_native.ops.graph_input, name, *_type("input", shape, dtype))

    def constant(self, data: torch.Tensor | float) -> Value:
        """A tensor is not copied, and must not change afterwards. A number has no axes."""
        if isinstance(data, int | float):
            return self._add(_native.ops.graph_scalar, float(data))
        tensor = check_tensor("Graph.constant", "data", data)
        return self._add(_native.ops.graph_constant, tensor.detach())

    def matmul(self, a: Value, b: Value, dtype: torch.dtype | None = None) -> Value:
        """As `linfuse.matmul`, with the same default for the result's dtype."""
        return self._apply("matmul", [a, b], dtype=dtype)

    def transpose(self, x: Value, first: int = -2, second: int = -1) -> Value:
        return self._apply("transpose", [x], first, second)

    def add(self, a: Value, b: Value) -> Value:
        """Broadcasts and promotes as PyTorch does. A symbolic axis matches only itself and 1."""
        return self._apply("add", [a, b])

    def multiply(self, a: Value, b: Value) -> Value:
        return self._apply("multiply", [a, b])

    def activation(self, x: Value, activation: str) -> Value:
        """One of "relu", "silu", "gelu" (erf) and "gelu_tanh"."""
        number = enum_value("Graph.activation", "activation", activation, _ACTIVATIONS)
        return self._apply("activation", [x], number)

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        return self._apply("cast", [x], dtype=dtype)

    def dequantize(
        self,
        x: Value,
        scale: Value,
        zero: Value | None = None,
        *,
        axis: int = -1,
        dtype: torch.dtype = torch.float32,
    ) -> Value:
        """(x - zero) * scale. Each has no axes, or one as long as x's `axis`."""
        zero_index = NO_VALUE if zero is None else self._index("dequantize", zero)
        return self._apply("dequantize", [x, scale], zero_index, axis, dtype=dtype)

    def rms_norm(self, x: Value, weight: Value, eps: float = 1e-6) -> Value:
        """x * weight / sqrt(mean(x * x) + eps) along the last axis, in x's dtype."""
        if not isinstance(eps, float | int):
            raise TypeError(f"Graph.rms_norm: eps is {eps!r}, expected a number")
        indices = [self._index("rms_norm", value) for value in (x, weight)]
        return self._add(_native.ops.graph_rms_norm, *indices, float(eps))

    def opaque(
        self,
        name: str,
        operands: Sequence[Value],
        shape: Shape,
        dtype: torch.dtype,
        function: OpaqueFunction | None = None,
        *,
        has_effects: bool = False,
    ) -> Value:
        """Any other operation.

        Args:
            function: takes a tensor for each operand and returns the result. It must neither write
                to those tensors nor keep them, nor use the `Executor` that calls it.
            has_effects: keeps the node even if it is unused, and lets no work move across it.
        """
        _check_name("opaque", name)
        if function is not None and not callable(function):
            raise TypeError(f"Graph.opaque: function is {function!r}, expected a callable")
        indices = [self._index("opaque", operand) for operand in operands]
        number = -1 if function is None else len(self._functions)
        kind = _type("opaque", shape, dtype)
        value = self._add(_native.ops.graph_opaque, name, indices, *kind, number, bool(has_effects))
        if function is not None:
            self._functions.append((name, function))
        return value

    def output(self, *values: Value) -> None:
        """Appends to the results."""
        for index in [self._index("output", value) for value in values]:
            _native.ops.graph_output(self._handle, index)

    def graphviz(self) -> str:
        return str(_native.ops.graph_text(self._handle, True))

    def __str__(self) -> str:
        return str(_native.ops.graph_text(self._handle, False))

    def _add(self, op: Callable[..., int], *arguments: object) -> Value:
        return Value(self, _native.call(op, self._handle, *arguments))

    def _apply(
        self, method: str, values: list[Value], *numbers: int, dtype: torch.dtype | None = None
    ) -> Value:
        if dtype is not None:
            _check_dtype(method, dtype)
        indices = [self._index(method, value) for value in values]
        # Only an axis comes unchecked from the caller.
        indices += [check_integer(f"Graph.{method}", "an axis", number) for number in numbers]
        return self._add(_native.ops.graph_apply, method, indices, dtype)

    def _index(self, method: str, value: object) -> int:
        if not isinstance(value, Value):
            raise TypeError(f"Graph.{method}: got a {type(value).__name__}, expected a Value")
        if value.graph is not self:
            raise ValueError(f"Graph.{method}: {value} is of another graph, expected one of this")
        return value.index


def _check_name(method: str, name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"Graph.{method}: name is {name!r}, expected a string")


def _check_dtype(method: str, dtype: object) -> None:
    if dtype not in DTYPES:
        raise ValueError(f"Graph.{method}: dtype is {dtype!r}, expected one of {DTYPES}")


def _type(
    method: str, shape: Shape, dtype: torch.dtype
) -> tuple[torch.dtype, list[int], list[str]]:
    _check_dtype(method, dtype)
    is_sequence = isinstance(shape, Sequence) and not isinstance(shape, str)
    if not is_sequence or not all(isinstance(a, int | str) and a != "" for a in shape):
        raise TypeError(f"Graph.{method}: shape is {shape!r}, expected sizes and names of sizes")
    sizes = [axis if isinstance(axis, int) else -1 for axis in shape]
    return dtype, sizes, [axis if isinstance(axis, str) else "" for axis in shape]
