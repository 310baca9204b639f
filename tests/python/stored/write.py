"""Writes what users can store, for a release to leave beside this file: `python write.py FOLDER`.

test_stored_files.py opens every such folder. Never write one again with a later linfuse.
"""

import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import linfuse

N, K = 4, 128
COMMANDS = {
    "int4": ["--format", "int4", "--group-size", "32", "--zero-point"],
    "int8": ["--format", "int8", "--activations", "int8"],
    "fp8": ["--format", "fp8"],
}
# Releases differ in which of their layers they quantise and stack.
FAMILIES = {
    "gemma2": {},
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 2},
    "hunyuan_v1_moe": {"num_experts": 2, "moe_topk": 2},
    "mamba": {"state_size": 4},
    "qwen2_moe": {
        **{"num_experts": 2, "num_experts_per_tok": 2},
        **{"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    },
}


def weights():
    matrix, codes = torch.randn(N, K), torch.randint(-8, 8, (N, K), dtype=torch.int8)
    scales = torch.rand(N, K // 32) + 0.5
    return {
        "dense": linfuse.pack(matrix.bfloat16(), gate="interleaved"),
        "int8": linfuse.pack(matrix, "int8", zero_point=True, gate="stacked"),
        "int8 in groups": linfuse.pack(matrix.half(), "int8", group_size=96),
        "int4": linfuse.pack(matrix.bfloat16(), "int4", group_size=32, zero_point=True),
        "int4 with large scales": linfuse.pack(1e4 * matrix.bfloat16(), "int4", group_size=64),
        "fp8": linfuse.pack(matrix, "fp8", activations="fp8"),
        "static W8A8": linfuse.pack_quantized(
            codes, scales[:, 0], activations="int8", activation_scale=0.03
        ),
        "activation order": linfuse.pack_quantized(
            codes, scales, format="int4", group_size=32, g_idx=torch.randperm(K) // 32
        ),
    }


def write_layers(folder):
    packed = weights()
    layers = {
        name: linfuse.nn.Linear(weight, torch.randn(N).to(weight.dtype), activation="silu")
        for name, weight in packed.items()
    }
    (folder / "weights.pickle").write_bytes(pickle.dumps(packed))
    torch.save(layers, folder / "layers.pt")
    torch.save({name: layer.state_dict() for name, layer in layers.items()}, folder / "states.pt")
    x = torch.randn(2, K)
    return {
        "x": x,
        "described": {name: repr(weight) for name, weight in packed.items()},
        "matrices": {name: weight.dequantize(torch.float32) for name, weight in packed.items()},
        "outputs": {name: layer(x.to(packed[name].dtype)) for name, layer in layers.items()},
    }


def write_models(folder):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 16}
    heads = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = AutoConfig.for_model("llama", **sizes, **heads, initializer_range=0.2)
    tokens, logits = torch.tensor([[1, 5, 9, 3]]), {}
    with tempfile.TemporaryDirectory() as dense:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(dense)
        for name, options in COMMANDS.items():
            command = "quantize", dense, *options, "-o", folder / name
            subprocess.run([sys.executable, "-m", "linfuse", *command], check=True)
            model = linfuse.load_model(folder / name, dtype=torch.float32)
            logits[name] = model(tokens).logits
            if name == "int4":
                torch.save(model.state_dict(), folder / "int4_state.pt")
    return {"tokens": tokens, "logits": logits}


def write_families(folder):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
    tokens, saved = torch.tensor([[1, 5, 9, 3]]), {}
    for family, own in FAMILIES.items():
        fields = sizes | ({} if family == "mamba" else heads) | own | {"initializer_range": 0.2}
        with tempfile.TemporaryDirectory() as dense:
            config = AutoConfig.for_model(family, **fields)
            AutoModelForCausalLM.from_config(config).save_pretrained(dense)
            model = linfuse.load_model(dense, weights="int8", dtype=torch.float32)
        saved[family] = fields, dict(model.state_dict()), tokens, model(tokens).logits
    torch.save(saved, folder / "families.pt")


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    folder = Path(sys.argv[1])
    folder.mkdir()
    torch.save(write_layers(folder) | write_models(folder), folder / "expected.pt")
    write_families(folder)
