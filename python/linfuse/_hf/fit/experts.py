"""An adapter's LoRA on experts, as the factors of each slice of the model's pools."""

from __future__ import annotations

import re
from dataclasses import replace

import torch

from linfuse._hf.experts.kinds import ExpertsKind
from linfuse._hf.fit.names import misfit, no_such_modules
from linfuse._hf.fit.outline import Outline
from linfuse._peft.experts import PROJECTIONS, ExpertLoras, targeted_parameters
from linfuse._peft.factors import LoraFactors
from linfuse._peft.fields import MERGE_REMEDY
from linfuse._peft.folder import Adapter

# From this version on, PEFT is known to tell a 3-D parameter's inputs from its outputs.
_KNOWS_THE_INPUTS = (0, 22)


def fit_experts(adapter: Adapter, outline: Outline) -> dict[str, LoraFactors]:
    if unknown := [name for name in adapter.experts if name not in outline.names]:
        raise no_such_modules(adapter, outline, unknown)
    fitted: dict[str, LoraFactors] = {}
    for name, loras in adapter.experts.items():
        if (kind := outline.experts.get(name)) is None:
            raise ValueError(
                f"LoRA is not supported on {name}, a {type(outline.modules[name]).__name__}: "
                f"linfuse leaves experts of that kind to Transformers; {MERGE_REMEDY}"
            )
        factors = _of_layer(adapter, name, kind, _oriented(adapter, name, kind, loras))
        fitted |= {f"{name}.{projection}": each for projection, each in factors.items()}
    return fitted


def missing_experts(adapter: Adapter, outline: Outline) -> list[str]:
    """The parameters that the config selects and the file lacks, and the gaps among experts."""
    missing = []
    for name, kind in outline.experts.items():
        loras = adapter.experts.get(name, {})
        for parameter in targeted_parameters(name, adapter.config):
            if parameter in kind.shapes() and loras.keys().isdisjoint(
                [parameter, *kind.slices(parameter)]
            ):
                missing.append(f"{name}.{parameter}")
        for projection, by_expert in loras.items():
            absent = (e for e in range(kind.count) if None not in by_expert and e not in by_expert)
            spellings = [stored for stored, meant in PROJECTIONS.items() if meant == projection]
            names = (f"{name}.{expert}.{stored}" for expert in absent for stored in spellings)
            missing += [each for each in names if not adapter.config.field_that_omits(each)]
    return missing


def _oriented(adapter: Adapter, name: str, kind: ExpertsKind, loras: ExpertLoras) -> ExpertLoras:
    """Earlier versions of PEFT took every 3-D parameter as [E, K, N], so their A has N inputs."""
    shapes = kind.shapes()
    wrapped = {
        projection: own[None]
        for projection, own in loras.items()
        if None in own and own[None].on_parameter and projection in shapes
    }
    if kind.is_transposed or not wrapped:
        return loras
    as_stored = all(each.fits(*shapes[p][::-1]) for p, each in wrapped.items())
    exchanged = all(each.fits(*shapes[p]) for p, each in wrapped.items())
    stated = re.match(r"(\d{1,4})\.(\d{1,4})", str(adapter.config.fields.get("peft_version")))
    is_recent = stated is not None and tuple(map(int, stated.groups())) >= _KNOWS_THE_INPUTS
    if as_stored and exchanged and not is_recent:
        raise ValueError(
            f"{name}.{min(wrapped)} is square, so its factors don't show which side is the input, "
            "and versions of PEFT differ in that; if PEFT 0.22 or later computes this adapter "
            "rightly, save it again with that"
        )
    if as_stored or not exchanged:
        return loras
    return loras | {p: {None: replace(f, a=f.b.mT, b=f.a.mT)} for p, f in wrapped.items()}


def _of_layer(
    adapter: Adapter, name: str, kind: ExpertsKind, loras: ExpertLoras
) -> dict[str, LoraFactors]:
    halves = ("gate_proj", "up_proj") if kind.layout else ()
    shapes = kind.shapes() | dict.fromkeys(halves, (kind.width, kind.hidden))
    factors = {}
    for projection, by_expert in loras.items():
        is_wrapped = any(each.on_parameter for e, each in by_expert.items() if e is None)
        if projection not in (kind.shapes() if is_wrapped else shapes):
            raise misfit(adapter, f"{name} has no {projection}")
        for expert, each in by_expert.items():
            _check_fits(
                adapter, f"{name}.{projection}", kind.count, shapes[projection], expert, each
            )
        factors[projection] = by_expert.get(None) or _stacked(by_expert, kind.count)

    parts = [factors.pop(half, None) for half in halves]
    if any(parts) and kind.first in factors:
        raise ValueError(f"{name}.{kind.first} is stored twice, in different forms")
    if kind.layout == "stacked":
        if whole := factors.pop(kind.first, None):
            parts = [replace(whole, b=rows) for rows in whole.b.chunk(2, dim=1)]
        factors |= {half: part for half, part in zip(halves, parts, strict=True) if part}
    elif any(parts):
        factors[kind.first] = _interleaved(parts, kind.width)
    return factors


def _check_fits(
    adapter: Adapter,
    name: str,
    count: int,
    shape: tuple[int, int],
    expert: int | None,
    factors: LoraFactors,
) -> None:
    if expert is None:
        allowed = {count} if factors.on_parameter else {count, 1}
        counts = sorted({len(factors.a), len(factors.b)} - allowed)
        if counts:
            raise misfit(adapter, f"{name} has {count} experts, but its adapter has {counts[0]}")
    elif expert >= count:
        raise misfit(adapter, f"{name} has {count} experts, but its adapter has number {expert}")
    if not factors.fits(*shape[::-1]):
        raise misfit(
            adapter,
            f"{name} maps {shape[1]} features to {shape[0]}, but its adapter maps "
            f"{factors.inputs} to {factors.outputs}",
        )


def _stacked(by_expert: dict[int | None, LoraFactors], count: int) -> LoraFactors:
    """A slice has one rank and one scale, so zeros fill it up and B takes other scales."""
    own = list(by_expert.values())
    rank, scales = max(each.rank for each in own), {each.scale for each in own}
    scale = max(scales, key=abs)
    dtypes = {factor.dtype for each in own for factor in (each.a, each.b)}
    dtype = dtypes.pop() if len(dtypes) == len(scales) == 1 else torch.float32
    a = torch.zeros(count, rank, own[0].inputs, dtype=dtype, device="cpu")
    b = torch.zeros(count, own[0].outputs, rank, dtype=dtype, device="cpu")
    for expert, each in by_expert.items():
        a[expert, : each.rank] = each.a
        b[expert, :, : each.rank] = each.b
        if each.scale != scale:
            b[expert] *= each.scale / scale
    return LoraFactors(a, b, scale)


def _interleaved(halves: list[LoraFactors | None], width: int) -> LoraFactors:
    """A slice's rows are consecutive, so gate and up share one, with their ranks side by side."""
    own = {first_row: each for first_row, each in enumerate(halves) if each}
    scale = max((each.scale for each in own.values()), key=abs)
    a_count = max(len(each.a) for each in own.values())
    a = torch.cat([each.a.expand(a_count, -1, -1) for each in own.values()], dim=1)
    b_count = max(len(each.b) for each in own.values())
    b = torch.zeros(b_count, 2 * width, a.shape[1], dtype=torch.float32, device="cpu")
    columns = b.split([each.rank for each in own.values()], dim=2)
    for (first_row, each), part in zip(own.items(), columns, strict=True):
        part[:, first_row::2] = each.b.float() * (each.scale / scale if scale else 0)
    return LoraFactors(a, b, scale)
