"""Some rows or columns of a weight of any format, as a weight of their own with the same values."""

from __future__ import annotations

import math
from typing import Any

import torch

from linfuse._formats import FORMATS
from linfuse.weight import Weight, pack, pack_quantized

_GLOBAL_SCALES = "global_scale", "global_divisor"
_SMALLEST_GROUP = 32
_SCALE_BITS = 32  # a scale and a zero point, or a scale in fp32


def take_rows(weight: Weight, rows: torch.Tensor, device: torch.device) -> Weight:
    contents = weight._contents(weight.device)
    for name in contents.keys() & {"weight", "codes", "scales", "zeros", *_GLOBAL_SCALES}:
        if contents[name] is not None:
            contents[name] = contents[name][rows]
    return _packed(contents, device)


def column_step(weight: Weight) -> int:
    """Columns must start at a multiple of this, as MXFP4's and NVFP4's groups can't be cut."""
    info = FORMATS[weight.format]
    return info.group_size if info.group_size and info.scale_dtype else 1


def take_columns(weight: Weight, columns: range, device: torch.device) -> Weight:
    """The result has no gate, since that applies to the sum over all columns."""
    contents: dict[str, Any] = weight._contents(weight.device) | {"gate": None}
    name = "weight" if weight.format == "dense" else "codes"
    # A copy even of all columns, as a view would keep the whole alive.
    contents[name] = contents[name][:, columns.start : columns.stop].clone()
    if weight.group_size is not None:
        size, g_idx, parents = _regroup(weight, weight.group_size, columns)
        contents |= {"group_size": size, "g_idx": g_idx}
        if size != weight.group_size or g_idx is not None:
            contents["activations"] = None  # no rank sees the whole of a group of x that is cut
        for name in "scales", "zeros":
            if contents[name] is not None:
                contents[name] = contents[name][:, parents]
    return _packed(contents, device)


def _regroup(
    weight: Weight, size: int, columns: range
) -> tuple[int, torch.Tensor | None, torch.Tensor]:
    """The group size and g_idx of the columns, and the whole's group for each of their groups.

    A cut leaves groups part full, and each is stored full, so they are divided into smaller ones.
    """
    inputs = torch.arange(columns.start, columns.stop, device="cpu")
    if FORMATS[weight.format].scale_dtype:
        return size, None, inputs[::size] // size
    g_idx = weight.g_idx
    if g_idx is None and (smaller := math.gcd(size, columns.start)) % _SMALLEST_GROUP == 0:
        return smaller, None, inputs[::smaller] // size

    groups = inputs // size if g_idx is None else g_idx.cpu()[inputs].long()
    members = torch.bincount(groups)
    bits = FORMATS[weight.format].bits

    def pieces(each: int) -> torch.Tensor:
        return (members + each - 1) // each

    sizes = range(_SMALLEST_GROUP, int(members.max()) + _SMALLEST_GROUP, _SMALLEST_GROUP)
    best = min(sizes, key=lambda each: int(pieces(each).sum()) * (each * bits + _SCALE_BITS))
    in_order, order = groups.sort(stable=True)
    place_in_group = torch.arange(len(groups), device="cpu") - _starts(members)[in_order]
    new_groups = torch.empty_like(groups)
    new_groups[order] = _starts(pieces(best))[in_order] + place_in_group // best
    return best, new_groups, torch.repeat_interleave(pieces(best))


def _starts(counts: torch.Tensor) -> torch.Tensor:
    return counts.cumsum(0) - counts


def _packed(contents: dict[str, Any], device: torch.device) -> Weight:
    if "weight" in contents:
        return pack(**contents, device=device)
    return pack_quantized(**contents, device=device)
