"""Nearly equal calls, one after another on one thread. None may get another's plan."""

import itertools

import pytest
import torch
from exact_layer import assert_equal, integers

import linfuse

SIDE = 1024
# Each differs in one way from int4 in groups of 128.
CHANGES = [
    {},
    {"g_idx": torch.arange(SIDE) % 8},
    {"zeros": torch.ones(SIDE, 8)},
    {"format": "int8"},
    {"gate": "stacked"},
    {"scales": torch.ones(SIDE, 8)},
    {"scales": torch.ones(SIDE, 32, dtype=torch.bfloat16), "group_size": 32},
]


@pytest.mark.parametrize("tokens", [1, 24, 100])
def test_layers_of_one_shape_in_every_order(device, tokens):
    codes = integers(SIDE, SIDE, device=device, dtype=torch.int8, largest=7)
    usual = {"scales": torch.ones(SIDE, 8).bfloat16(), "format": "int4", "group_size": 128}
    x = integers(tokens, SIDE, device=device)
    layers = []
    for change in CHANGES:
        weight = linfuse.pack_quantized(codes, **usual | change)
        sums = x.double() @ weight.dequantize().double().T
        layers.append((weight, torch.mul(*sums.chunk(2, 1)) if weight.gate else sums))
    for pair in itertools.permutations(layers, 2):
        for weight, expected in pair:
            assert_equal(linfuse.linear(x, weight, out_dtype=torch.float32), expected)
            planned = linfuse.explain(x, weight)
            fresh = linfuse.explain(x, weight, kernel=planned.kernel)
            assert (planned.tiling, planned.scratch_bytes) == (fresh.tiling, fresh.scratch_bytes)
