"""What a node of Dynamo's FX graph is: its operation, its type, and whether it has effects."""

import inspect
import operator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from linfuse import _torch_private
from linfuse._native import FLOAT_DTYPES

CASTS = ("to", "type", "type_as", "float", "half", "bfloat16")
_PURE_MODULES = (
    *("torch", "torch.functional", "torch.nn.functional", "_operator", "builtins", "math"),
    *_torch_private.FUNCTION_MODULES,
)
_WRITING_OPERATORS = {
    *(getattr(operator, "i" + name) for name in ("add", "sub", "mul", "truediv", "floordiv")),
    *(getattr(operator, "i" + name) for name in ("mod", "pow", "matmul", "and", "or", "xor")),
    *(operator.ilshift, operator.irshift, operator.setitem, setattr),
}
_SYNONYMS = {"numpy_T": "T", "linalg_matmul": "matmul", "__matmul__": "matmul"}
_UNREAD_PRODUCTS = (
    *("einsum", "tensordot", "bilinear", "inner", "mv", "addmv", "addbmm", "linalg_multi_dot"),
    *("__rmatmul__", "multi_head_attention_forward"),
    *_torch_private.PRODUCT_FUNCTIONS,
)
_RESHAPING_METHODS = (
    *("t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_"),
    *("resize_", "resize_as_", "as_strided_", "set_"),
)


def example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def float_tensor(node: object) -> torch.Tensor | None:
    """The example of a node whose result is a plain tensor that linfuse can read."""
    value: Any = example(node) if isinstance(node, fx.Node) else None
    plain = (
        _torch_private.is_plain_fake(value)
        and value.layout == torch.strided
        and not value.is_nested
    )
    if plain and value.dtype in FLOAT_DTYPES and value.device.type in ("cpu", "cuda"):
        return value if value.ndim <= 8 else None
    return None


def shape_of(tensor: torch.Tensor) -> tuple[int | str, ...]:
    """Sizes that are known to be equal get one name. Nothing here adds a guard."""
    sizes: list[Any] = list(tensor.shape)
    known = [size if isinstance(size, int) else size.node.expr for size in sizes]
    return tuple(int(s) if isinstance(s, int) or s.is_number else str(s) for s in known)


def is_contiguous(tensor: torch.Tensor) -> bool:
    expected: Any = 1
    for size, stride in zip(tensor.shape[::-1], tensor.stride()[::-1], strict=True):
        if not (statically_known_true(size == 1) or statically_known_true(stride == expected)):
            return False
        expected = expected * size
    return True


def operation_of(node: fx.Node) -> str:
    """One name for a method, PyTorch's function and Python's operator; empty for anything else."""
    name = _name_of(node)
    return _SYNONYMS.get(name, name)


def _name_of(node: fx.Node) -> str:
    if node.op == "call_method":
        return str(node.target)
    if _torch_private.is_op(node.target):
        namespace, op, *_ = str(node.target).split(".")
        return op if namespace == "aten" else ""
    if node.op != "call_function" or getattr(node.target, "__module__", "") not in _PURE_MODULES:
        return ""
    if node.target is getattr:
        return str(node.args[1])
    name: str = getattr(node.target, "__name__", "")
    return name[1:] + "_" if node.target in (operator.iadd, operator.imul) else name


def arguments_of(node: fx.Node, *names: str) -> dict[str, Any] | None:
    """The arguments by name, if it has no others than these."""
    if len(node.args) > len(names) or not set(node.kwargs) <= set(names):
        return None
    return {**dict(zip(names, node.args, strict=False)), **node.kwargs}


def has_effects(node: fx.Node) -> bool:
    """Whether it may write to a tensor or change a mode. What is not known to be pure may."""
    if node.op == "get_attr":
        return False
    if (writes := _torch_private.declares_writes(node.target)) is not None:
        return writes
    name = operation_of(node)
    if not name or node.target in _WRITING_OPERATORS or "out" in node.kwargs:
        return True
    if name.endswith("_") and node.target not in (operator.and_, operator.or_, operator.not_):
        return True
    if "batch_norm" in name or "instance_norm" in name:  # their running statistics
        return True
    if not inspect.isfunction(node.target):
        return False
    given = inspect.signature(node.target).bind(*node.args, **node.kwargs).arguments
    return bool(given.get("inplace")) or given.get("max_norm") is not None


def reshaped_in_place(graph: fx.Graph) -> set[int]:
    """The `id` of each example that no longer has the shape that it had at its earlier nodes."""
    return {
        id(example(node))
        for node in graph.nodes
        if operation_of(node) in _RESHAPING_METHODS or "out" in node.kwargs
    }


def has_tangents(graph: fx.Graph) -> bool:
    """Whether forward-mode gradients may flow through it."""
    names = (getattr(node.target, "__name__", "") for node in graph.nodes)
    is_on = _torch_private.forward_ad_level() >= 0
    return is_on or any(name.endswith("_dual_level") for name in names)


def describe(node: fx.Node) -> str:
    modules = list(node.meta.get("nn_module_stack", {}).values())
    path = _torch_private.dotted_path(modules[-1][0]) if modules else ""
    owner = path.partition(".")[2]
    return f"{owner}:{node.name}" if owner else node.name


def runs_unread_products(node: fx.Node) -> bool:
    """Whether it may hold linear layers that have no translation."""
    holds_graphs = _torch_private.is_higher_order_op(node.target)
    return holds_graphs or operation_of(node) in _UNREAD_PRODUCTS
