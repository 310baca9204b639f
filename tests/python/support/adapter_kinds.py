"""One adapter of each kind that PEFT saves, for a tiny model, and what PEFT makes of each."""

import functools

import torch
from peft import LoraConfig
from tiny_models import FAMILIES, base_model, peft_alone, save_adapter

BASE = "__base__"


def kinds_of(family):
    embedding = "wte" if family == "gpt2" else "embed_tokens"
    some = FAMILIES[family][1]
    ends = [embedding, "lm_head"]
    return {
        "plain": {"target_modules": "all-linear", "r": 4},
        "rslora": {"target_modules": some, "use_rslora": True, "r": 5, "lora_alpha": 7},
        "patterns": {
            "target_modules": some,
            "rank_pattern": {some[0]: 3},
            "alpha_pattern": {some[1]: 20},
        },
        "dora": {"target_modules": "all-linear", "use_dora": True, "lora_alpha": 12},
        "partial_dora": {"target_modules": some, "use_dora": True, "use_rslora": True},
        "lora_bias": {"target_modules": [*some, "lm_head"], "lora_bias": True, "lora_alpha": 20},
        "embedding": {"target_modules": [embedding], "r": 3, "lora_alpha": 9},
        "head": {"target_modules": ["lm_head"]},
        "dora_ends": {"target_modules": ends, "use_dora": True, "lora_alpha": 12},
        "tied_ends": {"target_modules": ends, "ensure_weight_tying": True},
        "saved_head": {"target_modules": [*some, embedding], "modules_to_save": ["lm_head"]},
        "saved_ends": {"target_modules": some, "modules_to_save": ends},
        "saved_tied": {
            "target_modules": some,
            "modules_to_save": ["lm_head"],
            "ensure_weight_tying": True,
        },
    }


KINDS = list(kinds_of("llama"))


class Kinds:
    def __init__(self, checkpoint, family, root):
        self.root = root
        self.checkpoint = checkpoint
        self.fields = kinds_of(family)
        self.folder = functools.cache(self._save)
        self.peft = functools.cache(self._peft)

    def load(self, *kinds, **options):
        adapters = {kind: self.folder(kind) for kind in kinds if kind != BASE}
        return self.checkpoint.load(adapters=adapters, **options)

    def expected(self, names, run):
        """Row i of `run` on PEFT with names[i] alone; a name may have several rows."""
        by_name = {name: run(self.peft(name)).chunk(len(names)) for name in set(names)}
        return torch.cat([by_name[name][row] for row, name in enumerate(names)])

    def _save(self, kind):
        return save_adapter(self.checkpoint.folder, self.root / kind, **self.fields[kind])

    def _peft(self, kind):
        base = base_model(self.checkpoint.folder)
        if kind == BASE:
            return peft_alone(base, None)
        # From the config that it saves for GPT-2, PEFT would skip the head that it trained.
        tied = self.fields[kind].get("ensure_weight_tying")
        config = LoraConfig(task_type="CAUSAL_LM", **self.fields[kind]) if tied else None
        return peft_alone(base, self.folder(kind), config)
