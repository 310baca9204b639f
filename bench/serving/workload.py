"""A Llama or a Qwen3-MoE with seeded random weights, its adapters, and requests for them."""

import json
import random
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

SLOTS, RANK = 8, 16
LOAD_ADAPTERS, LOAD_RANKS = 64, (8, 16, 32, 64)
_WEIGHT_DEVIATION = 0.01
# Of the random codes, so that every format's weights are of one size.
_CODE_DEVIATIONS = {"int8": 74, "int4": 4.3, "fp8": 64, "fp8block": 64}
_FP8 = {"type": "float", "num_bits": 8}
SCHEMES: dict[str, dict[str, Any]] = {
    "bf16": {},
    "int8": {"weights": {"type": "int", "num_bits": 8, "strategy": "channel"}},
    "int4": {"weights": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}},
    "fp8": {
        "weights": {**_FP8, "strategy": "channel"},
        "input_activations": {**_FP8, "strategy": "token", "dynamic": True},
    },
    "fp8block": {
        "weights": {**_FP8, "strategy": "block", "block_structure": [128, 128]},
        "input_activations": {**_FP8, "strategy": "group", "group_size": 128, "dynamic": True},
    },
}


@dataclass(frozen=True)
class Model:
    hidden: int
    inner: int
    layers: int
    heads: int
    kv_heads: int
    vocabulary: int
    batches: tuple[int, ...]
    prompt: int
    steps: int
    prompts_under_load: tuple[int, int]
    requests_under_load: int
    kv_cache_mib: int
    experts: int = 0  # each is then `inner` wide
    choices: int = 0
    head_size: int = 128


MODELS = {
    "8b": Model(4096, 14336, 32, 32, 8, 128256, (1, 32, 128), 128, 64, (50, 2000), 256, 4200),
    "tiny": Model(256, 512, 2, 4, 2, 1024, (1, 3), 8, 2, (5, 20), 12, 64, head_size=64),
    # With no requests under load, whose 64 adapters would take 200 GB.
    "30b-a3b": Model(2048, 768, 48, 32, 4, 151936, (1, 32), 128, 64, (0, 0), 0, 1100, 128, 8),
    "tiny-experts": Model(256, 128, 2, 4, 2, 1024, (1, 3), 8, 2, (0, 0), 0, 64, 6, 2),
}


def write_config(folder: Path, model: Model, weights: str) -> None:
    config: dict[str, Any] = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "hidden_size": model.hidden,
        "intermediate_size": model.inner,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "vocab_size": model.vocabulary,
        "max_position_embeddings": 8192,
        "rope_theta": 500000.0,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
    }
    if model.experts:
        config |= {
            "architectures": ["Qwen3MoeForCausalLM"],
            "model_type": "qwen3_moe",
            "head_dim": model.head_size,
            "moe_intermediate_size": model.inner,
            "num_experts": model.experts,
            "num_experts_per_tok": model.choices,
            "norm_topk_prob": True,
        }
    if scheme := SCHEMES[weights]:
        config["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": "float-quantized" if "fp8" in weights else "pack-quantized",
            "config_groups": {"group_0": {"targets": ["Linear"], **scheme}},
            "ignore": ["lm_head", r"re:.*mlp\.gate$"],
        }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))


def adapter_folder(root: Path, number: int, rank: int) -> Path:
    return root / f"adapter-{number}-rank-{rank}"


def write_adapter(root: Path, model: Model, number: int, rank: int) -> None:
    folder = adapter_folder(root, number, rank)
    if (folder / "adapter_config.json").exists():
        return
    hidden, inner = model.hidden, model.inner
    q, kv = model.head_size * model.heads, model.head_size * model.kv_heads
    widths = zip("qkv", (q, kv, kv), strict=True)
    shapes = {f"self_attn.{letter}_proj": (hidden, n) for letter, n in widths}
    shapes["self_attn.o_proj"] = q, hidden
    for mlp in [f"mlp.experts.{expert}" for expert in range(model.experts)] or ["mlp"]:
        shapes |= {f"{mlp}.{name}_proj": (hidden, inner) for name in ("gate", "up")}
        shapes[f"{mlp}.down_proj"] = inner, hidden
    seeded = torch.Generator().manual_seed(number)
    tensors = {
        f"base_model.model.model.layers.{layer}.{name}.lora_{side}.weight": (
            0.015 * torch.randn(shape, generator=seeded)
        ).bfloat16()
        for layer in range(model.layers)
        for name, (k, n) in shapes.items()
        for side, shape in (("A", (rank, k)), ("B", (n, rank)))
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = sorted({name.rpartition(".")[2] for name in shapes})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * RANK, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def seed_parameter(name: str, data: torch.Tensor, weights: str) -> None:
    """vLLM's dummy loader leaves packed codes unset, so two engines could not be compared."""
    seeded = torch.Generator(data.device).manual_seed(zlib.crc32(name.encode()))
    if name.endswith("weight_packed"):
        octets = data.view(torch.uint8)
        octets.random_(1, 256 if weights == "int8" else 16, generator=seeded)
        if weights == "int4":  # codes from 1 to 15 have the mean 8, which stands for zero
            octets += 16 * torch.empty_like(octets).random_(1, 16, generator=seeded)
    elif name.endswith("weight_scale"):
        data.uniform_(0.5, 1.5, generator=seeded)
        data *= _WEIGHT_DEVIATION / _CODE_DEVIATIONS[weights]
    elif data.dtype == torch.float8_e4m3fn:
        wide = torch.empty_like(data, dtype=torch.bfloat16)
        data.copy_(wide.normal_(0, _CODE_DEVIATIONS["fp8"], generator=seeded).clamp_(-448, 448))
    elif "norm" in name:
        data.fill_(1)
    elif data.is_floating_point() and data.ndim >= 2:
        data.normal_(0, 1 if "embed" in name else _WEIGHT_DEVIATION, generator=seeded)


@dataclass(frozen=True)
class Arrival:
    seconds: float
    adapter: int
    prompt: list[int]


def arrivals(model: Model, per_second: float) -> list[Arrival]:
    """A Poisson process, with prompts of uniform length and every adapter equally likely."""
    seeded, now, drawn = random.Random(0), 0.0, []
    for _ in range(model.requests_under_load):
        now += seeded.expovariate(per_second)
        length = seeded.randint(*model.prompts_under_load)
        prompt = seeded.choices(range(10, model.vocabulary), k=length)
        drawn.append(Arrival(now, seeded.randrange(LOAD_ADAPTERS), prompt))
    return drawn
