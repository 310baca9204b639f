"""Splitting a converted model's attention heads and MLPs over the ranks of a process group."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from linfuse._hf.families import FAMILIES, family_of
from linfuse._hf.layers import Adaptable, OutputSlice, RoutedLinear
from linfuse._hf.routing import running_ids
from linfuse._pool import AdapterPool
from linfuse._serving.dora import squared_row_norms
from linfuse._slices import SliceFactors
from linfuse.distributed._layers import (
    ColumnParallelLinear,
    RowParallelLinear,
    _ParallelLinear,
)
from linfuse.weight import Weight, pack

_ROW_PARALLEL = ("o_proj", "down_proj")


class _ShardedLinear(_ParallelLinear, Adaptable):
    # On the host. A trained bias goes into the pool as its difference from this.
    whole_bias: torch.Tensor | None = None

    def forward(
        self,
        x: torch.Tensor,
        adapter_ids: torch.Tensor | None = None,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        ids = running_ids(self, x) if adapter_ids is None else adapter_ids
        output: torch.Tensor = super().forward(x, ids, residual)
        return output

    def shapes(self) -> dict[str, tuple[int, int]]:
        widths = zip(self.sources, self.widths, strict=True)
        return {source: (self.in_features, width) for source, width in widths}

    def base_weight(self) -> Weight | torch.Tensor:
        return self.local.weight

    def base_bias(self, source: str) -> torch.Tensor | None:
        return self._part_for(source, self.whole_bias)

    def own_part(self, index: int, factors: SliceFactors) -> SliceFactors:
        return self._own_part(index, factors)

    def _own_squared_norms(self, slices: Sequence[SliceFactors | None]) -> torch.Tensor:
        return squared_row_norms(self.local.weight, self.pool.widths, self._own_parts(slices))


class ShardedColumns(_ShardedLinear, ColumnParallelLinear):
    def squared_norms(self, slices: Sequence[SliceFactors | None]) -> torch.Tensor:
        # Every rank gets them all, so that all refuse a bad adapter together.
        own = self._own_squared_norms(slices)
        squares = own.new_zeros(sum(self.widths))
        squares[self.rows] = own
        dist.all_reduce(squares, dist.ReduceOp.MAX, self.group)  # a sum would repeat shared heads
        return squares


class ShardedRows(_ShardedLinear, RowParallelLinear):
    def squared_norms(self, slices: Sequence[SliceFactors | None]) -> torch.Tensor:
        squares = self._own_squared_norms(slices)
        dist.all_reduce(squares, group=self.group)
        return squares


def check_group(group: object) -> None:
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"load_model: tp_group is {group!r}, expected a process group that has this process"
        )


def check_shardable(config: Any, ranks: int) -> None:
    if not family_of(config.model_type).shards:
        expected = ", ".join(name for name, family in FAMILIES.items() if family.shards)
        raise ValueError(f"a {config.model_type} model can't be sharded, expected {expected}")
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if heads % ranks or (kv_heads % ranks and ranks % kv_heads):
        raise ValueError(
            f"{heads} query heads and {kv_heads} key-value heads can't be sharded over {ranks} "
            "ranks, which must divide the first, and divide the second or be a multiple of it"
        )


def shard_model(model: Any, group: dist.ProcessGroup, device: torch.device) -> list[Adaptable]:
    """Keeps this rank's part of a model from `convert_model`, and moves that to `device`.

    Embedding, norms and head stay whole on every rank. Returns the layers for `attach_adapters`.
    """
    heads = model.config.num_attention_heads // group.size()
    kv_heads = max(1, model.config.num_key_value_heads // group.size())
    for block in model.get_decoder().layers:
        attention = block.self_attn
        _shard_children(attention, attention.head_dim, group, device)
        _shard_children(block.mlp, None, group, device)
        attention.num_key_value_groups = heads // kv_heads
    _move_the_rest(model, device)
    model._process_group = group
    return [module for module in model.modules() if isinstance(module, Adaptable)]


def share_random_state(group: dist.ProcessGroup, device: torch.device) -> None:
    """Ranks that sampled different tokens would add up parts of different sequences."""
    on_gpu = device.type == "cuda"
    state = (torch.cuda.get_rng_state(device) if on_gpu else torch.get_rng_state()).to(device)
    dist.broadcast(state, group=group, group_src=0)
    if on_gpu:
        torch.cuda.set_rng_state(state.cpu(), device)
    else:
        torch.set_rng_state(state)


def check_ranks_agree(
    group: dist.ProcessGroup, device: torch.device, names: object, inputs: Mapping[str, Any]
) -> None:
    """Ranks with different tokens or adapters would add up parts of different results."""
    digest = hashlib.sha256(repr(list(names) if isinstance(names, tuple) else names).encode())
    for _, value in sorted(inputs.items()):
        if isinstance(value, torch.Tensor):
            digest.update(repr(value.shape).encode())
            # Embeddings may differ by rounding, and larger masks follow from these.
            if value.dim() <= 2 and not value.is_floating_point():
                digest.update(value.long().cpu().numpy().tobytes())
    own = torch.tensor(list(digest.digest()), dtype=torch.uint8, device=device)
    digests = [torch.empty_like(own) for _ in range(group.size())]
    dist.all_gather(digests, own, group)
    first, *others = torch.stack(digests).tolist()
    if differing := [rank for rank, each in enumerate(others, 1) if each != first]:
        raise RuntimeError(
            f"ranks {differing} of tp_group have other inputs or adapter_names than rank 0, "
            "expected every rank to make the same call and to choose the same tokens"
        )


def _shard_children(
    parent: torch.nn.Module, head_size: int | None, group: dist.ProcessGroup, device: torch.device
) -> None:
    for name, layer in list(parent.named_children()):
        if not isinstance(layer, RoutedLinear):
            continue
        weight = layer.weight
        sharded = (ShardedRows if name in _ROW_PARALLEL else ShardedColumns)(
            weight if isinstance(weight, Weight) else pack(weight, gate=layer.gate),
            layer.bias,
            activation=layer.activation,
            widths=layer.pool.widths,
            head_size=head_size,
            slots=layer.pool.slots,
            max_rank=layer.pool.max_rank,
            group=group,
            device=device,
            batch_invariant=layer.batch_invariant,
        )
        sharded.sources = layer.sources
        sharded.whole_bias = None if layer.bias is None else layer.bias.detach()
        parent.add_module(name, sharded)
        for index, source in enumerate(layer.sources):
            attribute = source.rpartition(".")[2]
            if isinstance(getattr(parent, attribute, None), OutputSlice):
                parent.add_module(attribute, OutputSlice(parent, index))


def _move_the_rest(model: torch.nn.Module, device: torch.device) -> None:
    whole = [module for module in model.modules() if isinstance(module, RoutedLinear)]
    for layer in whole:
        layer.adapters = None  # a layer refuses to move with its pool
    torch.nn.Module.to(model, device)
    for layer in whole:
        old = layer.pool
        layer.adapters = layer.pool = AdapterPool(
            old.k,
            old.widths,
            slots=old.slots,
            max_rank=old.max_rank,
            dtype=old.dtype,
            device=device,
        )
