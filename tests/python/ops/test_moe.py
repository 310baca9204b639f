"""`moe` through the Python surface. tests/cpp/kernels/moe_test.cpp has every kernel and format."""

import pickle

import pytest
import torch
from bounds import assert_rounded_once
from exact_experts import ExactExperts
from exact_layer import assert_equal

import linfuse

FORMATS = [
    {"format": "dense"},
    {"format": "int8", "zero_point": True},
    {"format": "int4", "group_size": 32},
    {"format": "fp8", "group_size": 128, "activations": "fp8"},
    {"format": "mxfp4"},
    {"format": "nvfp4"},
    {"format": "nf4"},
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("tokens", [0, 1, 7, 700])
@pytest.mark.parametrize("reserve", [False, True])
def test_each_token_gets_its_own_experts_and_adapter(device, dtype, tokens, reserve):
    block = ExactExperts(device, dtype, reserve=reserve)
    inputs = block.inputs(tokens, choices=3)
    assert_equal(block.call(*inputs), block.expected(*inputs), dtype)


def test_leading_axes_strides_and_types_of_the_routing_are_free(device):
    block = ExactExperts(device)
    x, ids, weights, slots = block.inputs(6)
    y = block.call(
        x.view(2, 3, -1),
        ids.int().T.contiguous().T.unflatten(0, (2, 3)),
        weights.half().view(2, 3, 2),
        slots.view(2, 3),
        out_dtype=torch.float32,
    )
    assert_equal(y, block.expected(x, ids, weights, slots).view(2, 3, -1), torch.float32)


def test_a_negative_expert_adds_nothing_whatever_its_weight(device):
    block = ExactExperts(device)
    x, ids, weights, slots = block.inputs(9)
    ids[::2, 0] = ids[4] = -1
    y = block.call(x, ids, weights.masked_fill(ids < 0, torch.nan), slots)
    assert_equal(y, block.expected(x, ids, weights, slots))


@pytest.mark.parametrize("gate", ["stacked", "interleaved"])
def test_gpt_oss_clamps_its_gate(device, gate):
    h = 40
    gate_up = torch.randn(3, 2 * h, h, device=device)
    x, bias = torch.randn(11, h, device=device), torch.randn(3, 2 * h, device=device)
    ids = torch.randint(3, (11, 1), device=device)
    y = linfuse.moe(
        x,
        gate_up,
        torch.eye(h, device=device).expand(3, h, h),
        ids,
        torch.ones(11, 1, device=device),
        gate=gate,
        gate_up_bias=bias,
        swiglu_limit=7,
        swiglu_alpha=1.702,
        swiglu_beta=1,
    )
    sums = (gate_up.double()[ids[:, 0]] @ x.double()[..., None])[..., 0] + bias[ids[:, 0]]
    g, u = sums.chunk(2, 1) if gate == "stacked" else (sums[:, ::2], sums[:, 1::2])
    assert min(g.max(), u.max(), -u.min()) > 7
    g, u = g.clamp(max=7), u.clamp(-7, 7)
    # Each sum has h terms of about 1, and the other half multiplies its error by up to 8.
    assert_rounded_once(y, (u + 1) * g * torch.sigmoid(1.702 * g), 16 * h)


def test_experts_need_no_gate(device):
    block = ExactExperts(device)
    x, ids, weights, _ = block.inputs(5, choices=1)
    up, down = block.matrices[0][:, : block.i], block.matrices[1]
    y = linfuse.moe(x, up, down, ids, weights, activation="relu")
    hidden = (up[ids[:, 0]].double() @ x.double()[..., None]).relu()
    assert_equal(y, (down[ids[:, 0]].double() @ hidden)[..., 0] * weights)


@pytest.mark.parametrize("options", FORMATS, ids=lambda options: options["format"])
def test_experts_pack_as_each_would_alone(device, options):
    sizes = torch.tensor([1, 1e-3, 50.0], device=device)[:, None, None]
    matrices = (torch.randn(3, 150, 10, device=device) * sizes).bfloat16().transpose(1, 2)
    w = linfuse.pack(matrices, gate="stacked", **options)
    assert (w.shape, w.out_features) == ((3, 10, 150), 5)
    alone = torch.stack([linfuse.pack(each, **options).dequantize() for each in matrices])
    assert_equal(w.dequantize(), alone)
    assert_equal(pickle.loads(pickle.dumps(w)).dequantize(), alone)


@pytest.mark.parametrize("words", ["gptq", "awq", "compressed-tensors"])
def test_experts_keep_their_own_words_and_activation_orders(device, words):
    shape = {"gptq": (8, 16), "awq": (64, 2), "compressed-tensors": (16, 8)}[words]
    parts = {
        "codes": torch.randint(-(2**31), 2**31, (3, *shape), device=device).int(),
        "scales": torch.rand(3, 16, 2, device=device),
        "zeros": torch.randint(-8, 9, (3, 16, 2), device=device),
        "g_idx": torch.rand(3, 64, device=device).argsort(1) // 32,
    }
    options = {"format": "int4", "group_size": 32, "words": words}
    alone = [
        linfuse.pack_quantized(**{name: each[e] for name, each in parts.items()}, **options)
        for e in range(3)
    ]
    w = linfuse.pack_quantized(**parts, **options)
    assert_equal(w.dequantize(), torch.stack([each.dequantize() for each in alone]))
    assert_equal(w.g_idx, parts["g_idx"])


def test_experts_take_scales_by_expert_by_row_or_by_block(device):
    codes = torch.randn(2, 130, 200, device=device).to(torch.float8_e4m3fn)
    by_expert, by_row, by_block = (torch.rand(2, *s, device=device) for s in [(), (130,), (2, 2)])
    blocks = by_block.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, :130, :200]
    for scales, size, each in [
        (by_expert, None, by_expert[:, None, None]),
        (by_row, None, by_row[..., None]),
        (by_block, 128, blocks),
    ]:
        w = linfuse.pack_quantized(codes, scales, format="fp8", group_size=size)
        assert_equal(w.dequantize(), codes.float() * each)


