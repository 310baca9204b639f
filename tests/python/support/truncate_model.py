"""Cut the demo's model and adapters down to a byte budget, for a machine with no network.

It keeps the first layers and the first tokens of the vocabulary, with their real weights. Give
the folder to test_real_model.py in the environment variable LINFUSE_TEST_MODEL.
"""

import argparse
import re
import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTERS = Path(__file__).resolve().parents[3] / "examples" / "adapters"
ADAPTER_TENSORS = "adapter_model.safetensors"
ALLOWANCE_FOR_HEADERS = 64 * 1024


def first_layers(tensors, count):
    def layer(key):
        match = re.search(r"\.layers\.(\d+)\.", key)
        return int(match[1]) if match else -1

    return {key: tensor for key, tensor in tensors.items() if layer(key) < count}


def truncate(output, budget, vocabulary):
    """Write the model, with its adapters in adapters/, and return how many layers it has."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="auto")
    if not model.config.eos_token_id < vocabulary <= model.config.vocab_size:
        raise ValueError(f"a vocabulary of {vocabulary} tokens can't be cut from the model's")
    # named_parameters lists the tied head once, as the embedding.
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    weights["model.embed_tokens.weight"] = weights["model.embed_tokens.weight"][:vocabulary]
    adapters = {folder: load_file(folder / ADAPTER_TENSORS) for folder in ADAPTERS.iterdir()}

    def size(count):
        files = (first_layers(tensors, count) for tensors in (weights, *adapters.values()))
        return ALLOWANCE_FOR_HEADERS + sum(t.nbytes for file in files for t in file.values())

    if size(1) > budget:
        raise ValueError(f"one layer needs {size(1) / 2**20:.1f} MiB")
    layers = max(n for n in range(1, model.config.num_hidden_layers + 1) if size(n) <= budget)

    output.mkdir(parents=True)
    model.config.update({"num_hidden_layers": layers, "vocab_size": vocabulary})
    model.config.save_pretrained(output)
    save_file(first_layers(weights, layers), output / "model.safetensors", {"format": "pt"})
    for folder, tensors in adapters.items():
        copy = shutil.copytree(folder, output / "adapters" / folder.name)
        save_file(first_layers(tensors, layers), copy / ADAPTER_TENSORS, {"format": "pt"})
    return layers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a folder that does not exist yet")
    parser.add_argument("--mib", type=float, default=40, help="the budget (default: %(default)s)")
    parser.add_argument("--vocabulary", type=int, default=4096, help="default: %(default)s")
    args = parser.parse_args()
    try:
        layers = truncate(args.output, args.mib * 2**20, args.vocabulary)
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from error
    size = sum(path.stat().st_size for path in args.output.rglob("*") if path.is_file())
    print(f"{args.output}: {layers} layers, {args.vocabulary} tokens, {size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
