"""Inputs on which other libraries for this job have failed. Loaders' and graphs' are with those."""

import pytest
import torch
from exact_layer import ExactLayer, assert_equal, integers

import linfuse


def pool_of(k, widths, device, max_rank=32, slots=8):
    return linfuse.AdapterPool(
        k, widths, slots=slots, max_rank=max_rank, dtype=torch.bfloat16, device=device
    )


def exact(tensor):
    return tensor.cpu().double()


@pytest.mark.parametrize("width", [7, 3424, 3696, 7392, 10944, 50257])
@pytest.mark.parametrize("axis", ["k", "n"])
@pytest.mark.parametrize("tokens", [3, 40])
def test_no_width_needs_padding(device, width, axis, tokens):
    k, n = (width, 24) if axis == "k" else (24, width)
    layer = ExactLayer(device, k=k, widths=(n,))
    x, ids = layer.inputs(tokens)
    x[:, 64 : k - 64] = 0  # keeps x · Aᵀ exact in bf16
    scales = torch.ones(n, -(-k // 128), device=device)
    int4 = linfuse.pack_quantized(layer.matrix.char(), scales, format="int4", group_size=128)
    for weight in layer.matrix, layer.packed(), int4:
        layer.weight = weight
        assert_equal(layer.call(x, ids, out_dtype=torch.float32), layer.expected(x, ids))


@pytest.mark.parametrize("ranks", [(1, 2, 4, 7, 12, 24, 96), (1024,)])
@pytest.mark.parametrize("repeats", [1, 40])
def test_each_rank_keeps_its_own_scale(device, ranks, repeats):
    pool = pool_of(64, [32], device, max_rank=1024)
    deltas = []
    for slot, rank in enumerate(ranks):
        a, b = integers(rank, 64, device=device), integers(32, rank, device=device)
        pool.load(slot, a, b, scale=2.0**-slot)
        deltas.append(2.0**-slot * exact(b) @ exact(a))
    ids = torch.arange(len(ranks)).repeat(repeats)
    x = integers(len(ids), 64, device=device)
    y = linfuse.add_lora(x.new_zeros(len(ids), 32), x, pool, ids.to(device))
    assert_equal(y, torch.einsum("tk,tnk->tn", exact(x), torch.stack(deltas)[ids]))


def test_no_fast_path_gives_one_slot_to_every_row(device):
    layer = ExactLayer(device, widths=(32,))
    edges = 2, 8, 16, 32, 64, 128, 256, 512
    for tokens in sorted({edge + step for edge in edges for step in (-1, 0, 1)}):
        x, _ = layer.inputs(tokens)
        for ids in torch.ones(tokens).int(), torch.arange(tokens).int() % 2:
            assert_equal(layer.call(x, ids.to(device)), layer.expected(x, ids))


def test_a_thousand_int4_calls_give_the_same_bits(device):
    def normal(*shape):
        return torch.randn(shape).to(device, torch.bfloat16)

    weight = linfuse.pack(normal(256, 4096), "int4", group_size=128)
    pool = pool_of(4096, [256], device)
    pool.load(0, normal(32, 4096), normal(256, 32))
    x, ids = normal(1, 4096), torch.zeros(1, dtype=torch.int32, device=device)
    options = {"adapters": pool, "adapter_ids": ids, "out_dtype": torch.float32}
    results = torch.cat([linfuse.linear(x, weight, **options) for _ in range(1000)])
    assert (results == results[0]).all()


@pytest.mark.parametrize("n", [32, 96, 128, 160])
def test_longer_prompts_stay_inside_their_output(device, n):
    layer = ExactLayer(device, widths=(n,))
    layer.pool = pool_of(layer.k, [n], device, max_rank=64)
    layer.load(0, 64)
    layer.load(1, 64)
    for tokens in 127, 128, 129, 474:
        x, ids = layer.inputs(tokens)
        around = x.new_full((tokens + 2, n + 16), 99)
        expected = exact(around)
        expected[1:-1, 8:-8] = layer.expected(x, ids)
        layer.call(x, ids, out=around[1:-1, 8:-8])
        assert_equal(around, expected)


@pytest.mark.parametrize("tokens", [4, 100])
def test_an_adapter_on_part_of_a_fused_projection_leaves_the_rest(device, tokens):
    widths = 128, 32, 32, 64
    pool = pool_of(64, widths, device)
    a, b = integers(8, 64, device=device), integers(256, 8, device=device)
    q, k, v, _ = b.split(widths)
    pool.load(0, [a, None, a, None], [q, None, v, None])
    pool.load(1, [a, a, a, None], [q, k, v, None])
    x, w = integers(tokens, 64, device=device), integers(256, 64, device=device)
    ids = torch.arange(tokens, device=device) % 2
    delta = exact(x) @ exact(a).T @ exact(b).T
    delta[:, 192:] = delta[::2, 128:160] = 0
    y = linfuse.linear(x, w, adapters=pool, adapter_ids=ids)
    assert_equal(y, exact(x) @ exact(w).T + delta)


def test_fp8_slices_of_far_apart_sizes_are_as_accurate_as_alone(device):
    slices = [torch.randn(32, 128).to(device, torch.bfloat16) * 2.0**-e for e in (0, 10, 20)]
    fused = linfuse.pack(torch.cat(slices), "fp8").dequantize()
    assert torch.equal(fused, torch.cat([linfuse.pack(w, "fp8").dequantize() for w in slices]))


@pytest.mark.parametrize("m", [0, 1, 16, 17])
def test_int8_needs_no_least_number_of_rows(device, m):
    a = integers(m, 48, device=device, dtype=torch.int8, largest=127)
    b = integers(48, 40, device=device, dtype=torch.int8, largest=127)
    for left in a, a.T.contiguous().T:
        for right in b, b.T.contiguous().T:
            assert_equal(linfuse.matmul(left, right), exact(a) @ exact(b), torch.int32)


@pytest.mark.parametrize("gain", [0.5, 1.0, 2.0])
@pytest.mark.parametrize("tokens", [2, 100])
def test_a_masked_logit_stays_masked_under_a_gain(device, gain, tokens):
    pool = pool_of(64, [32], device)
    a, b = integers(4, 64, device=device), integers(32, 4, device=device)
    pool.load(0, a, b, gain=b.new_full((32,), gain))
    x, w = integers(tokens, 64, device=device), integers(32, 64, device=device)
    ids = torch.zeros(tokens, dtype=torch.int32, device=device)
    mask = w.new_zeros(32)
    mask[::3] = -torch.inf
    expected = gain * exact(x) @ (exact(w) + exact(b) @ exact(a)).T + exact(mask)
    assert_equal(linfuse.linear(x, w, mask, adapters=pool, adapter_ids=ids), expected)
    assert_equal(linfuse.add_lora(linfuse.linear(x, w, mask), x, pool, ids), expected)
