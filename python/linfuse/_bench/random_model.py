"""A checkpoint and PEFT adapters of a real model's size, with random weights."""

import json
import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, LlamaConfig

from linfuse._hf.conversion import adaptable_layers

# Of the base layer's output. Much less, and the wrong adapter would pass for rounding error.
_ADAPTER_STRENGTH = 0.5
_LARGEST_CODE = 127


def llama_3_8b() -> Any:
    fields: dict[str, Any] = {
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0},
    }
    return LlamaConfig(**fields)


def write_model(
    folder: Path, config: Any, dtype: torch.dtype, device: torch.device
) -> dict[str, tuple[int, int]]:
    """Returns the inputs and outputs of each linear layer but the head."""
    with device:  # a GPU draws billions of values far sooner
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    head = model.get_output_embeddings()
    layers = {
        n: s for n, s in adaptable_layers(model).items() if model.get_submodule(n) is not head
    }
    # Weights that int8 holds exactly, as a deep random model magnifies their rounding.
    step = 2.0 ** round(math.log2(config.initializer_range * math.sqrt(3) / _LARGEST_CODE))
    for name in layers:
        weight = model.get_parameter(f"{name}.weight").detach()
        weight.random_(-_LARGEST_CODE, _LARGEST_CODE + 1).mul_(step)
    model.save_pretrained(folder)
    return layers


def write_adapter(
    folder: Path, config: Any, layers: dict[str, tuple[int, int]], rank: int, dtype: torch.dtype
) -> None:
    spread = _ADAPTER_STRENGTH * config.initializer_range
    tensors = {}
    for name, (k, n) in layers.items():
        a, b = spread * torch.randn(rank, k), torch.randn(n, rank) / math.sqrt(rank)
        tensors[f"base_model.model.{name}.lora_A.weight"] = a.to(dtype)
        tensors[f"base_model.model.{name}.lora_B.weight"] = b.to(dtype)
    fields = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": rank,
        "target_modules": list(layers),
    }
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(fields), encoding="utf-8")
