"""Times the kernels' candidate tilings by the method of `linfuse bench`."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from tqdm import tqdm

from cost_models.samples import RANK, Call, Card, Sample
from linfuse._bench import sweep
from linfuse._bench.cases import LLAMA_3_8B, OPS, Case, Layer
from linfuse._bench.workbench import KernelRefused, Workbench

_BITS = {"dense": 16, "int8": 8, "int4": 4}
_FULL_OPS = ("w8a16", "w4a16", "dense_bf16", "layer_w8a16", "layer_bf16")
_FULL_TOKENS = (1, 8, 16, 32, 48, 64, 96, 129, 256)
# These are slow to time, so each layer and op has one of them.
_LARGE_TOKENS = (384, 512, 769, 1025, 2049)
_SHORT_OPS = ("layer_w8a16", "w4a16", "dense_bf16")
_SHORT_TOKENS = (4, 16, 32, 64, 129, 256)
# The best few, among which a refit chooses, and some poor ones, which it must keep away from.
FULL_RANKS = (1, 2, 3, 4, 6, 9, 14, 22)
SHORT_RANKS = (1, 2, 3, 5, 9)


def full_grid() -> list[Case]:
    layers = [*LLAMA_3_8B.values(), *sweep.LAYERS.values()]
    return [
        _case(layer, op, tokens, crowded=(i + count) % 3 == 2)
        for i, layer in enumerate(layers)
        for j, op in enumerate(_FULL_OPS)
        for count, tokens in enumerate([*_FULL_TOKENS, _LARGE_TOKENS[(i + j) % len(_LARGE_TOKENS)]])
    ]


def short_grid() -> list[Case]:
    layers = [LLAMA_3_8B["qkv"], sweep.LAYERS["llama-3.2-1b.gate_up"]]
    grid = itertools.product(layers, _SHORT_OPS, _SHORT_TOKENS)
    cases = [_case(layer, op, tokens, crowded=tokens == 64) for layer, op, tokens in grid]
    return [*cases, _case(layers[-1], _SHORT_OPS[0], 769, crowded=False)]


def _case(layer: Layer, op: str, tokens: int, *, crowded: bool) -> Case:
    """The planner weighs a usual batch by two thirds, and a crowded one by a third."""
    if not OPS[op].adapted:
        return Case(OPS[op], layer, tokens)
    adapters = (16 if tokens > 256 else 32) if crowded else 8
    return Case(OPS[op], layer, tokens, min(tokens, adapters), RANK, "shuffled")


def call_of(case: Case) -> Call:
    layer = case.layer
    return Call(
        bits=_BITS[case.op.format or ""],
        k=layer.k,
        n=layer.n,
        gated=case.gate is not None,
        tokens=case.tokens,
        slices=len(layer.widths) if case.adapters else 0,
        adapters=case.adapters,
    )


def current_card() -> Card:
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (9, 0):
        raise ValueError("timing needs a GPU of compute capability 9.0 or more; --refit needs none")
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    return Card(card.name, card.multi_processor_count, card.shared_memory_per_block_optin)


def measure(
    bench: Workbench, cases: Sequence[Case], kernels: Sequence[str], ranks: Sequence[int]
) -> Iterator[Sample]:
    """Checks each result against fp32 first, and raises WrongResult if one is wrong."""
    for case in tqdm(cases, unit="call", leave=False, disable=None):
        for kernel in kernels:
            for rank in ranks:
                try:
                    timed = bench.measure(case, kernel if rank == 1 else f"{kernel}#{rank}")
                except KernelRefused:  # the call, or it has fewer tilings
                    break
                yield Sample(call_of(case), kernel, rank, timed.tiling, timed.timing.median_us)