@pytest.mark.parametrize("format", ["dense", "int8", "mxfp4"])
def test_a_row_is_invariant_to_its_batch_and_to_the_pools(device, format):
    e, h, i = 4, 256, 96
    options = {"dtype": torch.bfloat16, "device": device}
    gate_up = linfuse.pack(torch.randn(e, 2 * i, h, **options) / 16, format, gate="stacked")
    down = linfuse.pack(torch.randn(e, h, i, **options), format)
    pools = [linfuse.AdapterPool(k, n, experts=e, **options) for k, n in [(h, 2 * i), (i, h)]]
    for pool in pools:
        for slot, rank in enumerate([5, 24]):
            pool.load(
                slot, torch.randn(e, rank, pool.k) / 9, torch.randn(e, *pool.widths, rank) / 9
            )
    x, weights = torch.randn(300, h, **options), torch.rand(300, 3, device=device)
    ids, slots = torch.randint(e, (300, 3), device=device), torch.arange(300, device=device) % 3 - 1

    def rows(chosen, **adapters):
        routed = x[chosen], gate_up, down, ids[chosen], weights[chosen]
        return linfuse.moe(*routed, batch_invariant=True, out_dtype=torch.float32, **adapters)

    whole = rows(slice(None), adapters=pools, adapter_ids=slots)
    for chosen in slice(1), slice(1, 2), slice(2, 3), slice(7, 40):
        assert_equal(rows(chosen, adapters=pools, adapter_ids=slots[chosen]), whole[chosen])
    assert_equal(rows(slice(0, None, 3)), whole[::3])


@pytest.mark.parametrize("shared", [False, True])
def test_a_factor_that_is_not_finite_reaches_only_its_own_tokens(device, shared):
    block = ExactExperts(device, reserve=True)
    a, b = block.integers(1 if shared else 5, 4, block.i), block.integers(5, block.h, 4)
    a[0 if shared else 3, 1, 2] = torch.inf
    block.pools[0].set(2, None, None)
    block.pools[1].set(2, a, b * 0)
    x, ids, weights, slots = block.inputs(60)
    slots[::2] = 2
    harmed = ((slots == 2) & ((ids == 3).any(1) | shared)).cpu()
    y = block.call(x, ids, weights, slots).cpu()
    assert y[harmed].isnan().all()
    assert_equal(y[~harmed], block.expected(x, ids, weights, slots)[~harmed])


@pytest.mark.parametrize(
    ("expert", "slot", "message"),
    [
        (5, 0, "expert_ids is 5 for token 2, expected 0 to 4"),
        (2**32, 0, "expert_ids is 4294967296 for token 2"),
        (0, 2, "adapter_ids is 2 for token 2, which is an empty slot for gate_up"),
        (-1, 3, "adapter_ids is 3 for token 2, which is past the pool's 3 slots"),
    ],
)
def test_a_bad_id_raises_or_gives_a_nan_row(device, expert, slot, message):
    block = ExactExperts(device)
    x, ids, weights, slots = block.inputs(4)
    expected = block.expected(x, ids, weights, slots)
    ids[2], slots[2] = expert, slot
    if device == "cpu":
        with pytest.raises(ValueError, match=f"moe: {message}"):
            block.call(x, ids, weights, slots)
        return
    y = block.call(x, ids, weights, slots)
    assert y[2].isnan().all()
    assert_equal(y[[0, 1, 3]], expected[[0, 1, 3]])


