"""Reading a PEFT LoRA folder, independently of any model."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import torch

from linfuse._files.messages import abridged
from linfuse._files.patterns import PatternBudget
from linfuse._peft.config import CLASSIFIERS, AdapterConfig, parse_adapter_config
from linfuse._peft.fields import MERGE_REMEDY
from linfuse._peft.files import open_adapter
from linfuse._peft.keys import parse_key

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_LINEAR_FACTORS = ("lora_A.weight", "lora_B.weight")
_EMBEDDING_FACTORS = ("lora_embedding_A", "lora_embedding_B")
_MAGNITUDE = "lora_magnitude_vector"
_LORA_BIAS = "lora_B.bias"
# A larger adapter has more modules to match.
_BYTES_FOR_A_SECOND_OF_PATTERNS = 128 << 20


@dataclass(frozen=True)
class LoraFactors:
    """One module's LoRA. An embedding's inputs are the tokens of the vocabulary."""

    a: torch.Tensor
    b: torch.Tensor
    scale: float
    on_embedding: bool
    magnitude: torch.Tensor | None
    bias: torch.Tensor | None


@dataclass(frozen=True)
class SavedModule:
    weight: torch.Tensor
    bias: torch.Tensor | None


@dataclass(frozen=True)
class Adapter:
    """Every tensor of an adapter file. Names are those of the original Transformers model."""

    folder: Path
    config: AdapterConfig
    factors: dict[str, LoraFactors]
    saved: dict[str, SavedModule]
    """The matrices in modules_to_save, other than the classifier."""
    classifier: SavedModule | None
    other_tensors: dict[str, torch.Tensor]


def read_adapter(path: str | os.PathLike[str]) -> Adapter:
    budget = PatternBudget()
    with open_adapter(path) as files:
        config = parse_adapter_config(files.read_config(), budget)
        lora, others = _by_module(files.read_tensors())
    budget.extend(files.bytes_read / _BYTES_FOR_A_SECOND_OF_PATTERNS)
    if not lora:
        raise ValueError(
            "the file has no lora_A.weight and lora_B.weight tensors; it holds "
            f"{abridged(list(others)) or 'nothing'}"
        )
    # An expert sees a subset of the tokens, which can't be traced back to their rows.
    if experts := [module for module in lora if "experts" in module.split(".")]:
        raise ValueError(
            f"adapters on experts are not supported: {abridged(experts)}; {MERGE_REMEDY}"
        )
    factors = {module: _checked_factors(module, parts, config) for module, parts in lora.items()}
    saved = _take_saved_modules(others, config)
    name = next((name for name in CLASSIFIERS if name in saved), None)
    if name is not None:
        others.pop(f"{name}.base_layer.weight", None)  # its values before training
        others.pop(f"{name}.base_layer.bias", None)
    elif config.classifies:
        raise ValueError(
            "task_type is 'SEQ_CLS', but the file has no score.weight or classifier.weight"
        )
    classifier = None if name is None else saved.pop(name)
    return Adapter(files.folder, config, factors, saved, classifier, others)


def is_finite(tensor: torch.Tensor) -> bool:
    """Takes no memory, which matters for a whole head."""
    return all(bool(extreme.isfinite()) for extreme in torch.aminmax(tensor))


def _by_module(
    tensors: dict[str, torch.Tensor],
) -> tuple[dict[str, dict[str, torch.Tensor]], dict[str, torch.Tensor]]:
    """The parts of each module's LoRA, and the other tensors."""
    lora: dict[str, dict[str, torch.Tensor]] = {}
    others: dict[str, torch.Tensor] = {}
    adapter_names = set()
    for stored_key, tensor in sorted(tensors.items()):
        key = parse_key(stored_key)
        place, name = (
            (lora.setdefault(key.module, {}), key.part) if key.is_lora else (others, str(key))
        )
        if name in place:
            raise ValueError(f"{key} is stored twice, under different spellings")
        place[name] = tensor
        adapter_names.add(key.adapter_name)
    if len(names := sorted(filter(None, adapter_names))) > 1:
        raise ValueError(f"the file holds several adapters ({abridged(names)}), expected one")
    return lora, others


def _checked_factors(
    module: str, parts: dict[str, torch.Tensor], config: AdapterConfig
) -> LoraFactors:
    on_embedding = not parts.keys().isdisjoint(_EMBEDDING_FACTORS)
    a_name, b_name = _EMBEDDING_FACTORS if on_embedding else _LINEAR_FACTORS
    if on_embedding and not parts.keys().isdisjoint(_LINEAR_FACTORS):
        raise ValueError(f"{module} has the factors of both an embedding and a linear layer")
    a, b = (_checked(f"{module}.{name}", parts.get(name), 2) for name in (a_name, b_name))
    if field := config.field_that_omits(module):
        raise ValueError(f"the file has tensors for {module}, but {field} leaves that module out")
    rank = int(config.rank.of(module))
    if a.shape[0] != rank or b.shape[1] != rank:
        raise ValueError(
            f"{module} has A {list(a.shape)} and B {list(b.shape)}, but r and rank_pattern give "
            f"it rank {rank}"
        )

    def vector(name: str, field: str, wanted: bool) -> torch.Tensor | None:
        if not wanted and name in parts:
            raise ValueError(f"the file has {module}.{name}, but {field} is not set")
        return _checked_vector(f"{module}.{name}", parts.get(name), len(b)) if wanted else None

    magnitude = vector(_MAGNITUDE, "use_dora", config.dora)
    bias = vector(_LORA_BIAS, "lora_bias", config.lora_bias)
    return LoraFactors(a, b, config.scale(module), on_embedding, magnitude, bias)


def _take_saved_modules(
    tensors: dict[str, torch.Tensor], config: AdapterConfig
) -> dict[str, SavedModule]:
    saved = {}
    for key in [key for key, tensor in tensors.items() if tensor.dim() == 2]:
        module = key.removesuffix(".weight")
        if module != key and config.saves(module):
            weight, bias = _checked(key, tensors.pop(key), 2), tensors.pop(f"{module}.bias", None)
            if bias is not None:
                bias = _checked_vector(f"{module}.bias", bias, len(weight))
            saved[module] = SavedModule(weight, bias)
    return saved


def _checked_vector(key: str, tensor: torch.Tensor | None, length: int) -> torch.Tensor:
    if tensor is not None and tensor.shape == (length, 1):  # as DoRA's authors store a magnitude
        tensor = tensor[:, 0]
    vector = _checked(key, tensor, 1)
    if len(vector) != length:
        raise ValueError(
            f"{key} has {len(vector)} values, expected one for each of {length} outputs"
        )
    return vector


def _checked(key: str, tensor: torch.Tensor | None, axes: int) -> torch.Tensor:
    if tensor is None:
        raise ValueError(f"{key} is missing")
    if tensor.dim() != axes or tensor.dtype not in _DTYPES or tensor.numel() == 0:
        raise ValueError(
            f"{key} is {tensor.dtype} {list(tensor.shape)}, expected a floating-point "
            f"{'matrix' if axes == 2 else 'vector'} of 16 bits or more"
        )
    if not is_finite(tensor):
        raise ValueError(f"{key} has non-finite values; did its training diverge?")
    return tensor
