"""Replacing the linear layers of a Transformers model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from tqdm import tqdm
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from linfuse._checkpoint.scratch import scratch_matrix
from linfuse._checkpoint.stored_experts import StoredExperts
from linfuse._checkpoint.stored_layers import (
    DenseLayer,
    PackScheme,
    QuantizedLayer,
    StoredLayer,
    pack_stacked,
)
from linfuse._hf.activations import epilogue_for
from linfuse._hf.blocks.block import fuse_norms_and_residuals
from linfuse._hf.experts.conversion import adapt_router, replace_experts
from linfuse._hf.experts.kinds import find_experts
from linfuse._hf.experts.routers import find_routers, router_layers
from linfuse._hf.families import GATE_UP, GATED_MLPS, QKV, QKV_ATTENTIONS, UNGATED_MLPS, UngatedMLP
from linfuse._hf.layer_options import LayerOptions
from linfuse._hf.layers import (
    Adaptable,
    FusedActivation,
    GatedMLP,
    OutputSlice,
    RoutedLinear,
    WideLinear,
)
from linfuse._hf.linear_layers import (
    as_matrix,
    body_layers,
    head_name,
    is_plain_linear,
    matrix_shape,
    task_layers,
)
from linfuse._hf.stacked_state import accept_siblings_apart
from linfuse.weight import Weight


def convert_model(
    model: PreTrainedModel,
    options: LayerOptions,
    stored: Mapping[str, StoredLayer],
    stored_experts: Mapping[str, StoredExperts],
) -> list[Adaptable]:
    """Replace the layers of a frozen model in place, and move it to the device.

    The weights in `stored` and `stored_experts` come from there, and the others from the model.
    """
    head = head_name(model)
    experts = find_experts(model)
    total = len(body_layers(model)) + (head in stored) + len(experts)
    others: list[Adaptable] = []
    with tqdm(total=total, desc="Packing layers", unit="layer", leave=False, disable=None) as bar:
        converter = _Converter(model, options, stored, bar)
        # The largest go first, while there is most room for their unpacked copies.
        if head is not None and head in stored:
            converter.replace([head])
        for name, kind in experts.items():
            others += replace_experts(model, name, kind, options, stored_experts).adapters
            bar.update()
        converter.fuse_layers()
        for names in body_layers(model):
            converter.replace(names)
    fuse_norms_and_residuals(model, options.batch_invariant)
    torch.nn.Module.to(model, options.device)
    if head is not None and head not in stored:
        converter.wrap_dense_head(head)
    others += [adapt_router(model, *each, options) for each in find_routers(model).items()]
    return [*(module for module in model.modules() if isinstance(module, RoutedLinear)), *others]


def adaptable_layers(model: PreTrainedModel) -> dict[str, tuple[int, int]]:
    """The inputs and outputs of each layer that `convert_model` would let adapters change."""
    names = [*(aliases[0] for aliases in body_layers(model)), head_name(model)]
    return {name: matrix_shape(model.get_submodule(name))[::-1] for name in names if name}


class _Converter:
    """Works from names, not modules, so that each original is freed once it is replaced."""

    def __init__(
        self,
        model: PreTrainedModel,
        options: LayerOptions,
        stored: Mapping[str, StoredLayer],
        progress: tqdm[Any],
    ) -> None:
        self._model = model
        self._options = options
        self._stored = stored
        self._progress = progress
        self._dtype = model.dtype
        # They are as sensitive as a language model's head, and far smaller.
        self._dense = {*task_layers(model, adaptable_layers(model)), *router_layers(model)}

    def fuse_layers(self) -> None:
        kinds = [
            (name, type(module).__name__)
            for name, module in self._model.named_modules()
            # Custom code reuses these names for other arithmetic.
            if type(module).__module__.startswith("transformers.models.")
        ]
        for name, kind in kinds:
            if kind in QKV_ATTENTIONS:
                self._fuse_qkv(name)
            elif kind in GATED_MLPS:
                self._fuse_gated_mlp(name)
            elif kind in UNGATED_MLPS:
                self._fuse_ungated_mlp(name, UNGATED_MLPS[kind])

    def replace(self, aliases: list[str]) -> None:
        layer = self._stack(aliases[:1])
        for name in aliases:
            self._model.set_submodule(name, layer)

    def wrap_dense_head(self, name: str) -> None:
        """The head keeps its own parameter: unquantised, and still tied to the embedding."""
        head: Any = self._model.get_submodule(name)
        pool = self._options.pool(head.in_features, [head.out_features], head.weight.dtype)
        layer = RoutedLinear(
            head.weight,
            head.bias,
            activation=None,
            pool=pool,
            sources=[name],
            scheme=PackScheme("dense"),
            batch_invariant=self._options.batch_invariant,
        )
        self._model.set_submodule(name, layer)

    def _fuse_qkv(self, name: str) -> None:
        attention = self._model.get_submodule(name)
        siblings = [f"{name}.{projection}" for projection in QKV]
        if hasattr(attention, "qkv_proj") or not self._can_stack(siblings):
            return
        attention.add_module("qkv_proj", self._stack(siblings))
        for index, projection in enumerate(QKV):
            attention.add_module(projection, OutputSlice(attention, index))
        accept_siblings_apart(attention, "qkv_proj", QKV)

    def _fuse_gated_mlp(self, name: str) -> None:
        mlp: Any = self._model.get_submodule(name)
        is_stacked = hasattr(mlp, "gate_up_proj")
        siblings = [f"{name}.{each}" for each in (["gate_up_proj"] if is_stacked else GATE_UP)]
        activation = epilogue_for(mlp.activation_fn if is_stacked else mlp.act_fn)
        if activation is None or not self._can_stack(siblings):
            return
        fused = GatedMLP(self._stack(siblings, activation, "stacked"), mlp.down_proj)
        self._model.set_submodule(name, fused)
        accept_siblings_apart(fused, "gate_up_proj", GATE_UP)

    def _fuse_ungated_mlp(self, name: str, kind: UngatedMLP) -> None:
        mlp, layers = self._model.get_submodule(name), [f"{name}.{kind.layer}"]
        original = mlp.get_submodule(kind.activation)
        if (activation := epilogue_for(original)) and self._can_stack(layers):
            mlp.add_module(kind.layer, self._stack(layers, activation))
            mlp.add_module(kind.activation, FusedActivation(mlp, kind.layer, original))

    def _quantized(self, names: list[str]) -> list[QuantizedLayer]:
        layers = map(self._stored.get, names)
        return [layer for layer in layers if isinstance(layer, QuantizedLayer)]

    def _can_stack(self, names: list[str]) -> bool:
        modules = [self._model.get_submodule(name) for name in names]
        if not all(map(is_plain_linear, modules)) or len({m.bias is None for m in modules}) > 1:
            return False
        quantized = self._quantized(names)
        agree = all(layer.can_stack_on(quantized[0]) for layer in quantized)
        return agree and len(quantized) in (0, len(names))

    def _stack(
        self, names: list[str], activation: str | None = None, gate: str | None = None
    ) -> RoutedLinear:
        modules: list[Any] = [self._model.get_submodule(name) for name in names]
        try:
            weight = self._pack(names, modules, gate)
        except ValueError as error:
            raise ValueError(f"{', '.join(names)}: {error}") from error
        biases = [module.bias for module in modules if module.bias is not None]
        bias = torch.cat(biases).to(self._options.device) if biases else None
        widths = [matrix_shape(module)[0] for module in modules]
        pool = self._options.pool(weight.shape[1], widths, weight.dtype)
        self._progress.update(len(names))
        kind = WideLinear if weight.dtype == torch.float32 != self._dtype else RoutedLinear
        layer = kind(
            weight,
            bias,
            activation=activation,
            pool=pool,
            sources=names,
            scheme=self._options.scheme,
            batch_invariant=self._options.batch_invariant,
        )
        layer.was_conv1d = isinstance(modules[0], Conv1D)
        return layer

    def _pack(self, names: list[str], modules: list[Any], gate: str | None) -> Weight:
        dtype, device = modules[0].weight.dtype, self._options.device
        if quantized := self._quantized(names):
            return pack_stacked(quantized, gate, dtype, device)
        widths, (k, *_) = zip(*map(matrix_shape, modules), strict=True)
        scheme = PackScheme("dense") if names[0] in self._dense else self._options.scheme
        if scheme.format == "dense":  # The layer may keep this very matrix.
            matrix = torch.empty(sum(widths), k, dtype=dtype, device="cpu")
        else:
            matrix = scratch_matrix(sum(widths), k, dtype)
        for name, module, rows in zip(names, modules, matrix.split(widths), strict=True):
            if isinstance(layer := self._stored.get(name), DenseLayer):
                layer.weight.copy_to(as_matrix(module, rows))
            else:
                rows.copy_(as_matrix(module, module.weight))
        return scheme.pack(matrix, gate, device)
