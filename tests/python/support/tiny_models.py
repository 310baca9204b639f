"""Tiny random checkpoints with adapters, and PEFT as the judge of what they should compute."""

import warnings
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

import linfuse

VOCABULARY = 101
MIXED = ["wide", "__base__", "narrow", "wide"]

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GATED = {"num_key_value_heads": 2, "intermediate_size": 70}
# For each family: its config, and the modules of an adapter that covers fused layers in part.
FAMILIES = {
    "llama": ({**_GATED, "tie_word_embeddings": True}, ["q_proj", "v_proj", "up_proj"]),
    "mistral": ({**_GATED, "sliding_window": 5}, ["k_proj", "gate_proj"]),
    "qwen2": (_GATED, ["v_proj", "down_proj"]),
    "qwen3": ({**_GATED, "head_dim": 16}, ["q_proj", "k_proj", "o_proj"]),
    "gemma": ({**_GATED, "head_dim": 12}, ["k_proj", "up_proj"]),
    "gpt2": ({}, ["c_attn", "c_fc"]),
    "gpt_neox": ({"intermediate_size": 70}, ["query_key_value"]),
}


@contextmanager
def without_peft_advice():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="peft")
        yield


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    adapters: dict

    def load(self, **options):
        options = {"adapters": self.adapters, "dtype": torch.float32, **options}
        return linfuse.load_model(self.folder, **options)

    def peft(self, device="cpu", adapters=None, dtype=torch.float32):
        base = AutoModelForCausalLM.from_pretrained(self.folder, dtype=dtype)
        (first_name, first_folder), *others = (adapters or self.adapters).items()
        with without_peft_advice():
            model = PeftModel.from_pretrained(base, first_folder, first_name, torch_device="cpu")
            for name, folder in others:
                model.load_adapter(folder, name, torch_device="cpu")
        return model.to(device).eval().requires_grad_(False)


class TinyModels(dict):
    """Writes each family's checkpoint when it is first asked for."""

    def __init__(self, root):
        super().__init__()
        self.root = root

    def __missing__(self, family):
        folder = save_model(self.root / family / "base", family)
        narrow = {"r": 3, "lora_alpha": 5, "target_modules": FAMILIES[family][1]}
        wide = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"}
        adapters = {
            "narrow": save_adapter(folder, self.root / family / "narrow", **narrow),
            "wide": save_adapter(folder, self.root / family / "wide", **wide),
        }
        self[family] = Checkpoint(folder, adapters)
        return self[family]


def save_model(folder, family, **overrides):
    torch.manual_seed(0)
    fields = FAMILIES[family][0] if family in FAMILIES else {}
    config = AutoConfig.for_model(family, **{**_COMMON, **fields, **overrides})
    model = AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(folder)
    return folder


def base_model(folder, labels=None):
    if labels is None:
        return AutoModelForCausalLM.from_pretrained(folder)
    return AutoModelForSequenceClassification.from_pretrained(folder, num_labels=labels)


def save_adapter(base_folder, folder, labels=None, **fields):
    base = base_model(base_folder, labels)
    task = "CAUSAL_LM" if labels is None else "SEQ_CLS"
    torch.manual_seed(1)
    with without_peft_advice():
        model = get_peft_model(base, LoraConfig(task_type=task, **fields))
        for name, parameter in model.named_parameters():
            # PEFT starts from the base model's function, which would hide nearly every mistake.
            if "lora_B" in name or "lora_embedding" in name:
                torch.nn.init.normal_(parameter, std=0.1)
            elif "lora_magnitude_vector" in name:
                parameter.data *= torch.empty_like(parameter).uniform_(0.5, 1.5)
            elif "modules_to_save" in name:
                parameter.data += 0.05 * torch.randn_like(parameter)
        model.save_pretrained(folder)
    return folder


def peft_alone(base, adapter, config=None):
    """PEFT can't mix every kind in a batch, so this has one adapter, or None, for all rows."""
    model = base
    if adapter is not None:
        with without_peft_advice():
            model = PeftModel.from_pretrained(base, adapter, config=config, torch_device="cpu")
    return model.eval().requires_grad_(False)


def random_tokens(rows=4, length=7, device="cpu"):
    generator = torch.Generator().manual_seed(2)
    return torch.randint(3, VOCABULARY, (rows, length), generator=generator, device="cpu").to(
        device
    )


def word_tokenizer(**options):
    """Its words are w3, w4 and so on."""
    words = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(3, VOCABULARY))]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>", **options)


def left_padded_batch(device="cpu"):
    tokens = random_tokens(device=device)
    tokens[1, :2] = 0
    tokens[2, :4] = 0
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long()}


def assert_logits_close(actual, expected, fraction=1e-4):
    """Every logit is within `fraction` of the largest expected one. A NaN fails."""
    limit = fraction * expected.abs().max().item()
    torch.testing.assert_close(actual.float(), expected.float(), rtol=0, atol=limit)
