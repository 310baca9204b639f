"""Replacing a layer's experts, and giving its router a pool."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from linfuse._checkpoint.scratch import scratch_matrix
from linfuse._checkpoint.stored_experts import QuantizedExperts, StoredExperts
from linfuse._checkpoint.stored_layers import pack_experts
from linfuse._files.messages import prefixing
from linfuse._hf.experts.kinds import ExpertsKind
from linfuse._hf.experts.layers import ExpertAdapters, RoutedExperts
from linfuse._hf.experts.routers import RouterAdapters
from linfuse._hf.layer_options import LayerOptions
from linfuse._hf.linear_layers import matrix_shape
from linfuse.weight import Weight


def replace_experts(
    model: torch.nn.Module,
    name: str,
    kind: ExpertsKind,
    options: LayerOptions,
    stored: Mapping[str, StoredExperts],
) -> RoutedExperts:
    original: Any = model.get_submodule(name)
    weights, biases, adapters = {}, {}, []
    for parameter, (_, k) in kind.shapes().items():
        own, key = getattr(original, parameter), f"{name}.{parameter}"
        with prefixing(key):
            weights[parameter] = _pack(
                own, kind, kind.layout_of(parameter), options, stored.get(key)
            )
        if original.has_bias:
            biases[parameter] = getattr(original, f"{parameter}_bias").to(options.device)
        slices = kind.slices(parameter)
        pool = options.pool(k, list(slices.values()), own.dtype, kind.count)
        adapters.append(ExpertAdapters(name, list(slices), pool))
    first, down = adapters
    experts = RoutedExperts(kind, weights, biases, (first, down), options)
    for alias, module in list(model.named_modules(remove_duplicate=False)):
        if module is original:
            model.set_submodule(alias, experts)
    return experts


def adapt_router(
    model: torch.nn.Module, name: str, dtype: torch.dtype, options: LayerOptions
) -> RouterAdapters:
    router = model.get_submodule(name)
    n, k = matrix_shape(router)
    return RouterAdapters(router, name, options.pool(k, [n], dtype), options.batch_invariant)


def _pack(
    parameter: torch.Tensor,
    kind: ExpertsKind,
    gate: str | None,
    options: LayerOptions,
    stored: StoredExperts | None,
) -> Weight | torch.Tensor:
    if isinstance(stored, QuantizedExperts):
        return pack_experts(stored.parts, gate, parameter.dtype, options.device)
    count, n, k = kind.as_matrices(parameter).shape
    is_dense = options.scheme.format == "dense"
    if is_dense:
        matrices = torch.empty(count, n, k, dtype=parameter.dtype, device="cpu")
    else:
        matrices = scratch_matrix(count * n, k, parameter.dtype).view(count, n, k)
    if stored is None:
        kind.as_matrices(matrices).copy_(parameter)
    else:
        stored.copy_to(kind.as_matrices(matrices))
    if is_dense:
        return matrices.to(options.device)
    return options.scheme.pack(matrices, gate, options.device)
