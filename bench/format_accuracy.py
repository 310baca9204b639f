"""Quantise a model to int8, fp8 and int4, and compare size and predictions with the original's."""

import argparse
import tempfile
from pathlib import Path

import torch
import transformers
from tqdm import tqdm

from linfuse._checkpoint.stored_layers import PackScheme
from linfuse._cli.table import format_table
from linfuse._hf import load_model
from linfuse._hf.checkpoint.writer import write_quantized

TEXT = Path(__file__).with_name("perplexity_text.txt")
SCHEMES = [
    PackScheme("int8"),
    PackScheme("int8", 64),
    PackScheme("int8", activations="int8"),
    PackScheme("fp8"),
    PackScheme("fp8", activations="fp8"),
    PackScheme("int4", 32, zero_point=True),
    PackScheme("int4", 32),
    PackScheme("int4", 64, zero_point=True),
    PackScheme("int4", 64),
    PackScheme("int4"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=TEXT, help="it must fit the model's context")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(args.text.read_text(encoding="utf-8"), return_tensors="pt").input_ids

    def predict(source: str | Path) -> torch.Tensor:
        model = load_model(source, dtype=torch.float32, device=args.device)
        logits: torch.Tensor = model(tokens.to(args.device)).logits[0, :-1]
        return logits.log_softmax(-1).cpu()

    original = predict(args.model)

    def row(name: str, size: int, error: float, predicted: torch.Tensor) -> dict[str, object]:
        divergence = (original.exp() * (original - predicted)).sum(-1).mean()
        return {
            "format": name,
            "MiB": round(size / 2**20),
            "weight error": f"{error:.2%}",
            "perplexity": torch.nn.functional.nll_loss(predicted, tokens[0, 1:]).exp().item(),
            "KL divergence": f"{divergence:.4f}",
        }

    rows = []
    for scheme in tqdm(SCHEMES, desc="Formats", leave=False, disable=None):
        with tempfile.TemporaryDirectory() as folder:
            report = write_quantized(args.model, scheme, folder)
            rows.append(
                row(str(scheme), report.bytes_after, report.error.relative, predict(folder))
            )
    print(f"{tokens.numel()} tokens")
    print(format_table([row("original", report.bytes_before, 0, original), *rows]))


if __name__ == "__main__":
    main()
