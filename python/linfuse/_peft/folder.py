"""Reading a PEFT LoRA folder, independently of any model."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch

from linfuse._files.hub import DEFAULT_HUB, HubOptions
from linfuse._files.messages import abridged
from linfuse._files.patterns import PatternBudget
from linfuse._peft.config import CLASSIFIERS, AdapterConfig, parse_adapter_config
from linfuse._peft.experts import ExpertLoras, take_experts
from linfuse._peft.factors import LoraFactors, checked_factors
from linfuse._peft.files import open_adapter
from linfuse._peft.keys import TOKEN_VALUES, parse_key
from linfuse._peft.values import checked_floats

# A larger adapter has more modules to match.
_BYTES_FOR_A_SECOND_OF_PATTERNS = 128 << 20

_Parts = dict[str, torch.Tensor]


@dataclass(frozen=True)
class SavedModule:
    weight: torch.Tensor
    bias: torch.Tensor | None


@dataclass(frozen=True)
class TokenValues:
    """Rows that replace those of some tokens, although PEFT calls them a delta."""

    indices: list[int]
    values: torch.Tensor


@dataclass(frozen=True)
class ModuleTensors:
    """What a file holds of a module, beside any LoRA. Only a model can tell which are trained."""

    # What the adapter's module computes with, by attribute.
    parts: _Parts = field(default_factory=dict)
    # Whether they are those of a copy in modules_to_save.
    is_saved: bool = False
    # The weight of the base's module, if that is not in `parts`.
    original: torch.Tensor | None = None
    tokens: TokenValues | None = None


@dataclass(frozen=True)
class Adapter:
    """Every tensor of an adapter file, by the names of the model that it was trained on."""

    folder: Path
    config: AdapterConfig
    factors: dict[str, LoraFactors]
    tensors: dict[str, ModuleTensors]
    # By the name of the module that holds a layer's experts.
    experts: dict[str, ExpertLoras]
    # Whether its names were changed to those of another class or version.
    is_renamed: bool = False

    def all_factors(self) -> Iterator[tuple[str, LoraFactors]]:
        yield from self.factors.items()
        for module, loras in self.experts.items():
            for projection, by_expert in loras.items():
                yield from ((f"{module}.{projection}", each) for each in by_expert.values())


def read_adapter(path: str | os.PathLike[str], hub: HubOptions = DEFAULT_HUB) -> Adapter:
    budget = PatternBudget()
    with open_adapter(path, hub) as files:
        config = parse_adapter_config(files.read_config(), budget)
        stored = files.read_tensors()
    budget.extend(files.bytes_read / _BYTES_FOR_A_SECOND_OF_PATTERNS)
    lora, own, original = _by_module(stored)
    if not lora:
        raise ValueError(
            "the file has no lora_A.weight and lora_B.weight tensors; it holds "
            f"{abridged(list(stored)) or 'nothing'}"
        )
    experts = take_experts(lora, config)
    factors = {module: checked_factors(module, parts, config) for module, parts in lora.items()}
    tensors = {
        module: _module_tensors(module, own.get(module, {}), original.get(module, {}), config)
        for module in {**own, **original}
    }
    if config.task == "SEQ_CLS" and all({*m.split(".")}.isdisjoint(CLASSIFIERS) for m in own):
        raise ValueError(
            "task_type is 'SEQ_CLS', but the file has no score.weight or classifier.weight"
        )
    if config.trained_tokens and not any(each.tokens for each in tensors.values()):
        raise ValueError(f"trainable_token_indices is set, but the file has no {TOKEN_VALUES}")
    return Adapter(files.folder, config, factors, tensors, experts)


def _by_module(tensors: _Parts) -> tuple[dict[str, _Parts], dict[str, _Parts], dict[str, _Parts]]:
    """Each module's LoRA, its other tensors, and those of the base's module within it."""
    lora: dict[str, _Parts] = {}
    own: dict[str, _Parts] = {}
    original: dict[str, _Parts] = {}
    adapter_names = set()
    for stored_key, tensor in sorted(tensors.items()):
        if (key := parse_key(stored_key)) is None:
            continue
        kind = lora if key.is_lora else original if key.is_original else own
        first = kind.setdefault(key.module, {}).setdefault(key.part, tensor)
        # save_embedding_layers writes a saved head once more, under the name of PEFT's wrapper.
        if first is not tensor and not (first.dtype == tensor.dtype and torch.equal(first, tensor)):
            raise ValueError(f"{key} is stored twice, with different values")
        adapter_names.add(key.adapter_name)
    if len(names := sorted(filter(None, adapter_names))) > 1:
        raise ValueError(f"the file holds several adapters ({abridged(names)}), expected one")
    return lora, own, original


def _module_tensors(
    module: str, own: _Parts, original: _Parts, config: AdapterConfig
) -> ModuleTensors:
    parts = original | own
    values = parts.pop(TOKEN_VALUES, None)
    return ModuleTensors(
        parts,
        is_saved="weight" in own and config.saves(module),
        original=original.get("weight") if "weight" in own else None,
        tokens=None if values is None else _token_values(module, values, config),
    )


def _token_values(module: str, values: torch.Tensor, config: AdapterConfig) -> TokenValues | None:
    key = f"{module}.{TOKEN_VALUES}"
    if config.trained_tokens is None:
        raise ValueError(f"the file has {key}, but trainable_token_indices is not set")
    indices = config.trained_tokens.of(module)
    if indices is None or len(checked_floats(key, values, 2)) != len(indices):
        raise ValueError(
            f"{key} is {list(values.shape)}, but trainable_token_indices gives it "
            f"{len(indices or ())} tokens"
        )
    return TokenValues(indices, values)
