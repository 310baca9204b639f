"""Replacing the linear layers of a Transformers model."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from tqdm import tqdm
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from linfuse.model.layers import GatedMLP, OutputSlice, RoutedLinear
from linfuse.pool import AdapterPool
from linfuse.weight import Weight, pack

# By class name, because other families have the same attributes and other arithmetic.
_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")
_QKV_ATTENTIONS = frozenset(f"{family}Attention" for family in _FAMILIES)
_GATED_MLPS = frozenset(f"{family}MLP" for family in _FAMILIES)
_QKV = ("q_proj", "k_proj", "v_proj")
# Mamba's scan multiplies by these layers' weights itself, so it would pass an adapter by.
_READ_BY_MAMBA = ("x_proj", "dt_proj", "out_proj")

# Transformers' names for the activations that the epilogue has.
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


@dataclass(frozen=True)
class LayerOptions:
    format: str
    group_size: int | None
    zero_point: bool
    activations: str | None
    slots: int
    max_rank: int
    device: torch.device

    def pack(self, matrix: torch.Tensor, gate: str | None = None) -> Weight:
        return pack(
            matrix,
            self.format,
            group_size=self.group_size,
            zero_point=self.zero_point,
            activations=self.activations,
            gate=gate,
            device=self.device,
        )

    def pool(self, k: int, widths: list[int], dtype: torch.dtype) -> AdapterPool:
        return AdapterPool(
            k, widths, slots=self.slots, max_rank=self.max_rank, dtype=dtype, device=self.device
        )


def convert_model(model: PreTrainedModel, options: LayerOptions) -> list[RoutedLinear]:
    """Replace the layers of a frozen model in place, and move it to the device."""
    head = model.get_output_embeddings()
    total = len(_body_layers(model, head))
    with tqdm(total=total, desc="Packing layers", unit="layer", leave=False, disable=None) as bar:
        converter = _Converter(model, options, bar)
        converter.fuse_blocks()
        converter.replace_remaining(head)
    torch.nn.Module.to(model, options.device)
    converter.wrap_head(head)
    return [module for module in model.modules() if isinstance(module, RoutedLinear)]


def adaptable_layers(model: PreTrainedModel) -> dict[str, tuple[int, int]]:
    """The inputs and outputs of each layer that `convert_model` would let adapters change."""
    head = model.get_output_embeddings()
    names = [aliases[0] for aliases in _body_layers(model, head)]
    names += [name for name, m in model.named_modules() if m is head and _is_plain_linear(m)]
    modules: dict[str, Any] = {name: model.get_submodule(name) for name in names}
    return {
        name: (m.nx, m.nf) if isinstance(m, Conv1D) else (m.in_features, m.out_features)
        for name, m in modules.items()
    }


class _Converter:
    """Works from names, not modules, so that each original is freed once it is replaced."""

    def __init__(self, model: PreTrainedModel, options: LayerOptions, progress: tqdm[Any]) -> None:
        self._model = model
        self._options = options
        self._progress = progress

    def fuse_blocks(self) -> None:
        config = self._model.config
        kinds = [(name, type(module).__name__) for name, module in self._model.named_modules()]
        for name, kind in kinds:
            if kind in _QKV_ATTENTIONS:
                self._fuse_qkv(name)
            elif kind in _GATED_MLPS and config.get_text_config().hidden_act in _ACTIVATIONS:
                self._fuse_gated_mlp(name, _ACTIVATIONS[config.get_text_config().hidden_act])
            elif kind == "GPT2MLP" and getattr(config, "activation_function", "") in _ACTIVATIONS:
                self._fuse_gpt2_mlp(name, _ACTIVATIONS[config.activation_function])

    def replace_remaining(self, head: torch.nn.Module | None) -> None:
        for names in _body_layers(self._model, head):
            layer = self._stack(names[:1])
            for name in names:
                self._model.set_submodule(name, layer)

    def wrap_head(self, head: torch.nn.Module | None) -> None:
        """The head keeps its own parameter: unquantised, and still tied to the embedding."""
        if not isinstance(head, torch.nn.Linear) or not _is_plain_linear(head):
            return
        name = next(name for name, module in self._model.named_modules() if module is head)
        pool = self._options.pool(head.in_features, [head.out_features], head.weight.dtype)
        layer = RoutedLinear(head.weight, head.bias, activation=None, pool=pool, sources=[name])
        self._model.set_submodule(name, layer)

    def _fuse_qkv(self, name: str) -> None:
        attention = self._model.get_submodule(name)
        fused = self._stack([f"{name}.{projection}" for projection in _QKV])
        attention.add_module("qkv_proj", fused)
        for index, projection in enumerate(_QKV):
            attention.add_module(projection, OutputSlice(fused, index))

    def _fuse_gated_mlp(self, name: str, activation: str) -> None:
        gate_up = self._stack([f"{name}.gate_proj", f"{name}.up_proj"], activation, "stacked")
        down = self._model.get_submodule(f"{name}.down_proj")
        self._model.set_submodule(name, GatedMLP(gate_up, down))

    def _fuse_gpt2_mlp(self, name: str, activation: str) -> None:
        self._model.set_submodule(f"{name}.c_fc", self._stack([f"{name}.c_fc"], activation))
        self._model.set_submodule(f"{name}.act", torch.nn.Identity())

    def _stack(
        self, names: list[str], activation: str | None = None, gate: str | None = None
    ) -> RoutedLinear:
        modules: list[Any] = [self._model.get_submodule(name) for name in names]
        matrices = [m.weight.T if isinstance(m, Conv1D) else m.weight for m in modules]
        matrix = torch.cat(matrices) if len(matrices) > 1 else matrices[0].contiguous()
        try:
            weight = self._options.pack(matrix, gate)
        except ValueError as error:
            raise ValueError(f"load_model: {', '.join(names)}: {error}") from error
        # The siblings of the fused families all have a bias, or none has.
        biases = [module.bias for module in modules if module.bias is not None]
        bias = torch.cat(biases).to(self._options.device) if biases else None
        pool = self._options.pool(matrix.shape[1], [len(part) for part in matrices], matrix.dtype)
        self._progress.update(len(names))
        return RoutedLinear(weight, bias, activation=activation, pool=pool, sources=names)


def _body_layers(model: torch.nn.Module, head: torch.nn.Module | None) -> list[list[str]]:
    """The names of each layer to replace: several, if several parents share it."""
    aliases: defaultdict[int, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if _is_plain_linear(module) and module is not head and not _is_bypassed(model, name):
            aliases[id(module)].append(name)
    return list(aliases.values())


def _is_bypassed(model: torch.nn.Module, name: str) -> bool:
    parent, _, attribute = name.rpartition(".")
    kind = type(model.get_submodule(parent)).__name__
    return attribute in _READ_BY_MAMBA and ("Mamba" in kind or kind.endswith("Mixer"))


def _is_plain_linear(module: torch.nn.Module) -> bool:
    # Subclasses may compute something else, as MoE routers do. Falcon's computes the same.
    kind = type(module)
    return kind in (torch.nn.Linear, Conv1D) or kind.__name__ == "FalconLinear"
