import copy

import pytest
import torch
from exact_layer import ExactLayer, assert_equal, integers

import linfuse


def test_a_pool_describes_itself(device):
    pool = linfuse.AdapterPool(8, [4, 2], slots=3, max_rank=5, dtype=torch.float16, device=device)
    assert (pool.k, pool.widths, pool.slots, pool.max_rank) == (8, (4, 2), 3, 5)
    assert (pool.dtype, pool.device.type) == (torch.float16, device)
    assert repr(pool).startswith("AdapterPool(8, [4, 2], slots=3, max_rank=5")


def test_loading_replaces_a_slot_and_may_skip_a_slice(device):
    layer = ExactLayer(device)
    x, ids = layer.inputs(6)
    layer.load(1, 32, skip=0)
    layer.load(0, 1, skip=1)
    assert_equal(layer.call(x, ids), layer.expected(x, ids))


def test_an_adapter_that_skips_every_slice_gives_the_base_layer(device):
    layer = ExactLayer(device)
    x, ids = layer.inputs(3)
    layer.pool.load(2, None, None)
    y = layer.call(x, torch.full_like(ids, 2))
    assert_equal(y, layer.expected(x, torch.full_like(ids, -1)))


def test_each_slice_has_its_own_rank_and_scale_and_the_pool_its_own_copy(device):
    pool = linfuse.AdapterPool(16, [3, 5], dtype=torch.float16, device=device)
    a = [integers(2, 16, device="cpu", dtype=torch.float32), integers(16, 7, device=device).T]
    b = [integers(3, 2, device=device, dtype=torch.float16), integers(5, 7, device="cpu")]
    scales = [2, -0.25]
    pool.load(0, a, b, scales)
    deltas = [s * q.cpu().float() @ p.cpu().float() for p, q, s in zip(a, b, scales, strict=True)]
    for factor in *a, *b:
        factor.zero_()
    x = torch.eye(16, dtype=torch.float16, device=device)
    ids = torch.zeros(16, dtype=torch.int64, device=device)
    assert_equal(linfuse.add_lora(x.new_zeros(16, 8), x, pool, ids), torch.cat(deltas).T)


def test_a_gain_scales_the_base_product_and_not_the_layers_bias(device):
    pool = linfuse.AdapterPool(16, [3, 5], dtype=torch.float32, device=device)
    shapes = (4, 16), (8, 16), (2, 16), (8, 2), (8,), (3,), (5,)
    x, w, a, b, bias, gain, extra = (integers(*s, device=device).float() for s in shapes)
    pool.load(1, [a, a], b.split([3, 5]), gain=[gain, None], bias=[None, extra])
    ids = torch.tensor([1, -1, 1, 1], device=device)
    adapted = x @ (w + b @ a).T
    adapted = torch.cat([adapted[:, :3] * gain, adapted[:, 3:] + extra], 1)
    expected = torch.where(ids[:, None] < 0, x @ w.T, adapted)
    assert_equal(linfuse.linear(x, w, bias, adapters=pool, adapter_ids=ids), expected + bias)
    assert_equal(linfuse.add_lora(x @ w.T, x, pool, ids), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gain": torch.ones(3)}, r"gain\[0\] has shape \[3\], expected \[4\]"),
        ({"bias": torch.tensor([0, 0, torch.nan, 0])}, r"bias\[0\] is nan at \[2\]"),
        ({"a": None, "b": None, "gain": torch.ones(4)}, "expected a and b too"),
    ],
)
def test_a_bad_gain_or_bias_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        linfuse.AdapterPool(8, 4).load(0, **{"a": torch.ones(2, 8), "b": torch.ones(4, 2)} | change)


def test_memory_follows_the_loaded_ranks(device):
    pool = linfuse.AdapterPool(512, 256, max_rank=1024, dtype=torch.bfloat16, device=device)
    empty = pool.nbytes
    assert empty < 1024
    pool.load(3, torch.ones(16, 512), torch.ones(256, 16))
    assert pool.nbytes == empty + 16 * (512 + 256) * 2
    pool.unload(3)
    assert pool.nbytes == empty


def test_a_refused_load_keeps_the_old_adapter(device):
    layer = ExactLayer(device)
    x, ids = layer.inputs(3)
    a, b = [layer.integers(4, 64)] * 2, [layer.integers(32, 4), layer.integers(16, 4)]
    b[1][15, 3] = torch.inf
    with pytest.raises(ValueError, match=r"b\[1\] is inf at \[15, 3\], expected a value that is"):
        layer.pool.load(1, a, b)
    assert_equal(layer.call(x, ids), layer.expected(x, ids))


@pytest.mark.parametrize(("slot", "reason"), [(1, "an empty slot"), (4, "past the pool's 4 slots")])
def test_the_base_is_never_served_in_a_missing_adapters_place(device, slot, reason):
    layer = ExactLayer(device)
    x, ids = layer.inputs(3)
    expected = layer.expected(x, ids)
    layer.pool.unload(1)
    ids[0] = slot
    if device == "cpu":
        with pytest.raises(ValueError, match=f"is {slot} for token 0, which is {reason}"):
            layer.call(x, ids)
    else:
        y = layer.call(x, ids)
        assert y[0].isnan().all()
        assert_equal(y[1:], expected[1:])


def test_a_pool_cannot_be_copied():
    with pytest.raises(TypeError, match="cannot be copied or pickled"):
        copy.deepcopy(linfuse.AdapterPool(8, 8))
