"""Show a PEFT LoRA adapter's modules, ranks and size, and whether it fits a model."""

from __future__ import annotations

import argparse
import re
from collections import Counter
from typing import TYPE_CHECKING

from linfuse._cli.table import format_table

if TYPE_CHECKING:
    from linfuse._peft.folder import Adapter, SavedModule

# A pool keeps both in fp32 for an output that has either.
_GAIN_AND_BIAS_BYTES = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("adapter", metavar="ADAPTER", help="a folder, or a Hugging Face Hub name")
    parser.add_argument(
        "--model",
        metavar="MODEL",
        help="check it against this model's config; the exit status is 1 if it does not fit",
    )


def run(args: argparse.Namespace) -> int:
    # Transformers takes seconds to import, which --help and the other commands don't need.
    from linfuse._files.messages import abridged
    from linfuse._peft.folder import read_adapter

    adapter = read_adapter(args.adapter)
    print(format_table(_rows(adapter)))
    print(f"\n{_sizes(adapter)}")
    if adapter.other_tensors:
        print(
            f"Other tensors, which must equal the model's: {abridged(list(adapter.other_tensors))}"
        )
    if args.model is None:
        return 0
    objection = _objection(adapter, args.model)
    print(f"It does not fit {args.model}: {objection}" if objection else f"It fits {args.model}.")
    return 1 if objection else 0


def _rows(adapter: Adapter) -> list[dict[str, object]]:
    config = adapter.config
    method = "DoRA" if config.dora else "LoRA with bias" if config.lora_bias else "LoRA"
    kinds = Counter(
        (
            f"{method} on the embedding" if f.on_embedding else method,
            re.sub(r"\.\d+\.", ".*.", module),
            *(f.a.shape[1], len(f.b), len(f.a), f.scale),
        )
        for module, f in adapter.factors.items()
    )
    columns = "kind", "module", "inputs", "outputs", "rank", "scale", "layers"
    return [dict(zip(columns, (*kind, count), strict=True)) for kind, count in kinds.items()]


def _sizes(adapter: Adapter) -> str:
    factors = adapter.factors.values()
    matrices = sum(f.a.numel() + f.b.numel() for f in factors)
    vectors = sum(len(f.b) for f in factors) * (adapter.config.dora or adapter.config.lora_bias)
    lines = [
        f"{matrices + vectors:,} parameters: {_memory(matrices, vectors)}. "
        f"It needs a max_rank of {max(len(f.a) for f in factors)}."
    ]
    lines += [
        f"It replaces {module} with {_described(saved)}, in one of the head_slots."
        for module, saved in adapter.saved.items()
    ]
    if classifier := adapter.classifier:
        lines.append(
            f"It classifies sequences into {len(classifier.weight)} labels with "
            f"{_described(classifier)}."
        )
    return "\n".join(lines)


def _described(saved: SavedModule) -> str:
    values = saved.weight.numel() + (0 if saved.bias is None else len(saved.bias))
    return f"a matrix of {list(saved.weight.shape)} ({_memory(values)})"


def _memory(values: int, adjusted_outputs: int = 0) -> str:
    fixed = _GAIN_AND_BIAS_BYTES * adjusted_outputs
    half, single = ((size * values + fixed) / 2**20 for size in (2, 4))
    return f"{half:.1f} MiB in 16 bits, {single:.1f} in fp32"


def _objection(adapter: Adapter, name: str) -> str | None:
    """Reads the model's config, and none of its weights."""
    from linfuse._hf.adapter_fit import check_fit
    from linfuse._hf.checkpoint.skeleton import read_skeleton
    from linfuse._hf.conversion import adaptable_layers

    model = read_skeleton("inspect", name)
    try:
        check_fit(adapter, model, adaptable_layers(model))
    except ValueError as error:
        return str(error)
    return None
