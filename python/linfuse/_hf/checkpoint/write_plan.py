"""Which of a dense checkpoint's tensors are quantised, so that Transformers opens the result."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from linfuse._checkpoint.settings import GROUP_STEP
from linfuse._checkpoint.stored_experts import DenseExperts
from linfuse._checkpoint.stored_layers import DenseLayer, PackScheme
from linfuse._checkpoint.tensor_files import StoredTensor
from linfuse._checkpoint.written_layers import config_for, is_packed, method_of
from linfuse._formats import FORMATS
from linfuse._hf.checkpoint.reader import Checkpoint
from linfuse._hf.checkpoint.transformers_fit import Opener, openers, opens_experts_in
from linfuse._hf.experts.kinds import is_in_registry
from linfuse._hf.experts.routers import find_routers, router_layers
from linfuse._hf.families import GATE_UP, GATED_MLPS, QKV, QKV_ATTENTIONS, needs_weight_attribute
from linfuse._hf.linear_layers import task_layers
from linfuse._hf.transformers_private import fp32_patterns


@dataclass(frozen=True)
class WritePlan:
    # For each stored weight that is quantised: the name of its layer, or of its experts' parameter.
    names: dict[str, str]
    # For each that shares a scale with others: all of them, in the order of their rows.
    siblings: dict[str, list[str]]
    config: dict[str, Any]
    has_dense_experts: bool


def plan_writing(checkpoint: Checkpoint, scheme: PackScheme) -> WritePlan:
    if checkpoint.method is not None:
        raise ValueError("it is already quantised; start from the original model")
    if scheme.format == "mxfp4" and checkpoint.skeleton.config.model_type == "gpt_oss":
        return _plan_gpt_oss(checkpoint, scheme)
    classes = openers(checkpoint)
    layers, experts = _layers(checkpoint, classes, scheme), _experts(checkpoint, classes, scheme)
    names = {weight.name: name for name, weight in layers.items()} | experts
    _check_groups({name: checkpoint.tensors[key].shape[1] for key, name in names.items()}, scheme)
    _check_transformers_opens(classes, {*names}, scheme)
    packed = {name.rpartition(".")[0] for name in experts.values()}
    modules = checkpoint.skeleton.named_modules()
    dense = _left_dense(checkpoint, classes, {*names})
    if scheme.format == "nf4":
        dense = _with_experts_as_one(dense, checkpoint)
    return WritePlan(
        names,
        _siblings(checkpoint.skeleton, layers) if scheme.format == "nvfp4" else {},
        config_for(scheme, sorted(dense), checkpoint.dtype),
        any(is_in_registry(module) and name not in packed for name, module in modules),
    )


def _plan_gpt_oss(checkpoint: Checkpoint, scheme: PackScheme) -> WritePlan:
    """Transformers opens its experts only in its own method, which holds nothing else."""
    if not checkpoint.experts or not checkpoint.experts.keys() <= checkpoint.tensors.keys():
        raise ValueError("its experts are not stored under the names that GPT-OSS gives them")
    _check_groups({key: checkpoint.tensors[key].shape[1] for key in checkpoint.experts}, scheme)
    dense = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
    config = {"quant_method": "mxfp4", "modules_to_not_convert": [*dense, "lm_head"]}
    return WritePlan({key: key for key in checkpoint.experts}, {}, config, False)


def _layers(
    checkpoint: Checkpoint, classes: list[Opener], scheme: PackScheme
) -> dict[str, StoredTensor]:
    """Their weights, by their names in the model."""
    model = checkpoint.skeleton
    sensitive = {*task_layers(model, checkpoint.layers), *router_layers(model)}
    layers = {
        name: layer.weight
        for name, layer in checkpoint.layers.items()
        if isinstance(layer, DenseLayer)
        and name not in sensitive
        and _is_replaced_on_opening(model, name, scheme)
        # A tower that one of its classes leaves out stays as it is.
        and not any(each.lacks(layer.weight.name) for each in classes)
    }
    # Towers have odd widths, and are too small to give up the language model's groups for.
    odd = {w.name for w in layers.values() if w.shape[1] % (scheme.group_size or 1)}
    kept = {key for each in classes for tower in each.towers(odd) for key in tower}
    if is_packed(scheme):
        keys = {weight.name for weight in layers.values()}
        kept |= {key for each in classes for key in each.unpackable_towers(keys)}
    layers = {name: weight for name, weight in layers.items() if weight.name not in kept}
    if not layers:
        raise ValueError(
            "it has no nn.Linear to quantise, and subclasses or GPT-2's Conv1D can't be written; "
            f"load_model can quantise those, with weights={scheme.format!r}"
        )
    return layers


def _is_replaced_on_opening(model: Any, name: str, scheme: PackScheme) -> bool:
    parent, _, attribute = name.rpartition(".")
    if needs_weight_attribute(type(model.get_submodule(parent)).__name__, attribute):
        return False
    module = model.get_submodule(name)
    if scheme.format != "nf4":
        return isinstance(module, torch.nn.Linear)
    return type(module) is torch.nn.Linear and not any(p in name for p in fp32_patterns(model))


def _experts(checkpoint: Checkpoint, classes: list[Opener], scheme: PackScheme) -> dict[str, str]:
    return {
        key: name
        for key, name in _experts_apart(checkpoint).items()
        if opens_experts_in(scheme) and not any(each.lacks(key) for each in classes)
    }


def _experts_apart(checkpoint: Checkpoint) -> dict[str, str]:
    """For each expert's weight that is a tensor of its own, the parameter that it is part of."""
    return {
        layer.weight.name: name
        for name, stored in checkpoint.experts.items()
        if isinstance(stored, DenseExperts) and stored.is_apart
        for own in stored.parts
        for layer in own
    }


