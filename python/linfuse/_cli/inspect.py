"""Show a PEFT LoRA adapter's modules, ranks and size, and whether it fits a model."""

from __future__ import annotations

import argparse
import re
from collections import Counter
from collections.abc import Iterator

from linfuse._cli.table import format_table
from linfuse._files.messages import abridged, cut
from linfuse._peft.config import CLASSIFIERS
from linfuse._peft.folder import Adapter, read_adapter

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
    adapter = read_adapter(args.adapter)
    print(format_table(_rows(adapter)))
    print(f"\n{_sizes(adapter)}")
    if base := adapter.config.base_name:
        print(f"It was trained on {cut(base)}.")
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
            *(f.inputs, f.outputs, f.rank, f.scale),
        )
        for module, f in adapter.factors.items()
    )
    kinds.update(_kinds_on_experts(adapter))
    columns = "kind", "module", "inputs", "outputs", "rank", "scale", "layers"
    return [dict(zip(columns, (*kind, count), strict=True)) for kind, count in kinds.items()]


def _kinds_on_experts(adapter: Adapter) -> Iterator[tuple[str, str, int, int, int, float]]:
    """Each comes once for a layer, however many of its experts have it."""
    for module, loras in adapter.experts.items():
        for projection, by_expert in loras.items():
            name = re.sub(r"\.\d+\.", ".*.", f"{module}.{projection}")
            counts: Counter[tuple[int, int, int, float]] = Counter()
            for expert, f in by_expert.items():
                experts = max(len(f.a), len(f.b)) if expert is None else 1
                counts[f.inputs, f.outputs, f.rank, f.scale] += experts
            for sizes, count in counts.items():
                is_shared = count == 1 and None in by_expert
                yield f"LoRA on {'all' if is_shared else count} experts", name, *sizes


def _sizes(adapter: Adapter) -> str:
    factors = [each for _, each in adapter.all_factors()]
    matrices = sum(f.a.numel() + f.b.numel() for f in factors)
    vectors = sum(f.outputs for f in factors) * (adapter.config.dora or adapter.config.lora_bias)
    lines = [
        f"{matrices + vectors:,} parameters: {_memory(matrices, vectors)}. "
        f"It needs a max_rank of {max(f.rank for f in factors)}."
    ]
    return "\n".join([*lines, *_other_tensors(adapter)])


def _other_tensors(adapter: Adapter) -> Iterator[str]:
    small, others = {}, []
    for module, stored in adapter.tensors.items():
        values = sum(tensor.numel() for tensor in stored.parts.values())
        weight = stored.parts.get("weight")
        if stored.tokens:
            yield f"It trains {len(stored.tokens.indices)} tokens of {module}."
        if weight is None or weight.dim() < 2:
            small[module] = values
        elif not stored.is_saved:
            others.append(f"{module} {list(weight.shape)}")
        elif module in CLASSIFIERS:
            yield f"It classifies into {len(weight)} labels ({_memory(values)})."
        else:
            yield f"It replaces {module} with a matrix of {list(weight.shape)} ({_memory(values)})."
    if values := sum(small.values()):
        yield f"It has the norms or biases of {abridged(list(small))} ({_memory(values)})."
    if others:
        yield f"It has copies of the model's, of which changed rows count: {abridged(others)}."


def _memory(values: int, adjusted_outputs: int = 0) -> str:
    fixed = _GAIN_AND_BIAS_BYTES * adjusted_outputs
    half, single = ((size * values + fixed) / 2**20 for size in (2, 4))
    return f"{half:.1f} MiB in 16 bits, {single:.1f} in fp32"


def _objection(adapter: Adapter, name: str) -> str | None:
    """Reads the model's config, and none of its weights."""
    # Transformers takes seconds to import.
    from linfuse._hf.checkpoint.skeleton import read_skeleton
    from linfuse._hf.fit.names import with_the_models_names
    from linfuse._hf.fit.outline import Outline
    from linfuse._hf.fit.whole_adapter import fit_adapter
    from linfuse._hf.own_tensors import is_replaceable

    model = read_skeleton("inspect", name)
    outline = Outline(model)
    replaceable = {name for name, module in model.named_modules() if is_replaceable(module)}
    try:
        fit_adapter(
            with_the_models_names(adapter, outline), outline, {*replaceable, *outline.linears}
        )
    except ValueError as error:
        return str(error)
    return None
