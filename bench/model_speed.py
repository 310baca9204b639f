"""Generate the demo's mixed batch with linfuse and with PEFT, in turns, and compare tokens/s."""

import argparse
import json
import runpy
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

from linfuse._cli.argument_types import DTYPES
from linfuse._hf import load_model

DEMO = runpy.run_path(str(Path(__file__).resolve().parents[1] / "examples" / "demo.py"))
# Of the logits' range, on the prompts. Rounding weights to int8 moves them by a few percent.
LOGIT_TOLERANCE = 0.1


def load_peft(dtype: torch.dtype, device: str) -> Any:
    base = AutoModelForCausalLM.from_pretrained(DEMO["MODEL"], dtype=dtype)
    (first_name, first_folder), *others = DEMO["ADAPTERS"].items()
    model = PeftModel.from_pretrained(base, first_folder, first_name, torch_device="cpu")
    for name, folder in others:
        model.load_adapter(folder, name, torch_device="cpu")
    return model.to(device).eval()


def demo_batch(device: str) -> dict[str, Any]:
    names = ["__base__", *DEMO["ADAPTERS"]]
    chats = [[{"role": "user", "content": text}] for text in DEMO["PROMPTS"] for _ in names]
    tokenizer: Any = AutoTokenizer.from_pretrained(DEMO["MODEL"], padding_side="left")
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    return {**batch.to(device), "adapter_names": names * len(DEMO["PROMPTS"])}


def logit_error(model: Any, reference: Any, batch: dict[str, Any]) -> float:
    actual, expected = (m(**batch, logits_to_keep=1).logits.float() for m in (model, reference))
    return float((actual - expected).abs().max() / (expected.max() - expected.min()))


def tokens_per_second(model: Any, batch: dict[str, Any], tokens: int) -> float:
    """Every row makes the same number of tokens, so both sides do the same work."""
    start = time.perf_counter()
    output = model.generate(**batch, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens)
    rows = len(output.cpu())  # The copy waits for a GPU.
    return rows * tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", choices=DTYPES, default="fp32", help="for both sides")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    dtype, tokens = DTYPES[args.dtype], DEMO["MAX_NEW_TOKENS"]
    models = {
        "PEFT": load_peft(dtype, args.device),
        "linfuse int8": load_model(DEMO["MODEL"], "int8", DEMO["ADAPTERS"], dtype, args.device),
    }
    batch = demo_batch(args.device)
    speeds: dict[str, list[float]] = {name: [] for name in models}
    with torch.inference_mode():
        error = logit_error(models["linfuse int8"], models["PEFT"], batch)
        if not error <= LOGIT_TOLERANCE:
            raise SystemExit(f"the logits differ from PEFT's by {error:.1%} of their range")
        for model in models.values():
            tokens_per_second(model, batch, 2)  # Warm up.
        for _ in trange(args.rounds, desc="Timing", leave=False, disable=None):
            for name, model in models.items():
                speeds[name].append(tokens_per_second(model, batch, tokens))

    medians = {name: statistics.median(values) for name, values in speeds.items()}
    speedup = medians["linfuse int8"] / medians["PEFT"]
    print(
        f"{len(batch['adapter_names'])} rows of {tokens} new tokens, prompts included; "
        f"{args.dtype} on {args.device}, {torch.get_num_threads()} threads"
    )
    for name, values in speeds.items():
        print(f"{name:13}{medians[name]:8.1f} tokens/s ({min(values):.1f} to {max(values):.1f})")
    print(f"linfuse is {speedup:.2f} times as fast; logits differ by {error:.1%} of their range")
    if args.json:
        results = {"tokens_per_second": speeds, "speedup": speedup, "logit_error": error}
        args.json.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
