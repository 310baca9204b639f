"""Reads a group of Relax operations as one call of linfuse, if it is one."""

import dataclasses
import itertools
from collections.abc import Mapping

from tvm import ir, relax

from linfuse.integrations.tvm._types import (
    FLOATS,
    FP8,
    Shape,
    all_ones,
    dtype_of,
    is_usable,
    same_but_for_leading_ones,
    shape_of,
)

ACTIVATIONS = {f"relax.nn.{name}": name for name in ("relu", "silu", "gelu", "gelu_tanh")}
SCALES = ("scale_a", "scale_b")
EXACT = ("int32", "int64")
# linfuse has no such result, but the low bits of an int32 one are the same.
WRAPPED = ("int8", "int16")

Group = Mapping[relax.Var, relax.Call]


@dataclasses.dataclass
class Product:
    """activation(scale_a * scale_b * (a @ b) + bias) + residual"""

    operands: dict[str, relax.Expr]
    a_axes: list[int] | None
    b_axes: list[int] | None
    shape: Shape  # of a @ b
    activation: str | None = None
    saturate: bool = False


def read_product(group: Group) -> Product | None:
    """Follows the group's one matmul through each later operation, which must all fit."""
    if not all(is_usable(value) for call in group.values() for value in (call, *call.args)):
        return None
    matmuls = [var for var, call in group.items() if call.op.name == "relax.matmul"]
    if len(matmuls) != 1:
        return None
    value = matmuls[0]
    product = _start(group[value], group)
    while product and (users := [var for var, call in group.items() if value in call.args]):
        call = group[users[0]]
        others = [argument for argument in call.args if not argument.same_as(value)]
        fits = (
            len(users) == 1
            and len(others) == len(call.args) - 1
            and _may_skip_rounding(product, dtype_of(value))
            and same_but_for_leading_ones(shape_of(call), product.shape)
            and _absorb(product, call, others, group)
        )
        if not fits:
            return None
        value = users[0]
    if product and any(operand in group for operand in product.operands.values()):
        return None
    return product


def _start(matmul: relax.Call, group: Group) -> Product | None:
    (a, a_axes), (b, b_axes) = (_as_stored(operand, group) for operand in matmul.args)
    inputs, result = {dtype_of(a), dtype_of(b)}, dtype_of(matmul)
    if inputs == {"int8"}:
        supported = result in (*FLOATS, *EXACT, *WRAPPED)
    else:
        alike = inputs <= {*FP8} or (len(inputs) == 1 and inputs <= {*FLOATS})
        supported = alike and result in (*FLOATS, *FP8)
    return Product({"a": a, "b": b}, a_axes, b_axes, shape_of(matmul)) if supported else None


def _as_stored(operand: relax.Expr, group: Group) -> tuple[relax.Expr, list[int] | None]:
    if operand not in group:
        return operand, None
    permute = group[operand]
    count, axes = permute.ty.ndim, permute.attrs.axes
    order = reversed(range(count)) if axes is None else axes
    return permute.args[0], [int(axis) % count for axis in order]


def _may_skip_rounding(product: Product, dtype: str) -> bool:
    """A rounding to fewer bits than the inputs have is what the program asked for, so it stays."""
    inputs = dtype_of(product.operands["a"])
    kept = ("float32", inputs) if inputs in FLOATS else (*FLOATS, *EXACT)
    return dtype in kept and not product.saturate


def _absorb(product: Product, call: relax.Call, others: list[relax.Expr], group: Group) -> bool:
    match call.op.name:
        case "relax.astype":
            return _absorb_cast(product, dtype_of(call))
        case "relax.dequantize":
            return _absorb_dequantize(product, call, *others)
        case "relax.multiply":
            factors = group[others[0]].args if others[0] in group else others
            return dtype_of(call) in FLOATS and all(_absorb_scale(product, f) for f in factors)
        case "relax.add":
            return _absorb_bias(product, *others) or _absorb_residual(product, *others)
        case name:
            return _absorb_activation(product, ACTIVATIONS[name], dtype_of(call))


def _is_past_bias(product: Product) -> bool:
    return product.activation is not None or "residual" in product.operands


def _absorb_cast(product: Product, dtype: str) -> bool:
    results = FLOATS if "residual" in product.operands else (*FLOATS, *FP8)
    # With a floating result, an integer bias would be added in fp32, and not exactly.
    bias = product.operands.get("bias")
    return dtype in results and (bias is None or dtype_of(bias) in FLOATS)


def _absorb_scale(product: Product, scale: relax.Expr) -> bool:
    if "bias" in product.operands or _is_past_bias(product) or dtype_of(scale) not in FLOATS:
        return False
    scales = [*(product.operands.pop(name) for name in SCALES if name in product.operands), scale]
    for names in itertools.permutations(SCALES, len(scales)):
        placed = dict(zip(names, scales, strict=True))
        if all(_is_scale_of(product, *each) for each in placed.items()):
            product.operands |= placed
            return True
    return False


def _is_scale_of(product: Product, name: str, scale: relax.Expr) -> bool:
    """a's scales may not vary along a row, nor b's down a column."""
    shape = shape_of(scale)
    if all_ones(shape):
        return True
    matrices = all(product.operands[operand].ty.ndim > 1 for operand in "ab")
    constant_axis = shape[-1:] if name == "scale_a" else shape[-2:-1]
    return matrices and len(shape) <= len(product.shape) and all_ones(constant_axis)


def _absorb_dequantize(
    product: Product, call: relax.Call, scale: relax.Expr, zero: relax.Expr
) -> bool:
    if not isinstance(zero, ir.GenericConst) or zero.value.numpy().any():
        return False
    along_columns = scale.ty.ndim == 1 and int(call.attrs.axis) in (-1, call.ty.ndim - 1)
    # TVM clips to the range of any type but fp32.
    product.saturate = dtype_of(call) != "float32"
    return (
        dtype_of(call) in FLOATS
        and (along_columns or all_ones(shape_of(scale)))
        and _absorb_scale(product, scale)
    )


def _absorb_bias(product: Product, bias: relax.Expr) -> bool:
    shape = shape_of(bias)
    fits = (
        "bias" not in product.operands
        and not _is_past_bias(product)
        and dtype_of(bias) in (*FLOATS, "int32")
        and all_ones(shape[:-1] if product.operands["b"].ty.ndim > 1 else shape)
    )
    if fits:
        product.operands["bias"] = bias
    return fits


def _absorb_activation(product: Product, activation: str, dtype: str) -> bool:
    if _is_past_bias(product) or (dtype not in FLOATS and activation != "relu"):
        return False
    product.activation = activation
    return True


def _absorb_residual(product: Product, residual: relax.Expr) -> bool:
    """Only `linear` adds one, so the product must be a layer: floating, with b stored [N, K]."""
    fits = (
        product.operands.keys() <= {"a", "b", "bias"}
        and dtype_of(product.operands["a"]) in FLOATS
        and (product.a_axes, product.b_axes) == (None, [1, 0])
        and same_but_for_leading_ones(shape_of(residual), product.shape)
    )
    if fits:
        product.operands["residual"] = residual
    return fits
