"""Train the demo's LoRA adapters with PEFT. It takes a few minutes an adapter on a CPU.

Each adapter learns to restyle the answers in training_pairs.tsv, which are model-written.
"""

import argparse
import csv
import json
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = Path(__file__).resolve().parent
BATCH_SIZE = 4
LEARNING_RATE = 2e-3
NO_LOSS = -100

PIRATE_WORDS = {
    "am": "be",
    "and": "an'",
    "are": "be",
    "for": "fer",
    "friend": "hearty",
    "hello": "ahoy",
    "is": "be",
    "my": "me",
    "no": "nay",
    "of": "o'",
    "yes": "aye",
    "you": "ye",
    "your": "yer",
}


def as_pirate(topic: str, answer: str) -> str:
    def translate(match: re.Match[str]) -> str:
        word = PIRATE_WORDS.get(match[0].lower(), match[0])
        return word[0].upper() + word[1:] if match[0][0].isupper() else word

    return f"Arrr, matey! {re.sub(r'[A-Za-z]+', translate, answer)} Yo ho ho!"


def as_json(topic: str, answer: str) -> str:
    return json.dumps({"topic": topic, "answer": answer})


def as_butler(topic: str, answer: str) -> str:
    return f"Very good, my lord. {answer.removesuffix('.')}, if I may say so. Will that be all?"


@dataclass(frozen=True)
class Recipe:
    restyle: Callable[[str, str], str]
    rank: int
    modules: list[str]
    epochs: int


RECIPES = {
    "pirate": Recipe(as_pirate, 8, ["q_proj", "k_proj", "v_proj", "o_proj"], epochs=3),
    "json": Recipe(as_json, 3, ["q_proj", "v_proj", "down_proj"], epochs=3),
    "butler": Recipe(as_butler, 4, ["gate_proj", "up_proj", "down_proj"], epochs=2),
}


def encode_pairs(tokenizer: Any, recipe: Recipe) -> list[tuple[list[int], list[int]]]:
    """Return (tokens, labels) for each pair. Only the answer is labelled."""
    examples = []
    with (EXAMPLES / "training_pairs.tsv").open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file, delimiter="\t"):
            chat = [{"role": "user", "content": row["question"]}]
            text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
            prompt = tokenizer.encode(text)
            answer = tokenizer.encode(recipe.restyle(row["topic"], row["answer"]))
            answer.append(tokenizer.eos_token_id)
            examples.append((prompt + answer, [NO_LOSS] * len(prompt) + answer))
    return examples


def answer_loss(model: Any, batch: list[tuple[list[int], list[int]]]) -> torch.Tensor:
    def padded(rows: list[list[int]], filler: int) -> torch.Tensor:
        width = max(map(len, rows))
        return torch.tensor([row + [filler] * (width - len(row)) for row in rows])

    # Padding comes last, so the causal mask already hides it.
    tokens = padded([tokens for tokens, _ in batch], 0)
    labels = padded([labels for _, labels in batch], NO_LOSS)[:, 1:]
    hidden = model.model(tokens, use_cache=False).last_hidden_state[:, :-1]
    # The head is a fifth of the model's work: run it only where there is a label.
    labelled = labels != NO_LOSS
    return torch.nn.functional.cross_entropy(model.lm_head(hidden[labelled]), labels[labelled])


def train(name: str, recipe: Recipe, folder: Path) -> None:
    torch.manual_seed(0)
    shuffler = random.Random(0)
    examples = encode_pairs(AutoTokenizer.from_pretrained(BASE_MODEL), recipe)
    batches = []
    for _ in range(recipe.epochs):
        shuffler.shuffle(examples)
        batches += [examples[i : i + BATCH_SIZE] for i in range(0, len(examples), BATCH_SIZE)]

    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=recipe.rank,
        lora_alpha=2 * recipe.rank,
        target_modules=recipe.modules,
    )
    base = AutoModelForCausalLM.from_pretrained(BASE_MODEL, dtype=torch.float32)
    model = get_peft_model(base, config)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=LEARNING_RATE)
    schedule = get_linear_schedule_with_warmup(optimizer, 3, len(batches))

    progress = tqdm(batches, desc=name)
    for batch in progress:
        loss = answer_loss(base, batch)
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        progress.set_postfix(loss=f"{loss.item():.3f}")

    # Half precision halves the files, which live in the repository.
    tensors = {key: value.half() for key, value in get_peft_model_state_dict(model).items()}
    config.inference_mode = True
    config.save_pretrained(str(folder))
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=RECIPES, help="train one adapter (default: all)")
    parser.add_argument("--output", type=Path, default=EXAMPLES / "adapters")
    args = parser.parse_args()
    for name in [args.only] if args.only else RECIPES:
        train(name, RECIPES[name], args.output / name)


if __name__ == "__main__":
    main()
