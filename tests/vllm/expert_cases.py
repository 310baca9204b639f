"""Tiny mixtures of experts, and adapters on their experts in each form that vLLM loads."""

import json
import shutil
from dataclasses import dataclass

import torch
from cases import ROUNDING, TOKENS, Case, account
from four_bit_floats import random_mxfp4
from safetensors.torch import load_file, save_file
from stored_checkpoints import Stored, save
from tiny_models import Checkpoint, base_model, peft_alone, save_adapter, save_model

EXPERTS, HIDDEN, WIDTH = 4, 128, 256
HALF, HALF_ROUNDING = {"dtype": "float16"}, 0.03
BFLOAT, BFLOAT_ROUNDING = {"dtype": "bfloat16"}, 0.1
_SIZES = {"hidden_size": HIDDEN, "num_hidden_layers": 1, "vocab_size": 128, "head_dim": 64}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "tie_word_embeddings": False}
_SIZES |= {"initializer_range": 0.05}
_FAMILIES = {
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": WIDTH},
    "mixtral": {"num_local_experts": EXPERTS, "intermediate_size": WIDTH, "sliding_window": None},
    "qwen2_moe": {
        "num_experts": EXPERTS,
        "moe_intermediate_size": WIDTH,
        "shared_expert_intermediate_size": 128,
    },
    "glm4_moe": {
        "n_routed_experts": EXPERTS,
        "moe_intermediate_size": WIDTH,
        "first_k_dense_replace": 0,
        "routed_scaling_factor": 1.5,
    },
    # Two ranks get two blocks of MXFP4 and one, and both sizes get padded.
    "gpt_oss": {"num_local_experts": EXPERTS, "intermediate_size": 96},
}
_RANKS = {"narrow": 3, "wide": 8}
_STACKED_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


def expert_model(folder, family="qwen3_moe", choices=EXPERTS, **fields):
    """In 16 bits, a near tie could send a token to other experts than PEFT's: so all are chosen."""
    sizes = _SIZES | _FAMILIES[family] | {"num_experts_per_tok": choices} | fields

    def with_router_biases(tensors):
        biases = (key for key in tensors if key.endswith("e_score_correction_bias"))
        return tensors | {key: 0.1 * torch.randn(EXPERTS) for key in biases}

    return edit_tensors(save_model(folder, family, **sizes), with_router_biases)


def edit_tensors(folder, change, name="model.safetensors"):
    tensors = change(load_file(folder / name))
    save_file(
        {key: each.contiguous() for key, each in tensors.items()}, folder / name, {"format": "pt"}
    )
    return folder


def parameter_adapters(base, root):
    """PEFT's `target_parameters`."""
    targets = {"target_modules": ["q_proj"]}
    targets["target_parameters"] = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    return {
        name: save_adapter(base, root / name, r=rank, lora_alpha=4 * rank, **targets)
        for name, rank in _RANKS.items()
    }


def module_adapters(base, root, shared=False, router=False):
    """A module for each projection. With `shared`, the factors that face x and y are all alike."""
    weights = load_file(base / "model.safetensors")
    layers = [
        key.removesuffix(".weight") for key in weights if "experts." in key or "q_proj" in key
    ]
    layers = [name for name in layers if f"{name}.weight" in weights]
    layers += ["model.layers.0.mlp.gate"] * router
    torch.manual_seed(1)
    for name, rank in _RANKS.items():
        tensors, first = {}, {}
        for layer in layers:
            n, k = weights[f"{layer}.weight"].shape
            projection = layer.rpartition(".")[2]
            for side, shape in ("A", (rank, k)), ("B", (n, rank)):
                factor = 0.1 * torch.randn(shape)
                if shared and side == "AB"[projection == "down_proj"]:
                    factor = first.setdefault(projection, factor).clone()
                tensors[f"base_model.model.{layer}.lora_{side}.weight"] = factor
        (root / name).mkdir(parents=True)
        save_file(tensors, root / name / "adapter_model.safetensors")
        config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": 12}
        config["target_modules"] = sorted({layer.rpartition(".")[2] for layer in layers})
        (root / name / "adapter_config.json").write_text(json.dumps(config))
    return {name: root / name for name in _RANKS}


