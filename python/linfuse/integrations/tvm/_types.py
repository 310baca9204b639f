"""Questions about the types and shapes of Relax tensors."""

from typing import Any

from tvm import relax
from tvm.sym import Analyzer

FLOATS = ("float32", "float16", "bfloat16")
FP8 = ("float8_e4m3fn", "float8_e5m2")
MAX_AXES = 8

Shape = list[Any]  # of integers and symbolic expressions


def is_usable(value: relax.Expr) -> bool:
    """Whether it is a tensor of known type and shape, which linfuse can reach."""
    kind = value.ty
    return (
        isinstance(kind, relax.TensorType)
        and kind.dtype is not None
        and isinstance(kind.shape, relax.ShapeExpr)
        and kind.ndim <= MAX_AXES
        and (kind.vdevice is None or kind.vdevice.target.kind.name in ("llvm", "c", "cuda"))
    )


def dtype_of(value: relax.Expr) -> str:
    return str(value.ty.dtype)


def shape_of(value: relax.Expr) -> Shape:
    return list(value.ty.shape.values)


def all_ones(sizes: Shape) -> bool:
    return all(Analyzer().can_prove_equal(size, 1) for size in sizes)


def same_but_for_leading_ones(first: Shape, second: Shape) -> bool:
    axes = max(len(first), len(second))
    first, second = ([1] * (axes - len(shape)) + shape for shape in (first, second))
    return all(map(Analyzer().can_prove_equal, first, second))
