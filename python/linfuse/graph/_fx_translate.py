"""Dynamo's FX graph as a linfuse graph. What has no translation becomes an opaque node."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_float

from linfuse.graph import _fx_nodes
from linfuse.graph._fx_nodes import arguments_of, example, float_tensor, operation_of, shape_of
from linfuse.graph._fx_norms import Norm, norm_ending_at
from linfuse.graph._graph import Graph, Value

# What each product calls its input, its weight and its bias.
_PARAMETERS = {
    "linear": ("input", "weight", "bias"),
    "matmul": ("input", "other", ""),
    "mm": ("input", "mat2", ""),
    "addmm": ("mat1", "mat2", "input"),
}
PRODUCTS = (*_PARAMETERS, "bmm", "baddbmm")
NEEDS_GRADIENTS = "gradients are tracked; call it under torch.no_grad()"


class _NotTranslated(Exception):
    """With the reason."""


class Translation:
    """
    Attributes:
        nodes: for each value, the FX node that made it.
        results: the values that are the whole of such a node, not a step within it.
        numbers: the values that stand for Python numbers.
        translated: the FX nodes that are not opaque.
        norm_steps: those within a translated RMSNorm.
        skipped: why products stayed opaque.
    """

    def __init__(self, source: fx.Graph, device: torch.device) -> None:
        self.graph = Graph()
        self.nodes: dict[int, fx.Node] = {}
        self.results: set[int] = set()
        self.numbers: dict[int, float] = {}
        self.translated: list[fx.Node] = []
        self.norm_steps: set[fx.Node] = set()
        self.skipped: dict[fx.Node, str] = {}
        self._device = device
        self._values: dict[fx.Node, Value] = {}
        self._products: set[Value] = set()
        self._low_rank: set[Value] = set()
        self._fresh: set[fx.Node] = set()
        self._last_effect: fx.Node | None = None
        self._reshaped = _fx_nodes.reshaped_in_place(source)
        self._has_tangents = _fx_nodes.has_tangents(source)
        for node in source.nodes:
            self._add(node)

    def _add(self, node: fx.Node) -> None:
        operands = [self._values[n] for n in node.all_input_nodes]
        if node.op == "output":
            # A graph that only has effects returns nothing.
            self.graph.output(*operands or [self.graph.constant(0)])
            return
        first = len(self.nodes)
        tensor = float_tensor(node)
        kind = ((), torch.int8) if tensor is None else (shape_of(tensor), tensor.dtype)
        if node.op == "placeholder":
            value = self.graph.input(node.name, *kind)
        else:
            try:
                value = self._translate(node)
                self.translated.append(node)
            except _NotTranslated as reason:
                if operation_of(node) in PRODUCTS:
                    self.skipped[node] = str(reason)
                elif _fx_nodes.runs_unread_products(node):
                    self.skipped[node] = "products within this operation are not looked for"
                effects = _fx_nodes.has_effects(node)
                value = self.graph.opaque(node.name, operands, *kind, has_effects=effects)
        if node.op != "placeholder" and _fx_nodes.has_effects(node):
            self._last_effect = node
        self._values[node] = value
        self.results.add(value.index)
        self.nodes.update(dict.fromkeys(range(first, value.index + 1), node))

    def _translate(self, node: fx.Node) -> Value:
        name = operation_of(node)
        norm = self._norm_at(node)
        rule = self._rule_for(name.rstrip("_")) if norm is None else partial(self._norm, norm)
        result = self._tensor(node)
        if result.requires_grad or self._has_tangents:
            raise _NotTranslated(NEEDS_GRADIENTS)
        # A write to a result that nothing else can see is as good as a new tensor.
        target: Any = node.args[0] if node.args else None
        if _fx_nodes.has_effects(node) and not (target in self._fresh and len(target.users) == 1):
            raise _NotTranslated("it writes in place")
        known = len(self.nodes)
        try:
            value = rule(node)
        except ValueError as error:
            raise _NotTranslated(str(error)) from None
        if value.shape != shape_of(result):
            raise _NotTranslated("its sizes are not known to match")
        if value.index >= known and name not in ("t", "T", "mT", "transpose"):
            # A fused result is contiguous, and later views may count on the strides.
            if not _fx_nodes.is_contiguous(result):
                raise _NotTranslated("its result is not contiguous")
            self._fresh.add(node)
        return value if value.dtype == result.dtype else self.graph.cast(value, result.dtype)

    def _rule_for(self, name: str) -> Callable[[fx.Node], Value]:
        for names, rule in (
            (PRODUCTS, self._product),
            (("t", "T", "mT", "transpose"), self._transpose),
            (("add", "mul"), self._elementwise),
            (("relu", "silu", "gelu"), self._activation),
            (_fx_nodes.CASTS, self._cast),
            (("dropout",), self._dropout),
        ):
            if name in names:
                return rule
        raise _NotTranslated

    def _tensor(self, node: object) -> torch.Tensor:
        tensor = float_tensor(node)
        if tensor is None or tensor.device != self._device:
            raise _NotTranslated(f"{node} is not a plain floating tensor on {self._device}")
        if id(tensor) in self._reshaped:
            raise _NotTranslated(f"{node} is reshaped in place")
        return tensor

    def _value(self, node: Any) -> Value:
        self._tensor(node)
        return self._values[node]

    def _arguments(self, node: fx.Node, *names: str) -> dict[str, Any]:
        arguments = arguments_of(node, *names)
        if arguments is None or names[0] not in arguments:
            raise _NotTranslated(f"it has other arguments than {', '.join(names)}")
        return arguments

    def _product(self, node: fx.Node) -> Value:
        name = operation_of(node)
        if name not in _PARAMETERS:
            raise _NotTranslated("a batch of products is not a linear layer")
        x_name, weight_name, bias_name = _PARAMETERS[name]
        order = (bias_name, x_name, weight_name) if name == "addmm" else _PARAMETERS[name]
        arguments = self._arguments(node, *filter(None, order))
        x, weight = self._value(arguments.get(x_name)), self._value(arguments.get(weight_name))
        if len(weight.shape) == 1:
            raise _NotTranslated("a product with a vector is not a linear layer")
        if len(weight.shape) != 2:
            raise _NotTranslated("a batch of products is not a linear layer")
        if x.dtype != example(node).dtype or weight.dtype != x.dtype:
            raise _NotTranslated("autocast changes the type of its operands")
        product = self.graph.matmul(x, self.graph.transpose(weight) if name == "linear" else weight)
        self._products.add(product)
        if x in self._products:
            self._low_rank.add(product)
        bias = arguments.get(bias_name)
        return product if bias is None else self.graph.add(product, self._value(bias))

    def _transpose(self, node: fx.Node) -> Value:
        x = self._value(node.args[0] if node.args else None)
        axes = node.args[1:] if operation_of(node) == "transpose" else (0, 1)
        if len(x.shape) != 2 or axes not in ((0, 1), (1, 0), (-1, -2), (-2, -1)):
            raise _NotTranslated
        return self.graph.transpose(x)

    def _elementwise(self, node: fx.Node) -> Value:
        arguments = self._arguments(node, "input", "other")
        a, b = arguments["input"], arguments["other"]
        if operation_of(node).startswith("add"):
            return self.graph.add(self._value(a), self._value(b))
        if float_tensor(a) is None:
            a, b = b, a
        if float_tensor(b) is not None:
            return self.graph.multiply(self._value(a), self._value(b))
        scale = self._scale_of(self._value(a), example(b) if isinstance(b, fx.Node) else b)
        constant = self.graph.constant(scale)
        self.numbers[constant.index] = scale
        return self.graph.multiply(self._value(a), constant)

    def _scale_of(self, product: Value, number: Any) -> float:
        is_scale = type(number) in (int, float) and abs(number) <= torch.finfo(torch.float32).max
        if product in self._products and is_scale:
            return float(number)
        # With dynamic shapes a module's floats are symbols too. Only an adapter's is worth a guard.
        if product in self._low_rank and _is_symbol(number):
            return guard_float(number)
        raise _NotTranslated

    def _activation(self, node: fx.Node) -> Value:
        name = operation_of(node).rstrip("_")
        arguments = self._arguments(node, "input", "approximate" if name == "gelu" else "inplace")
        tanh = arguments.get("approximate") == "tanh"
        return self.graph.activation(self._value(arguments["input"]), name + "_tanh" * tanh)

    def _norm_at(self, node: fx.Node) -> Norm | None:
        norm = None if float_tensor(node) is None else norm_ending_at(node)
        if norm is None or (weight := float_tensor(norm.weight)) is None:
            return None
        # The norm reads x in the place of its last step.
        effect = self._last_effect
        is_whole = effect is None or all(step > effect for step in norm.steps)
        fits = shape_of(weight) == shape_of(example(norm.x))[-1:]
        return norm if is_whole and fits and example(norm.x).dtype == example(node).dtype else None

    def _norm(self, norm: Norm, _node: fx.Node) -> Value:
        eps = example(norm.eps) if isinstance(norm.eps, fx.Node) else norm.eps
        if _is_symbol(eps):
            eps = guard_float(eps)
        if type(eps) not in (int, float):
            raise _NotTranslated
        value = self.graph.rms_norm(self._value(norm.x), self._value(norm.weight), eps)
        self.norm_steps.update(norm.steps)
        return value

    def _cast(self, node: fx.Node) -> Value:
        x = self._value(node.args[0])
        if "copy" in node.kwargs or "memory_format" in node.kwargs or len(node.args) > 3:
            raise _NotTranslated
        dtype = example(node).dtype
        return x if x.dtype == dtype else self.graph.cast(x, dtype)

    def _dropout(self, node: fx.Node) -> Value:
        arguments = self._arguments(node, "input", "p", "training", "inplace")
        if arguments.get("training", True) is not False:
            raise _NotTranslated
        return self._value(arguments["input"])


def _is_symbol(number: Any) -> bool:
    """A guard leaves one as a plain number, still of the symbolic type."""
    is_float = isinstance(number, torch.SymFloat)
    return is_float and bool(number.node.expr.is_Atom and number.node.has_hint())
