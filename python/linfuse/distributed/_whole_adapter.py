"""Checking a whole adapter before it is split, so that every rank refuses it or none does."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from linfuse._native import check_tensor
from linfuse._slices import SliceFactors


def checked_slices(
    operation: str, k: int, widths: Sequence[int], dtype: torch.dtype, given: Mapping[str, Any]
) -> list[SliceFactors | None]:
    """`given` has the arguments of `AdapterPool.load`, by name."""

    def per_slice(name: str) -> Sequence[Any]:
        value = given[name]
        if not isinstance(value, Sequence):
            value = [value] * (len(widths) if value is None or name == "scale" else 1)
        if len(value) != len(widths):
            raise ValueError(
                f"{operation}: {name} has {len(value)} entries, expected one for each of the "
                f"layer's {len(widths)} slices"
            )
        return list(value)

    def check(name: str, value: Any, shape: list[int], kept_in: torch.dtype) -> None:
        tensor = check_tensor(operation, name, value)
        if list(tensor.shape) != shape or not tensor.is_floating_point():
            raise ValueError(
                f"{operation}: {name} is {tensor.dtype} {list(tensor.shape)}, expected a "
                f"floating-point {shape}, as for the whole layer"
            )
        if not tensor.to(kept_in).isfinite().all():
            raise ValueError(f"{operation}: {name} has a value that is not finite in {kept_in}")

    slices: list[SliceFactors | None] = []
    arguments = zip(widths, *map(per_slice, ("a", "b", "scale", "gain", "bias")), strict=True)
    for index, (width, a, b, scale, gain, bias) in enumerate(arguments):
        if all(value is None for value in (a, b, gain, bias)):
            slices.append(None)
            continue
        rank = list(check_tensor(operation, f"a[{index}]", a).shape[:1])
        check(f"a[{index}]", a, [*rank, k], dtype)
        check(f"b[{index}]", b, [width, *rank], dtype)
        for name, vector in ("gain", gain), ("bias", bias):
            if vector is not None:
                check(f"{name}[{index}]", vector, [width], torch.float32)
        if not isinstance(scale, numbers.Real | torch.Tensor):
            raise TypeError(f"{operation}: scale is {scale!r}, expected a number")
        slices.append(SliceFactors(a, b, float(scale), gain, bias))
    return slices