def _siblings(model: torch.nn.Module, layers: dict[str, StoredTensor]) -> dict[str, list[str]]:
    """Those that run as one layer, here and in servers that take one NVFP4 scale for a layer."""
    siblings: dict[str, list[str]] = {}
    for name, module in model.named_modules():
        kind = type(module).__name__
        parts = QKV if kind in QKV_ATTENTIONS else GATE_UP if kind in GATED_MLPS else ()
        keys = [layers[f"{name}.{part}"].name for part in parts if f"{name}.{part}" in layers]
        siblings |= dict.fromkeys(keys, keys)
    return siblings


def _check_groups(inputs: dict[str, int], scheme: PackScheme) -> None:
    common, size = math.gcd(*inputs.values()), scheme.group_size
    if not size or common % size == 0:
        return
    sizes = [str(each) for each in (GROUP_STEP, 64, 128, 256) if common % each == 0]
    sizes += ["channel"] * (FORMATS[scheme.format].group_size is None)
    remedy = f"quantise while loading, with load_model's weights={scheme.format!r}"
    name = next(name for name, count in inputs.items() if count % size)
    raise ValueError(
        f"{name} has {inputs[name]} inputs, which {method_of(scheme)} can't split into groups of "
        f"{size}; " + (f"pass --group-size {' or '.join(sizes)}" if sizes else remedy)
    )


def _check_transformers_opens(classes: list[Opener], keys: set[str], scheme: PackScheme) -> None:
    for each in classes:
        if obstacle := each.obstacle(keys, scheme):
            opens_fp8 = not any(other.obstacle(keys, PackScheme("fp8")) for other in classes)
            raise ValueError(
                f"Transformers can't open {scheme.format} {obstacle}; "
                f"{'pass --format fp8, or ' * opens_fp8}quantise while loading, with load_model's "
                f"weights={scheme.format!r}"
            )


def _left_dense(checkpoint: Checkpoint, classes: list[Opener], quantized: set[str]) -> set[str]:
    """By each class's names, and by the stored ones for libraries that have their own classes."""
    modules = dict(checkpoint.skeleton.named_modules()).keys() - find_routers(checkpoint.skeleton)
    names = {name for each in classes for name in each.dense_layers(quantized)}
    for key, tensor in checkpoint.tensors.items():
        name = key.removesuffix(".weight")
        if name != key and len(tensor.shape) == 2 and key not in quantized and name not in modules:
            names.add(name)
    return names


def _with_experts_as_one(names: set[str], checkpoint: Checkpoint) -> set[str]:
    """Transformers tries each entry on every module, as a pattern for the start of its name."""
    experts = {key.removesuffix(".weight") for key in _experts_apart(checkpoint)}
    return (names - experts) | {name.rsplit(".", 2)[0] for name in experts}
