"""The pools of an expert layer, and this rank's share of an adapter in them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import linfuse
from linfuse.integrations.vllm._adapters import set_adapter
from linfuse.integrations.vllm._experts import gate_of, projections_of
from linfuse.integrations.vllm._experts_call import ExpertsCall


def expert_pools(layer: Any, slices: int, slots: int, rank: int) -> list[linfuse.AdapterPool]:
    """`slices` is 2 if gate and up have an A each, and 1 if they share it."""
    options = {"slots": slots, "experts": layer.local_num_experts, "reserve": True}
    options |= {"dtype": layer.params_dtype, "device": next(layer.parameters()).device}
    up, down = projections_of(layer)
    hidden, width = up.input_size, down.input_size
    if gate_of(layer) == "stacked" and slices == 2:
        first = linfuse.AdapterPool(hidden, [width, width], max_rank=rank, **options)
    else:
        first = linfuse.AdapterPool(hidden, 2 * width, max_rank=slices * rank, **options)
    return [first, linfuse.AdapterPool(width, hidden, max_rank=rank, **options)]


def set_expert_adapter(
    call: ExpertsCall, slot: int, a: Sequence[Tensor], b: Sequence[Tensor]
) -> None:
    """The factors are of this rank's experts, whole: gate, down and up, or gate_up and down."""
    (up, down), config = call.pools, call.layer().moe_config
    first, is_split = config.tp_rank * down.k, config.tp_size > 1
    own = slice(first, first + down.k) if is_split else slice(None)
    if len(a) == 3:
        up_a, up_b = [a[0], a[2]], [b[0][:, own], b[2][:, own]]
        if call.gate == "interleaved":
            up_a, up_b = _as_one_slice(up_a, up_b)
    elif call.gate == "interleaved":
        up_a, up_b = [a[0]], [b[0].unflatten(1, (-1, 2))[:, own].flatten(1, 2)]
    else:
        up_a, up_b = [a[0]], [b[0].unflatten(1, (2, -1))[:, :, own].flatten(1, 2)]
    set_adapter(up, slot, up_a, up_b)
    set_adapter(down, slot, [a[1][..., own]], [b[1]])


def _as_one_slice(a: list[Tensor], b: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """A slice is a run of rows, so an interleaved gate and up become one, with both their ranks."""
    gate_rank, up_rank = (each.shape[-1] for each in b)
    pad = torch.nn.functional.pad
    rows = torch.stack([pad(b[0], (0, up_rank)), pad(b[1], (gate_rank, 0))], 2)
    return [torch.cat(a, 1)], [rows.flatten(1, 2)]
