"""load_model: from a checkpoint and adapter folders to a model that serves them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from linfuse.model.adapted_model import attach_adapters
from linfuse.model.adapter_files import CONFIG_FILE
from linfuse.model.adapter_folder import (
    Adapter,
    abridged,
    naming_adapter,
    read_adapter,
)
from linfuse.model.adapter_registry import check_adapter_name
from linfuse.model.conversion import LayerOptions, convert_model

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_SAMPLE_WIDTH = 128


def load_model(
    name_or_folder: str | os.PathLike[str],
    weights: str | None = None,
    adapters: Mapping[str, str | os.PathLike[str]] | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    *,
    group_size: int | None = None,
    zero_point: bool = False,
    activations: str | None = None,
    slots: int = 16,
    max_rank: int = 256,
) -> Any:
    """Load a Transformers causal language model whose linear layers are linfuse's.

    The result is an instance of the checkpoint's Transformers class. It gains `load_adapter`
    and `unload_adapter`, and its `forward` and `generate` take `adapter_names`: for each row,
    the name of an adapter or "__base__".

    Args:
        name_or_folder: A model's name on the Hugging Face Hub, or its folder.
        weights: None keeps the checkpoint's format; "int8" quantises all but the output head.
        adapters: PEFT LoRA folders or Hub names, by the names that will select them.
        dtype: The type of activations, adapters and dense weights; the checkpoint's by default.
        device: Where the model runs; PyTorch's default device by default.
        group_size, zero_point, activations: As in `pack`.
        slots: How many adapters are on the device at once. Any number may be loaded.
        max_rank: The highest rank that an adapter may have.
    """
    options = LayerOptions(
        format="dense" if weights is None else weights,
        group_size=group_size,
        zero_point=zero_point,
        activations=activations,
        slots=slots,
        max_rank=max_rank,
        device=_usable_device(device),
    )
    # Whatever can fail without the model does so first: a checkpoint may take minutes.
    _check_options(options, dtype)
    first_adapters = _read_adapters({} if adapters is None else adapters)

    model = _read_checkpoint(os.path.expanduser(name_or_folder), dtype)
    layers = convert_model(model, options)
    if not layers:
        raise ValueError(f"load_model: {type(model).__name__} has no linear layer to replace")
    registry = attach_adapters(model, layers)
    for name, adapter in first_adapters.items():
        registry.load(name, adapter)
    return model.eval()


def _usable_device(device: torch.device | str | None) -> torch.device:
    expected = "expected 'cpu', 'cuda' or 'cuda:N'"
    try:
        chosen = torch.get_default_device() if device is None else torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"load_model: device is {device!r}, {expected}") from error
    if chosen.type == "cpu":
        return torch.device("cpu")
    if chosen.type != "cuda":
        raise ValueError(f"load_model: device is '{chosen}', {expected}")
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (chosen.index or 0) >= gpus:
        raise ValueError(f"load_model: device is '{chosen}', but PyTorch sees {gpus} GPUs")
    return torch.empty(0, device=chosen).device


def _check_options(options: LayerOptions, dtype: torch.dtype | None) -> None:
    if dtype is not None and dtype not in _DTYPES:
        raise ValueError(f"load_model: dtype is {dtype!r}, expected None or one of {_DTYPES}")
    try:
        options.pack(torch.ones(1, _SAMPLE_WIDTH, dtype=torch.float16, device="cpu"))
        options.pool(_SAMPLE_WIDTH, [1], torch.float16)
    except ValueError as error:
        raise ValueError(f"load_model: {error}") from error


def _read_adapters(folders: Mapping[str, str | os.PathLike[str]]) -> dict[str, Adapter]:
    if not isinstance(folders, Mapping):
        raise TypeError(f"load_model: adapters is {folders!r}, expected {{name: folder}}")
    adapters = {}
    for name, folder in folders.items():
        check_adapter_name(name)
        with naming_adapter(name):
            adapters[name] = read_adapter(folder)
    return adapters


def read_config(source: str) -> Any:
    source = os.path.expanduser(source)
    if Path(source, CONFIG_FILE).exists():
        raise _is_an_adapter(source)
    if not Path(source).exists() and (os.path.isabs(source) or source.startswith(".")):
        raise FileNotFoundError(f"load_model: the folder {source} does not exist")
    return AutoConfig.from_pretrained(source, trust_remote_code=False)


def _is_an_adapter(source: str) -> ValueError:
    return ValueError(
        f"load_model: {source} holds an adapter; load its base model, with "
        f"adapters={{name: folder}}"
    )


def _read_checkpoint(source: str, dtype: torch.dtype | None) -> PreTrainedModel:
    config = read_config(source)
    if quantization := getattr(config, "quantization_config", None):
        raise ValueError(
            f"load_model: {source} is already quantised (quant_method "
            f"{quantization.get('quant_method')!r}), which is not supported; load the original "
            "with weights='int8'"
        )
    with torch.device("cpu"):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            source, dtype=dtype or "auto", output_loading_info=True, trust_remote_code=False
        )
    model, report = loaded
    # Where PEFT is installed, Transformers applies an adapter that a hub repository contains.
    if getattr(model, "_hf_peft_config_loaded", False):
        raise _is_an_adapter(source)
    if missing := list(report["missing_keys"]):
        raise ValueError(f"load_model: {source} has no weights for {abridged(missing)}")
    frozen: PreTrainedModel = model.requires_grad_(False)
    return frozen
