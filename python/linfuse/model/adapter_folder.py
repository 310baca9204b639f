"""Reading a PEFT LoRA folder, independently of any model."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from linfuse.model.adapter_config import AdapterConfig, read_adapter_config
from linfuse.model.adapter_files import CONFIG_FILE, find_folder, read_tensors

_PEFT_PREFIX = "base_model.model."
# A raw state dict has the adapter's name in each key.
_FACTOR_KEY = re.compile(r"(?P<module>.+)\.lora_(?P<factor>[AB])(\.(?P<name>[^.]+))?\.weight")
_NAMES_IN_A_MESSAGE = 4


@dataclass(frozen=True)
class LoraFactors:
    a: torch.Tensor
    b: torch.Tensor
    scale: float


@dataclass(frozen=True)
class Adapter:
    """Every tensor of an adapter file. Names are those of the original Transformers model."""

    factors: dict[str, LoraFactors]
    other_tensors: dict[str, torch.Tensor]


def read_adapter(path: str | os.PathLike[str]) -> Adapter:
    folder = find_folder(path)
    config = read_adapter_config(folder / CONFIG_FILE)

    pairs: dict[str, dict[str, torch.Tensor]] = {}
    other_tensors: dict[str, torch.Tensor] = {}
    spellings = set()
    for stored_key, tensor in sorted(read_tensors(folder).items()):
        key = stored_key.removeprefix(_PEFT_PREFIX)
        match = _FACTOR_KEY.fullmatch(key)
        place = pairs.setdefault(match["module"], {}) if match else other_tensors
        name = match["factor"] if match else key
        if name in place:
            raise ValueError(f"{key} is stored twice, under different spellings")
        place[name] = tensor
        spellings.add(match["name"] if match else None)
    if len(names := sorted(filter(None, spellings))) > 1:
        raise ValueError(f"the file holds several adapters ({abridged(names)}), expected one")
    if not pairs:
        raise ValueError(
            "the file has no lora_A.weight and lora_B.weight tensors; it holds "
            f"{abridged(list(other_tensors)) or 'nothing'}"
        )
    factors = {module: _checked_factors(module, pair, config) for module, pair in pairs.items()}
    return Adapter(factors, other_tensors)


@contextmanager
def naming_adapter(name: str) -> Iterator[None]:
    """Say which adapter an error is about."""
    try:
        yield
    except FileNotFoundError as error:
        raise FileNotFoundError(f"adapter {name!r}: {error}") from error
    except ValueError as error:
        raise ValueError(f"adapter {name!r}: {error}") from error


def abridged(names: Sequence[str]) -> str:
    shown = ", ".join(sorted(names)[:_NAMES_IN_A_MESSAGE])
    hidden = len(names) - _NAMES_IN_A_MESSAGE
    return f"{shown} and {hidden} more" if hidden > 0 else shown


def _checked_factors(
    module: str, pair: dict[str, torch.Tensor], config: AdapterConfig
) -> LoraFactors:
    for factor in "AB":
        key = f"{module}.lora_{factor}.weight"
        if factor not in pair:
            raise ValueError(f"{key} is missing")
        tensor = pair[factor]
        if tensor.dim() != 2 or not tensor.is_floating_point():
            raise ValueError(
                f"{key} is {tensor.dtype} {list(tensor.shape)}, expected a floating-point matrix"
            )
        if not tensor.float().isfinite().all():
            raise ValueError(f"{key} has non-finite values")
    if field := config.field_that_omits(module):
        raise ValueError(f"the file has tensors for {module}, but {field} leaves that module out")
    a, b = pair["A"], pair["B"]
    rank = int(config.rank.of(module))
    if a.shape[0] != rank or b.shape[1] != rank:
        raise ValueError(
            f"{module} has A {list(a.shape)} and B {list(b.shape)}, but r and rank_pattern give "
            f"it rank {rank}"
        )
    return LoraFactors(a, b, config.scale(module))