def stacked_adapters(adapters, root):
    """Those of `module_adapters` with `shared`, with each shared factor stored once."""

    def stack(tensors):
        stacked = {key: each for key, each in tensors.items() if "experts." not in key}
        for key in [key for key in tensors if "experts.0." in key]:
            projection, side = key.split(".")[-3:-1]
            is_shared = side[-1] == "AB"[projection == "down_proj"]
            numbers = range(1 if is_shared else EXPERTS)
            factors = [tensors[key.replace("experts.0.", f"experts.{e}.")] for e in numbers]
            stacked[key.replace(f"0.{projection}", _STACKED_NAMES[projection])] = torch.stack(
                factors
            )
        return stacked

    copies = {name: shutil.copytree(folder, root / name) for name, folder in adapters.items()}
    return {
        name: edit_tensors(each, stack, "adapter_model.safetensors")
        for name, each in copies.items()
    }


def of_experts(result):
    return account(result).partition(". On its expert layers: ")[2]


@dataclass
class ExpertCase(Case):
    tolerance: float = ROUNDING

    @classmethod
    def plain(cls, folder, adapters, **options):
        return cls(*[Checkpoint(folder, adapters)] * 2, options)

    @classmethod
    def stored(cls, folder, adapters, root, method, tolerance=HALF_ROUNDING, **options):
        settings, make = method
        skipped = "modules_to_not_convert" if settings["quant_method"] == "fp8" else "ignore"
        settings = settings | {skipped: ["lm_head", "model.layers.0.mlp.gate"]}
        stored = Stored(Checkpoint(folder, adapters), root, (settings, make))
        exact = save(root / "dequantised", stored.dense_config, stored.dense)
        checkpoints = (Checkpoint(each, adapters) for each in (stored.save(), exact))
        return cls(*checkpoints, HALF | options, tolerance=tolerance)

    @classmethod
    def gpt_oss_in_mxfp4(cls, folder, adapters, root, **options):
        config = json.loads((folder / "config.json").read_text())
        dense = load_file(folder / "model.safetensors")
        tensors = dict(dense)
        for key in [key for key in dense if key.endswith(("gate_up_proj", "down_proj"))]:
            layer, exponents = random_mxfp4(*tensors.pop(key).mT.shape)
            dense[key] = layer.weight().mT
            tensors[f"{key}_blocks"] = layer.octets().unflatten(-1, (-1, 16))
            tensors[f"{key}_scales"] = exponents
        quantised = config | {"quantization_config": {"quant_method": "mxfp4"}}
        folders = save(root / "quantised", quantised, tensors), save(root / "exact", config, dense)
        checkpoints = (Checkpoint(each, adapters) for each in folders)
        return cls(*checkpoints, BFLOAT | options, tolerance=BFLOAT_ROUNDING)

    def job(self):
        job = super().job()
        return job | {"warm_up": bool(job["adapters"])}

    def errors(self, rows, exact=None):
        """PEFT can't mix adapters on experts, so each gets a model of its own."""
        exact = exact or self.exact
        models = {
            name: peft_alone(base_model(exact.folder).float(), exact.adapters.get(name))
            for name in set(self.names) - {self.spoiled}
        }
        for prompt, name, row in zip(self.prompts, self.names, rows, strict=True):
            if name in models:
                tokens = torch.tensor([prompt + row["tokens"][:-1]])
                logits = models[name](input_ids=tokens).logits[0, -TOKENS:]
                yield (torch.tensor(row["logprobs"]) - logits.log_softmax(-1)).abs().max().item()

    def check(self, result, rows="rows", exact=None):
        super().check(result, self.tolerance, rows, exact)
