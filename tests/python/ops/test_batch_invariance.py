"""With batch_invariant=True, a row's bits depend on nothing else in its call."""

import itertools

import pytest
import torch

import linfuse

K, WIDTHS, TOKENS = 1400, [192, 64, 64], 600
RANKS = [8, 24, 16, 3, 40]
FORMATS = {
    "dense": {},
    "int8": {"format": "int8"},
    "int4": {"format": "int4", "group_size": 128, "zero_point": True},
    "odd groups": {"format": "int8", "group_size": 96},
    "int8 W8A8": {"format": "int8", "activations": "int8"},
    "fp8 W8A8": {"format": "fp8", "activations": "fp8"},
    "fp8 in groups": {"format": "fp8", "activations": "fp8", "group_size": 128},
}


def pack(matrix, format, gate):
    if format in FORMATS:
        return linfuse.pack(matrix, **FORMATS[format], gate=gate)
    codes, scales, _ = pack(matrix, "fp8 in groups", gate).unpack()
    return linfuse.pack_quantized(codes, scales[::128], **FORMATS["fp8 in groups"], gate=gate)


class Layer:
    def __init__(self, device, format, dtype, gate):
        def normal(*shape, size=1.0):
            return (size * torch.randn(shape)).to(device, dtype)

        self.w = pack(normal(sum(WIDTHS), K, size=0.03), format, gate)
        self.pool = linfuse.AdapterPool(K, WIDTHS, dtype=dtype, device=device)
        for slot, rank in enumerate(RANKS):
            # Products with a large B, even of zeros, must not push a row's own bits out.
            size = 2000.0 if slot == 2 else 0.2
            a = [normal(rank, K, size=0.005 / size) for _ in WIDTHS]
            self.pool.load(slot, a, [normal(n, rank, size=size) for n in WIDTHS], scale=1.5)
        self.x, self.residual = normal(TOKENS, K), normal(TOKENS, self.w.out_features)
        self.ids = torch.randint(-1, len(RANKS), (TOKENS,), device=device)
        self.options = {"bias": normal(sum(WIDTHS)), "batch_invariant": True}
        if gate:
            self.options |= {"activation": "silu", "norm_weight": normal(K)}

    def __call__(self, rows, ids=None, pool=True, **options):
        if pool:
            options |= {
                "adapters": self.pool,
                "adapter_ids": self.ids[rows] if ids is None else ids,
            }
        options |= self.options | {"residual": self.residual[rows], "out_dtype": torch.float32}
        return linfuse.linear(self.x[rows], self.w, **options).view(torch.int32)


@pytest.fixture(params=itertools.product([*FORMATS, "fp8 in blocks"], [None, "stacked"]), ids=str)
def layer(request, device):
    format, gate = request.param
    return Layer(device, format, torch.bfloat16 if gate else torch.float16, gate)


def test_a_row_alone_in_any_batch_and_beside_any_adapters(layer):
    whole = layer(slice(None))
    for count in (1, 2, 7, 16, 17, 33, 64, 100, 129, 257):
        rows = torch.randperm(TOKENS, device=whole.device)[:count]
        assert torch.equal(layer(rows), whole[rows]), count
    for other in (-1, 1, 2):
        ids = layer.ids[:70].clone()
        ids[1::2] = other
        assert torch.equal(layer(slice(70), ids)[::2], whole[:70:2]), other


def test_with_or_without_a_pool(layer):
    base = torch.nonzero(layer.ids[:200] < 0)[:, 0]
    beside_adapters = layer(slice(200))[base]
    assert torch.equal(layer(base, pool=False), beside_adapters)
    assert torch.equal(layer(base[:1], pool=False), beside_adapters[:1])


def test_every_tiling_on_a_gpu_gives_the_same_bits(layer):
    if linfuse.explain(layer.x, layer.w, batch_invariant=True).kernel != "cuda_wgmma":
        pytest.skip("needs the kernel with ranked tilings")
    expected = layer(slice(250))
    for rank in range(1, 21):
        assert torch.equal(layer(slice(250), kernel=f"cuda_wgmma#{rank}"), expected), rank


@pytest.mark.parametrize("gate", [None, "stacked"])
def test_the_transposed_mainloop_gives_the_same_bits(device, gate):
    w = pack(torch.randn(2048, 4500, device=device), "fp8 in blocks", gate)
    x = torch.randn(2048, 4500, device=device).bfloat16()
    options = {"batch_invariant": True, "out_dtype": torch.float32}
    plan = linfuse.explain(x, w, **options)
    if plan.kernel != "cuda_wgmma":
        pytest.skip("needs the wgmma kernel")
    assert "transposed" in plan.tiling
    assert "transposed" not in linfuse.explain(x[-40:], w, **options).tiling
    whole = linfuse.linear(x, w, **options)
    assert torch.equal(linfuse.linear(x[-40:], w, **options), whole[-40:])

    codes, scales, _ = w.unpack()
    scales[-1] *= 2
    by_row = linfuse.pack_quantized(codes, scales, **FORMATS["fp8 in groups"], gate=gate)
    assert "transposed" not in linfuse.explain(x, by_row, **options).tiling
    assert torch.equal(linfuse.linear(x, by_row, **options)[:, :-1], whole[:, :-1])


def test_without_it_the_same_rows_do_differ(device):
    layer = Layer(device, "int8", torch.bfloat16, None)
    layer.options["batch_invariant"] = False
    assert not torch.equal(layer(slice(4)), layer(slice(100))[:4])


def test_it_holds_in_eager_and_compiled_calls(device):
    layer = Layer(device, "int8", torch.float32, None)

    def call(x):
        return linfuse.linear(x, layer.w, batch_invariant=True)

    expected = call(layer.x[:3])
    assert torch.equal(call(layer.x[:40])[:3], expected)
    assert torch.equal(
        torch.compile(call, backend="aot_eager", fullgraph=True)(layer.x[:40])[:3], expected
    )


def test_it_must_be_a_bool():
    with pytest.raises(TypeError, match="batch_invariant is 'yes', expected True or False"):
        linfuse.linear(torch.ones(1, 4), torch.ones(2, 4), batch_invariant="yes")
