"""Reading a PEFT LoRA folder, independently of any model."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load as load_safetensors

from linfuse.model.adapter_config import AdapterConfig, read_adapter_config, refuse_lfs_pointer

CONFIG_FILE = "adapter_config.json"
_TENSOR_FILE = "adapter_model.safetensors"
_PEFT_PREFIX = "base_model.model."
_FACTOR_KEY = re.compile(r"(?P<module>.+)\.lora_(?P<factor>[AB])\.weight")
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
    folder = Path(path).expanduser()
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder, expected one with {CONFIG_FILE}")
    if not (folder / CONFIG_FILE).is_file():
        raise FileNotFoundError(f"{folder} has no {CONFIG_FILE}")
    config = read_adapter_config(folder / CONFIG_FILE)

    pairs: dict[str, dict[str, torch.Tensor]] = {}
    other_tensors = {}
    for key, tensor in _read_tensors(folder).items():
        if match := _FACTOR_KEY.fullmatch(key):
            pairs.setdefault(match["module"], {})[match["factor"]] = tensor
        else:
            other_tensors[key] = tensor
    if not pairs:
        raise ValueError(
            f"{_TENSOR_FILE} has no lora_A.weight and lora_B.weight tensors; it holds "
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


def _read_tensors(folder: Path) -> dict[str, torch.Tensor]:
    path = folder / _TENSOR_FILE
    if not path.is_file():
        if (folder / "adapter_model.bin").is_file():
            raise ValueError(
                f"adapter_model.bin is not supported; save the adapter as {_TENSOR_FILE} with "
                "PEFT's save_pretrained"
            )
        raise FileNotFoundError(f"{folder} has no {_TENSOR_FILE}")
    refuse_lfs_pointer(path)
    try:
        # Read, not mapped: a trainer may rewrite the file while it is being loaded.
        stored = load_safetensors(path.read_bytes())
    except SafetensorError as error:
        raise ValueError(f"{_TENSOR_FILE} is damaged: {error}") from error
    if twice := [key for key in stored if _PEFT_PREFIX + key in stored]:
        raise ValueError(f"{abridged(twice)} stored both with and without {_PEFT_PREFIX!r}")
    return {key.removeprefix(_PEFT_PREFIX): stored[key] for key in sorted(stored)}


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
