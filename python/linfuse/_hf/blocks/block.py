"""The `forward` of a fused block. It gives way to Transformers' wherever that might differ."""

from __future__ import annotations

from typing import Any

import torch

from linfuse._hf.blocks.attention import Shared, attend, can_attend
from linfuse._hf.blocks.calls import run_layer, run_norm
from linfuse._hf.blocks.untouched import has_users_hooks, stock_class, untouched_class
from linfuse._hf.families import BLOCKS, Block, Family
from linfuse._hf.layers import GatedMLP
from linfuse._hf.model_class import Forward, extend_class
from linfuse._hf.routing import running
from linfuse._torch_private import global_forward_hooks, hook_tables, submodules


class _FusedBlock(torch.nn.Module):
    _batch_invariant: bool


def fuse_norms_and_residuals(model: torch.nn.Module, batch_invariant: bool) -> None:
    """In place. No submodule or tensor moves, so names and `state_dict` stay as they are."""
    blocks: list[Any] = [each for each in model.modules() if type(each).__name__ in BLOCKS]
    for block in blocks:
        block._batch_invariant = batch_invariant
        extend_class(block, _FusedBlock, _fusing_forward)


def _fusing_forward(original: Any) -> Forward:
    family, layout = BLOCKS[original.__name__]

    def forward(self: _FusedBlock, *args: Any, **kwargs: Any) -> Any:
        if not (
            len(args) == 1
            and "attention_mask" in kwargs
            and "position_embeddings" in kwargs
            and stock_class(original, original.forward)
            and _is_untouched(self, family, layout, args[0])
        ):
            if shared := _shared_with(self):
                shared.clear()  # whatever was put into its attention may write to the mask
            return original.forward(self, *args, **kwargs)
        return _mlp_half(self, layout, _attention_half(self, family, layout, args[0], kwargs))

    return forward


def _is_untouched(block: _FusedBlock, family: Family, layout: Block, x: torch.Tensor) -> bool:
    children = submodules(block)
    for name in layout.dropouts:
        if untouched_class(children[name]) != torch.nn.Dropout.__name__:
            return False
    return (
        # SDPA gives no attention weights to record, and any other kind runs the module.
        untouched_class(children["self_attn"], may_be_recorded=True) == family.attention_class
        and not any(global_forward_hooks())
        and not torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")
    )


def _attention_half(
    block: _FusedBlock, family: Family, layout: Block, x: torch.Tensor, keywords: dict[str, Any]
) -> torch.Tensor:
    children = submodules(block)
    module, kind = children["self_attn"], family.attention
    before, after = layout.attention_norms
    norm = before and children[before]
    shared = _shared_with(block)
    if kind is None or not can_attend(module, kind, keywords, shared):
        y, _ = module(hidden_states=run_norm(norm, x), **keywords)
        return _added(block, layout, x, y, after)
    y = attend(module, kind, x, norm, keywords, shared, block._batch_invariant)
    return _projected(block, layout, x, submodules(module)["o_proj"], y, after)


def _mlp_half(block: _FusedBlock, layout: Block, x: torch.Tensor) -> torch.Tensor:
    children = submodules(block)
    mlp = children["mlp"]
    before, after = layout.mlp_norms
    norm = before and children[before]
    if untouched_class(mlp) != GatedMLP.__name__:
        return _added(block, layout, x, mlp(run_norm(norm, x)), after)
    layers = submodules(mlp)
    y = run_layer(layers["gate_up_proj"], x, norm)
    return _projected(block, layout, x, layers["down_proj"], y, after)


def _projected(
    block: _FusedBlock,
    layout: Block,
    x: torch.Tensor,
    layer: Any,
    y: torch.Tensor,
    norm: str | None,
) -> torch.Tensor:
    if norm is None and layout.multiplier is None:
        return run_layer(layer, y, residual=x)
    return _added(block, layout, x, run_layer(layer, y), norm)


def _added(
    block: _FusedBlock, layout: Block, x: torch.Tensor, y: torch.Tensor, norm: str | None
) -> torch.Tensor:
    y = run_norm(norm and submodules(block)[norm], y)
    return torch.add(x, y, alpha=getattr(block, layout.multiplier) if layout.multiplier else 1)


def _shared_with(block: _FusedBlock) -> Shared | None:
    forward_pass = running.get()
    if forward_pass is None or forward_pass.shared is None:
        return None
    if any(hook_tables(block)) and has_users_hooks(block):
        forward_pass.shared = None  # they may write to the mask, the angles or the config
    return forward_pass.shared
