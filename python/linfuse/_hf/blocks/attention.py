"""What lies between the q/k/v layer and the output layer, in few kernels for a single token."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import functional
from transformers import Cache, DynamicCache, StaticCache

from linfuse._hf import transformers_private
from linfuse._hf.blocks.calls import is_plain_norm, run_layer, run_norm
from linfuse._hf.blocks.untouched import is_stock, untouched_class
from linfuse._hf.families import QKV, Attention
from linfuse._hf.layers import OutputSlice
from linfuse._torch_private import submodules

# What the blocks of one forward pass share, by the id of the object that each entry is made from.
# An entry holds that object too, so that the id stays its own.
Shared = dict[int, tuple[object, Any]]

# Any other keyword may mean something to the cache or to the attention function.
_PLAIN_KEYWORDS = {
    *("attention_mask", "position_embeddings", "position_ids", "cache", "past_key_values"),
    *("use_cache", "output_hidden_states", "output_router_logits", "return_dict"),
    *("token_type_ids", "special_tokens_mask", "num_items_in_batch"),
}
# Their `update` needs no more than keys, values and a layer's index.
_PLAIN_CACHES = (type(None), Cache, DynamicCache, StaticCache)
# Elements of RoPE's matrices. With more, reading them costs more than the launches that they save.
_MOST_ROTATION_ELEMENTS = 1 << 20


def can_attend(
    module: Any, kind: Attention, keywords: Mapping[str, Any], shared: Shared | None
) -> bool:
    """Whether `attend` computes what the module would, given that it is untouched."""
    children = submodules(module)
    return (
        keywords.keys() <= _PLAIN_KEYWORDS
        and _once(shared, transformers_private.uses_stock_sdpa, module.config)
        and type(_cache_among(keywords)) in _PLAIN_CACHES
        and not (kind.unless and kind.unless(module))
        and (
            kind.qk_norm is None
            or (is_plain_norm(children["q_norm"]) and is_plain_norm(children["k_norm"]))
        )
    )


def attend(
    module: Any,
    kind: Attention,
    x: torch.Tensor,
    norm: Any,
    keywords: Mapping[str, Any],
    shared: Shared | None,
    batch_invariant: bool,
) -> torch.Tensor:
    """From a block's input to that of `o_proj`."""
    rows, tokens, _ = x.shape
    size, group = module.head_dim, module.num_key_value_groups
    qkv = _project(module, x, norm)
    # Not the config's, as a rank may have only some.
    kv_heads = qkv.shape[-1] // (size * (group + 2))
    q_heads = group * kv_heads
    qk, v = qkv.view(rows * tokens, q_heads + 2 * kv_heads, size).split_with_sizes(
        (q_heads + kv_heads, kv_heads), 1
    )
    if kind.qk_norm is not None:
        qk = _normalised(module, kind, qk, q_heads)

    angles, mask = keywords["position_embeddings"], keywords["attention_mask"]
    rotation = None
    if tokens == 1 and shared is not None and not batch_invariant:
        rotation = _once(shared, _rotation, angles, module, qk)
    if rotation is None:
        q, k = qk.unflatten(0, (rows, tokens)).transpose(1, 2).tensor_split((q_heads,), 1)
        q, k = _source_of(module).apply_rotary_pos_emb(q, k, *angles)
        v = v.unflatten(0, (rows, tokens)).transpose(1, 2)
    else:
        if rotation.dtype == qk.dtype:
            qk = torch.bmm(qk, rotation)
        else:
            qk = torch.bmm(qk.float(), rotation).to(qk.dtype)
        q, k = qk.split_with_sizes((q_heads, kv_heads), 1)
        k, v = k.unsqueeze(2), v.unsqueeze(2)
    if (cache := _cache_among(keywords)) is not None:
        k, v = cache.update(k, v, module.layer_idx)

    if tokens == 1 and (mask is None or (mask.dim() == 4 and mask.shape[1:3] == (1, 1))):
        if mask is not None:
            mask = _once(shared, _additive, mask, group, q.dtype)
        # The heads of a group pass for several queries of one head, so no key is repeated.
        q = q.reshape(rows, kv_heads, group, size)
        y = functional.scaled_dot_product_attention(q, k, v, mask, scale=module.scaling)
    else:
        sdpa, _ = transformers_private.attention_functions("sdpa")
        y, _ = sdpa(module, q.view(rows, q_heads, tokens, size), k, v, mask, scaling=module.scaling)
    return y.reshape(rows, tokens, q_heads * size)


def _once(shared: Shared | None, derive: Callable[..., Any], source: Any, *rest: Any) -> Any:
    """derive(source, *rest), for all the blocks that get this source."""
    if shared is None:
        return derive(source, *rest)
    if (entry := shared.get(id(source))) is None:
        entry = shared[id(source)] = source, derive(source, *rest)
    return entry[1]


def _cache_among(keywords: Mapping[str, Any]) -> Any:
    """Versions of Transformers name it differently."""
    cache = keywords.get("cache")
    return keywords.get("past_key_values") if cache is None else cache


def _project(module: Any, x: torch.Tensor, norm: Any) -> torch.Tensor:
    children = submodules(module)
    if QKV[0] in children:
        for index, name in enumerate(QKV):
            part = children[name]
            if untouched_class(part) != OutputSlice.__name__ or not part.stands_for(module, index):
                x = run_norm(norm, x)
                return torch.cat([children[name](x) for name in QKV], -1)
    return run_layer(children["qkv_proj"], x, norm)


def _normalised(module: Any, kind: Attention, qk: torch.Tensor, q_heads: int) -> torch.Tensor:
    q, k = qk.tensor_split((q_heads,), 1)
    if kind.qk_norm == "all heads":
        q, k = q.flatten(1), k.flatten(1)
    return torch.cat([run_norm(module.q_norm, q), run_norm(module.k_norm, k)], 1).view(qk.shape)


def _source_of(module: Any) -> Any:
    """The Python module of its family."""
    return sys.modules[type(module).__module__]


def _rotation(
    angles: tuple[torch.Tensor, torch.Tensor], module: Any, qk: torch.Tensor
) -> torch.Tensor | None:
    """RoPE as a matrix for each row, which makes its ten kernels one. None if that won't do.

    It is linear, so whatever a family's variant does to the identity is its matrix.
    """
    (cos, sin), (rows, _, size) = angles, qk.shape
    source = _source_of(module)
    if not (
        rows * size * size <= _MOST_ROTATION_ELEMENTS
        and cos.dtype == qk.dtype  # some families keep the angles in fp32
        and is_stock(source.apply_rotary_pos_emb)
        and is_stock(source.rotate_half)
    ):
        return None
    identity = torch.eye(size, dtype=qk.dtype, device=qk.device)
    heads = identity[:, None].expand(len(cos), size, 1, size)
    matrices: torch.Tensor = source.apply_rotary_pos_emb(heads, heads[:, :1], cos, sin)[0]
    if not qk.is_cuda:  # most CPUs multiply 16-bit matrices slowly
        matrices = matrices.float()
    return matrices.squeeze(2).expand(rows, size, size)


def _additive(mask: torch.Tensor, queries: int, dtype: torch.dtype) -> torch.Tensor:
    """What SDPA would make of it again in every block."""
    if mask.dtype != torch.bool:
        return mask
    shape = len(mask), 1, queries, mask.shape[-1]
    return torch.full(shape, -torch.inf, dtype=dtype, device=mask.device).masked_fill_(mask, 0)
