"""Show a PEFT LoRA adapter's modules, ranks and size, and whether it fits a model."""

from __future__ import annotations

import argparse
import re
from collections import Counter
from typing import TYPE_CHECKING

import torch

from linfuse.bench.report import format_table

if TYPE_CHECKING:
    from linfuse.model.adapter_folder import Adapter


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("adapter", metavar="ADAPTER", help="a folder, or a Hugging Face Hub name")
    parser.add_argument(
        "--model",
        metavar="MODEL",
        help="check it against this model's config; the exit status is 1 if it does not fit",
    )


def run(args: argparse.Namespace) -> int:
    # Transformers takes seconds to import, which --help and the other commands don't need.
    from linfuse.model.adapter_folder import abridged, read_adapter

    adapter = read_adapter(args.adapter)
    kinds = Counter(
        (re.sub(r"\.\d+\.", ".*.", module), f.a.shape[1], len(f.b), len(f.a), f.scale)
        for module, f in adapter.factors.items()
    )
    columns = "module", "inputs", "outputs", "rank", "scale", "layers"
    rows = [dict(zip(columns, (*kind, count), strict=True)) for kind, count in kinds.items()]
    print(format_table(rows))
    parameters = sum(f.a.numel() + f.b.numel() for f in adapter.factors.values())
    print(
        f"\n{parameters:,} parameters: {2 * parameters / 2**20:.1f} MiB in 16 bits, twice that in "
        f"fp32. It needs a max_rank of {max(len(f.a) for f in adapter.factors.values())}."
    )
    if adapter.other_tensors:
        print(
            f"Other tensors, which must equal the model's: {abridged(list(adapter.other_tensors))}"
        )
    if args.model is None:
        return 0
    objection = _objection(adapter, args.model)
    print(f"It does not fit {args.model}: {objection}" if objection else f"It fits {args.model}.")
    return 1 if objection else 0


def _objection(adapter: Adapter, name: str) -> str | None:
    """Reads the model's config, and none of its weights."""
    from transformers import AutoModelForCausalLM

    from linfuse.model.adapter_fit import check_factors_fit, check_nothing_is_left_over
    from linfuse.model.conversion import adaptable_layers
    from linfuse.model.loading import read_config

    config = read_config(name)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    try:
        check_factors_fit(adapter, adaptable_layers(model))
        check_nothing_is_left_over(adapter, model)
    except ValueError as error:
        return str(error)
    return None
