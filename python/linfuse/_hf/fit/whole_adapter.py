"""Whether a model can serve an adapter in full, and where each of its tensors then goes."""

from __future__ import annotations

import re
import warnings
from collections.abc import Container
from dataclasses import dataclass, replace

import torch

from linfuse._files.messages import abridged
from linfuse._hf.fit.ends import EndChange, fit_ends
from linfuse._hf.fit.experts import fit_experts, missing_experts
from linfuse._hf.fit.names import misfit, no_such_modules
from linfuse._hf.fit.outline import Outline
from linfuse._hf.fit.trained_tensors import TrainedTensors, fit_trained_tensors
from linfuse._peft.factors import LoraFactors
from linfuse._peft.fields import MERGE_REMEDY
from linfuse._peft.folder import Adapter, ModuleTensors
from linfuse._peft.targets import endings, with_parents


@dataclass(frozen=True)
class FittedAdapter:
    # Of the linear layers other than the head, of routers, and of the projections of experts.
    factors: dict[str, LoraFactors]
    ends: dict[str, EndChange]
    trained: TrainedTensors


def fit_adapter(adapter: Adapter, outline: Outline, replaceable: Container[str]) -> FittedAdapter:
    """`adapter` has the model's names. Rows can differ in the tensors of `replaceable` modules."""
    adapter = _with_the_heads_bias(adapter, outline)
    trained = fit_trained_tensors(adapter, outline, replaceable)
    factors = _fit_factors(adapter, outline) | fit_experts(adapter, outline)
    ends = fit_ends(adapter, outline)
    _check_nothing_saved_is_missing(adapter, outline)
    _check_missing_layers(adapter, outline, has_classifier=trained.classifier is not None)
    return FittedAdapter(factors, ends, trained)


def _with_the_heads_bias(adapter: Adapter, outline: Outline) -> Adapter:
    """BERT and its like have it under a second name, in the module around the head."""
    head = outline.head
    if head is None or (bias := getattr(outline.modules[head], "bias", None)) is None:
        return adapter
    parent, tensors = head.rpartition(".")[0], dict(adapter.tensors)
    if parent in tensors and outline.tensor(parent, "bias") is bias:
        rest, own = dict(tensors[parent].parts), tensors.get(head, ModuleTensors())
        moved = {"bias": rest.pop("bias")} if "bias" in rest else {}
        tensors[parent] = replace(tensors[parent], parts=rest)
        tensors[head] = replace(own, parts=moved | own.parts)
    return replace(adapter, tensors=tensors)


def _fit_factors(adapter: Adapter, outline: Outline) -> dict[str, LoraFactors]:
    factors = {name: each for name, each in adapter.factors.items() if name not in outline.ends}
    if unknown := [name for name in factors if name not in outline.names]:
        raise no_such_modules(adapter, outline, unknown)
    shapes = outline.linears | outline.routers
    for name, each in factors.items():
        if each.on_embedding or name not in shapes:
            _refuse_unless_idle(name, each, outline)
        elif each.on_parameter and outline.is_transposed(name):
            raise ValueError(
                f"target_parameters has the weight of a Conv1D, {name}, which is not supported; "
                f"{MERGE_REMEDY}"
            )
        elif not each.fits(*(shape := shapes[name])):
            raise misfit(
                adapter,
                f"{name} maps {shape[0]} features to {shape[1]}, but its adapter maps "
                f"{each.inputs} to {len(each.b)}",
            )
    return {n: each for n, each in factors.items() if n in shapes and not each.on_embedding}


def _refuse_unless_idle(name: str, factors: LoraFactors, outline: Outline) -> None:
    # PyTorch's attention reads the weight of its projection, and so passes PEFT's LoRA by too.
    parent = outline.modules.get(name.rpartition(".")[0])
    if factors.is_idle or isinstance(parent, torch.nn.MultiheadAttention):
        return
    module = outline.modules.get(name)
    if factors.on_embedding:
        reason = f"the embedding {name}, which is not the model's input embedding"
    elif type(module) is torch.nn.Linear:
        reason = f"{name}, whose weight the model reads itself"
    else:
        reason = f"{name}, a {type(module).__name__}"
    raise ValueError(f"LoRA is not supported on {reason}; {MERGE_REMEDY}")


def _check_nothing_saved_is_missing(adapter: Adapter, outline: Outline) -> None:
    """The base's weights would stand in for trained ones. PEFT raises too."""
    if not (listed := frozenset(adapter.config.saved_endings)):
        return
    weighted = (name for name, m in outline.modules.items() if list(m.parameters(recurse=False)))
    saved = (name for name, each in adapter.tensors.items() if each.is_saved)
    absent = {parent for name in (*weighted, *outline.linears) for parent in with_parents(name)}
    absent -= {parent for name in saved for parent in with_parents(name)}
    missing = [name for name in absent if not listed.isdisjoint(endings(name))]
    if missing := _like_those_in(adapter, missing):
        raise ValueError(
            f"modules_to_save names {abridged(missing)}, but the file has no weight for it"
        )


def _check_missing_layers(adapter: Adapter, outline: Outline, *, has_classifier: bool) -> None:
    """People do prune adapters, and PEFT leaves those layers as they start."""
    config, modules = adapter.config, set(outline.linears)
    if config.targets_all_linear:
        modules -= {outline.head, *outline.task_layers}
    elif config.targets is None:
        modules = set()
    else:
        modules |= set(outline.embeddings)
    if config.ties_head or has_classifier:
        modules -= {outline.head}
    missing = [m for m in modules - adapter.factors.keys() if not config.field_that_omits(m)]
    routers = (name for name in outline.routers if config.targets_weight_of(name))
    missing += [name for name in routers if name not in adapter.factors]
    if not (missing := _like_those_in(adapter, missing) + missing_experts(adapter, outline)):
        return
    fault = f"the config selects {abridged(missing)}, but the file has no tensors for them"
    if config.starts_at_random:
        raise ValueError(
            f"{fault}, and with init_lora_weights off they were random in training; if they were "
            "pruned, list them in exclude_modules"
        )
    warnings.warn(f"{adapter.folder}: {fault}, so they stay unadapted", stacklevel=2)


def _like_those_in(adapter: Adapter, modules: list[str]) -> list[str]:
    """The class that it was trained on may have lacked whole parts, such as a tower or a head."""
    if not adapter.is_renamed:
        return modules
    kinds = {_without_numbers(name) for name in (*adapter.factors, *adapter.tensors)}
    return [name for name in modules if _without_numbers(name) in kinds]


def _without_numbers(module: str) -> str:
    return re.sub(r"\.\d+(?=\.|$)", "", module)
