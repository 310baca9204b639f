"""A batch for the demo's model, with a row for each of the example adapters."""

import json

import torch
from tiny_models import Checkpoint
from transformers import AutoTokenizer
from truncate_model import MODEL

NAMES = ["pirate", "__base__", "json", "butler"]
QUESTIONS = ["Why is the sky blue?", "Name a fruit.", "How do I make tea?", "What is a volcano?"]


def with_adapters(model, folder):
    return Checkpoint(model, {name: folder / name for name in NAMES if name != "__base__"})


def mixed_batch(checkpoint, device):
    if checkpoint.folder == MODEL:
        tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
        chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
        batch = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
        )
        return {**batch.to(device), "adapter_names": NAMES}
    # The tokenizer would give tokens past a cut vocabulary.
    vocabulary = json.loads((checkpoint.folder / "config.json").read_text())["vocab_size"]
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(3, vocabulary, (len(NAMES), 24), generator=generator).to(device)
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "adapter_names": NAMES}