def test_wrong_arguments_are_named():
    block = ExactExperts("cpu")
    x, ids, weights, slots = block.inputs(4)
    up, down = block.matrices
    plain = linfuse.AdapterPool(48, 48, dtype=x.dtype)
    cases = {
        r"gate_up has shape \[48, 48\], expected \[E, N, K\]": {"gate_up": up[0]},
        r"down has shape \[5, 48, 24\], expected \[5, 48, 48\] after a gate_up without": {
            "gate_up": up
        },
        r"down has shape \[4, 48, 24\], expected \[5, 48, 24\]": {"down": down[:4]},
        "down is float32, expected bfloat16 like x": {"down": down.float()},
        r"expert_ids has shape \[3, 2\], expected \[4, 2\]": {"expert_ids": ids[:3]},
        "expert_ids is float32, expected int32 or int64": {"expert_ids": weights},
        r"expert_weights has shape \[4, 1\], expected \[4, 2\]": {"expert_weights": weights[:, :1]},
        r"down_bias has shape \[48\], expected \[5, 48\]": {"down_bias": x[0]},
        "gate_up's pool is for a plain layer, expected a pool for 5 experts": {
            "adapters": (plain, None),
            "adapter_ids": slots,
        },
        "down's pool maps 48 inputs": {"adapters": block.pools[:1] * 2, "adapter_ids": slots},
        "down_bias has dtype Double": {"down_bias": x[:1].double()},
        "down has dtype Double": {"down": down.double()},
        "gate_up is a list, expected a Weight or a tensor": {"gate_up": list(up)},
        "got only adapters": {"adapters": block.pools},
        "got only adapter_ids": {"adapter_ids": slots},
        "adapters is .*, expected two pools": {"adapters": block.pools[0]},
        "swiglu_limit is 0": {"swiglu_limit": 0},
        "swiglu_alpha is set beside the activation gelu": {"activation": "gelu", "swiglu_alpha": 2},
    }
    right = {"gate_up": block.gate_up, "down": block.down}
    right |= {"expert_ids": ids, "expert_weights": weights}
    for message, change in cases.items():
        with pytest.raises((TypeError, ValueError), match=f"moe: {message}"):
            linfuse.moe(x, **right | change)
    with pytest.raises(ValueError, match=r"linear: weight has shape \[5, 48, 48\]"):
        linfuse.linear(x, linfuse.pack(up, "int4"))
    with pytest.raises(
        ValueError, match="linear: adapters is for 5 experts, expected a pool for a plain"
    ):
        linfuse.linear(x, up[0], adapters=block.pools[0], adapter_ids=slots)


def test_a_refused_adapter_leaves_its_slot_as_it_was():
    block = ExactExperts("cpu")
    a, b = torch.ones(5, 2, 24), torch.ones(5, 48, 2)
    broken = b.clone()
    broken[4, 7, 1] = torch.nan
    for message, arguments in {
        r"a\[0\] has shape \[2, 24\]": {"a": a[0], "b": b},
        r"b\[0\] has shape \[4, 48, 2\], expected \[5, 48, 2\]": {"a": a, "b": b[:4]},
        r"b\[0\]\[4\] is nan at \[7, 1\]": {"a": a, "b": broken},
        "expected none for experts": {"a": a, "b": b, "gain": torch.ones(48)},
    }.items():
        with pytest.raises(ValueError, match=message):
            block.pools[1].load(0, **arguments)
    inputs = block.inputs(6)
    assert_equal(block.call(*inputs), block.expected(*inputs))


def test_a_shared_factor_is_stored_once():
    pool = linfuse.AdapterPool(64, 64, experts=8, dtype=torch.bfloat16)
    empty = pool.nbytes
    pool.load(0, torch.ones(1, 8, 64), torch.ones(8, 64, 8))
    assert pool.nbytes - empty == (1 + 8) * 8 * 64 * 2


def test_scratch_does_not_grow_with_tokens_times_experts(device):
    def scratch(experts, tokens):
        block = ExactExperts(device, experts=experts)
        return block.call(*block.inputs(tokens), op=linfuse.explain_moe).scratch_bytes

    def of_more_tokens(experts):
        """Both counts have the widest tiles, of which each expert may leave one nearly empty."""
        return scratch(experts, 16000) - scratch(experts, 8000)

    assert of_more_tokens(256) - of_more_tokens(4) < 256 * 256


def test_it_compiles_into_one_graph(device):
    block = ExactExperts(device)
    compiled = torch.compile(block.call, fullgraph=True, backend="aot_eager", dynamic=True)
    for tokens in 3, 20:
        inputs = block.inputs(tokens)
        assert_equal(compiled(*inputs), block.expected(*inputs))


@pytest.mark.parametrize("tokens", [2, 24, 300])
def test_a_graph_follows_new_routing_and_adapters(gpu, tokens):
    block = ExactExperts(gpu, reserve=True)
    inputs = block.inputs(tokens)
    block.call(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = block.call(*inputs)
    for rank, experts in (16, 5), (1, 1):
        block.load(1, rank)
        inputs[1].random_(-1, experts)
        inputs[3].random_(-1, 2)
        graph.replay()
        assert_equal(y, block.expected(*inputs))
