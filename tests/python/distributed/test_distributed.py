"""Column- and row-parallel layers on 2 and 4 ranks, against the whole layer in float64."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from bounds import ACTIVATIONS, FLOAT32_SUMS, assert_rounded_once
from ranks import Ranks, alone_on_nccl

import linfuse
from linfuse.distributed import ColumnParallelLinear, RowParallelLinear

IDS = torch.tensor([0, -1, 1, 0, 1])
SCHEMES = {
    "dense": {},
    "int8": {"format": "int8"},
    "int8_zeros": {"format": "int8", "zero_point": True},
    "int8_groups": {"format": "int8", "group_size": 64},
    "int4": {"format": "int4"},
    "int4_groups": {"format": "int4", "group_size": 128, "zero_point": True},
    "fp8": {"format": "fp8"},
    "fp8_groups": {"format": "fp8", "group_size": 128},
}

both_sizes = pytest.mark.parametrize("size", [2, 4])


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    ranks = Ranks(tmp_path_factory.mktemp("ranks"))
    yield ranks
    ranks.stop()


class Whole:
    """A layer with two adapters: one with gain and bias everywhere, one on the last slice only."""

    def __init__(self, weight, widths=None, activation=None):
        n, k = weight.shape
        self.weight, self.activation, self.widths = weight, activation, widths or [n]
        self.x, self.bias = torch.randn(len(IDS), k), torch.randn(n)
        skipped = [None] * (len(self.widths) - 1)
        self.adapters = [
            {
                "a": [torch.randn(3, k) for _ in self.widths],
                "b": [torch.randn(width, 3) for width in self.widths],
                "scale": 0.5,
                "gain": [torch.rand(width) + 0.5 for width in self.widths],
                "bias": [torch.randn(width) for width in self.widths],
            },
            {"a": [*skipped, torch.randn(7, k)], "b": [*skipped, torch.randn(self.widths[-1], 7)]},
        ]

    def split(self, kind, group, **options):
        options = {"activation": self.activation, "widths": self.widths, "group": group, **options}
        layer = kind(self.weight, self.bias, **options)
        for slot, adapter in enumerate(self.adapters):
            layer.load_adapter(slot, **adapter)
        return layer

    def before_activation(self, of=lambda tensor: tensor):
        """With of=torch.abs, the sum of the terms' magnitudes."""

        def exact(tensor):
            return of(tensor.double())

        x = exact(self.x)
        z = x @ exact(self.weight.dequantize(torch.float32)).T
        for token, slot in enumerate(IDS):
            adapter = self.adapters[slot] if slot >= 0 else {"a": []}
            for i, (part, a) in enumerate(
                zip(z[token].split(self.widths), adapter["a"], strict=False)
            ):
                if a is not None:
                    part += adapter.get("scale", 1) * exact(adapter["b"][i]) @ (exact(a) @ x[token])
                if "gain" in adapter:
                    part.mul_(adapter["gain"][i]).add_(exact(adapter["bias"][i]))
        return z + exact(self.bias)

    def check_columns(self, group, **options):
        layer = self.split(ColumnParallelLinear, group, **options)
        exact, magnitude = self.before_activation(), self.before_activation(torch.abs)
        assert_rounded_once(layer(self.x, IDS), exact[:, layer.rows], magnitude[:, layer.rows])
        assert gathered(layer.rows, group).unique().tolist() == list(range(len(self.bias)))
        return layer

    def check_rows(self, group):
        layer = self.split(RowParallelLinear, group)
        assert torch.equal(
            layer.local.weight.dequantize()
            if self.weight.format != "dense"
            else layer.local.weight,
            self.weight.dequantize()[:, layer.columns],
        )
        y = layer(self.x[:, layer.columns], IDS)
        assert_rounded_once(y, self.before_activation(), self.before_activation(torch.abs))
        return layer


def gathered(tensor, group, axis=0):
    parts = [None] * group.size()
    dist.all_gather_object(parts, tensor, group)
    return torch.cat(parts, axis)


def any_format(group, scheme):
    # The cuts fall between groups, on a multiple of 32 within one, and anywhere.
    for k in 512, 384, 301:
        whole = Whole(linfuse.pack(torch.randn(45, k), **scheme), [30, 15])
        whole.check_columns(group)
        whole.check_rows(group)


@both_sizes
@pytest.mark.parametrize("scheme", SCHEMES)
def test_any_format(ranks, size, scheme):
    ranks.run(size, any_format, SCHEMES[scheme])


def quantised_activations(group, format):
    codes, scales, _ = linfuse.pack(torch.randn(40, 256), format).unpack()
    options = {"format": format, "activations": format}
    static = linfuse.pack_quantized(codes, scales, **options, activation_scale=0.03)
    x = torch.randn(5, 256)
    for weight in static, linfuse.pack_quantized(codes, scales, **options):
        columns = ColumnParallelLinear(weight, group=group)
        torch.testing.assert_close(columns(x), linfuse.linear(x, weight)[:, columns.rows])
        rows = RowParallelLinear(weight, group=group)
        # A dynamic scale comes from the inputs that a rank has.
        parts = x[None] * torch.eye(group.size()).repeat_interleave(len(rows.columns), 1)[:, None]
        expected = (
            linfuse.linear(x, weight) if weight is static else linfuse.linear(parts, weight).sum(0)
        )
        torch.testing.assert_close(rows(x[:, rows.columns]), expected)


@both_sizes
@pytest.mark.parametrize("format", ["int8", "fp8"])
def test_quantised_activations(ranks, size, format):
    ranks.run(size, quantised_activations, format)


def epilogue(group, gate, activation):
    weight = linfuse.pack(torch.randn(44, 70) / 8, "int8", gate=gate)
    whole = Whole(weight, [22, 22] if gate == "stacked" else None, activation)
    z, residual = whole.before_activation(), torch.randn(len(IDS), weight.out_features)
    halves = {None: (z, 1), "stacked": z.chunk(2, 1), "interleaved": (z[:, ::2], z[:, 1::2])}[gate]
    expected = (ACTIVATIONS[activation](halves[0]) * halves[1]).float()

    columns = whole.split(ColumnParallelLinear, group)
    outputs = gathered(columns(whole.x, IDS), group, 1)
    torch.testing.assert_close(outputs, expected, rtol=1e-4, atol=1e-4)
    rows = whole.split(RowParallelLinear, group)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        y = rows(whole.x[:, rows.columns], IDS, residual)
    torch.testing.assert_close(y, expected + residual, rtol=1e-4, atol=1e-4)
    assert all_reduce.call_count == 1


@both_sizes
@pytest.mark.parametrize(
    ("gate", "activation"),
    [(None, "gelu"), (None, "relu"), ("stacked", "silu"), ("interleaved", "gelu_tanh")],
)
def test_activation_gate_and_residual(ranks, size, gate, activation):
    ranks.run(size, epilogue, gate, activation)


def half_precision(group, dtype):
    weight, x, bias = (torch.randn(shape).to(dtype) for shape in ((40, 256), (5, 256), (40,)))
    layer = RowParallelLinear(weight, bias, group=group)
    y = layer(x[:, layer.columns])
    assert y.dtype == dtype
    parts = zip(
        x.double().chunk(group.size(), 1), weight.double().chunk(group.size(), 1), strict=True
    )
    partials = torch.stack([inputs @ columns.T for inputs, columns in parts])
    # Each rank rounds its product, and each addition of the all-reduce rounds its sum.
    roundings = group.size() * torch.finfo(dtype).eps / 2 + FLOAT32_SUMS
    assert_rounded_once(y, partials.sum(0) + bias, partials.abs().sum(0), roundings)
    assert (gathered(y[None], group) == y).all()


@both_sizes
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(ranks, size, dtype):
    ranks.run(size, half_precision, dtype)


def shares_past_float16(group):
    x = torch.full((1, 64), 256.0, dtype=torch.half)
    weight = torch.full((8, 64), 32.0, dtype=torch.half)
    weight[:, 32:] *= -1
    weight[:, 0] += 1
    layer = RowParallelLinear(weight, group=group)
    assert layer(x[:, layer.columns]).tolist() == [[256] * 8]


@both_sizes
def test_the_ranks_shares_may_pass_float16(ranks, size):
    ranks.run(size, shares_past_float16)


def replicated_kv_heads(group):
    whole = Whole(linfuse.pack(torch.randn(192, 64), "int8"), [128, 32, 32])
    layer, rank = whole.check_columns(group, head_size=16), group.rank()
    starts = 32 * rank, 32 * rank + 16, 128 + 16 * (rank // 2), 160 + 16 * (rank // 2)
    assert layer.rows.tolist() == [start + i for start in starts for i in range(16)]


def test_replicated_kv_heads(ranks):
    ranks.run(4, replicated_kv_heads)


def activation_order(group, k, group_size):
    codes, scales, zeros = linfuse.pack(
        torch.randn(24, k), "int4", group_size=group_size, zero_point=True
    ).unpack()
    g_idx = torch.randperm(k) // group_size
    weight = linfuse.pack_quantized(
        codes, scales, zeros, "int4", group_size=group_size, g_idx=g_idx
    )
    whole = Whole(weight)
    whole.check_columns(group)
    part = whole.check_rows(group).local.weight
    if group_size > 32:
        assert part.nbytes < 0.6 * weight.nbytes


@pytest.mark.parametrize(("k", "group_size"), [(256, 32), (70, 32), (1024, 128)])
def test_activation_order_with_an_adapter(ranks, k, group_size):
    ranks.run(4, activation_order, k, group_size)


def block_scales(group):
    codes = torch.ones(384, 384).to(torch.float8_e4m3fn)
    scales = torch.tensor([1.0, 2.0, 4.0])[:, None] * torch.tensor([1.0, 8.0, 64.0])
    whole = Whole(linfuse.pack_quantized(codes, scales, format="fp8", group_size=128))
    layer = whole.check_columns(group)
    assert torch.equal(layer.local.weight.dequantize()[:, 0], 2.0 ** (layer.rows // 128))
    whole.check_rows(group)


@both_sizes
def test_block_scales_split_off_a_boundary(ranks, size):
    ranks.run(size, block_scales)


def parts_are_copies(group):
    weight = torch.randn(40, 64)
    for kind in ColumnParallelLinear, RowParallelLinear:
        part = kind(weight, group=group).local.weight
        assert part.untyped_storage().nbytes() == weight.nbytes // group.size()


def test_a_part_does_not_keep_the_whole_alive(ranks):
    ranks.run(4, parts_are_copies)


def bad_adapters(group, kind):
    whole = Whole(linfuse.pack(torch.randn(40, 64)))
    layer = whole.split(kind, group, max_rank=8)
    x = whole.x[:, layer.columns] if kind is RowParallelLinear else whole.x
    before, a, b = layer(x, IDS), torch.ones(2, 64), torch.ones(40, 2)
    corner_a, corner_b = a.clone(), b.clone()
    corner_a[-1, -1] = corner_b[-1, -1] = torch.nan  # in one rank's part alone
    for arguments, message in [
        ({"a": corner_a, "b": b}, r"a\[0\] has a value that is not finite"),
        ({"a": a, "b": corner_b}, r"b\[0\] has a value that is not finite"),
        ({"a": a, "b": b, "bias": corner_b[:, -1]}, r"bias\[0\] has a value that is not finite"),
        ({"a": a[:, :32], "b": b}, r"\[2, 32\], expected a floating-point \[2, 64\]"),
        ({"a": a, "b": b, "gain": torch.ones(20)}, r"gain\[0\] is .*\[20\], expected .*\[40\]"),
        ({"a": [a, a], "b": [b, b]}, "a has 2 entries"),
        ({"a": a, "b": None}, r"b\[0\] is"),
        ({"a": torch.ones(9, 64), "b": torch.ones(40, 9)}, "rank 9"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            layer.load_adapter(0, **arguments)
    assert torch.equal(layer(x, IDS), before)
    layer.unload_adapter(0)
    with pytest.raises(ValueError, match="empty"):
        layer(x, IDS)


@pytest.mark.parametrize("kind", [ColumnParallelLinear, RowParallelLinear])
def test_every_rank_refuses_a_bad_adapter(ranks, kind):
    ranks.run(2, bad_adapters, kind)


def bad_layers(group):
    weight = torch.ones(48, 32)
    for kind, arguments, message in [
        (
            ColumnParallelLinear,
            {"head_size": 16},
            "3 heads of 16, expected a multiple or a divisor",
        ),
        (RowParallelLinear, {"head_size": 16}, "2 heads of 16, expected a multiple of the 4 ranks"),
        (ColumnParallelLinear, {"head_size": 0}, "head_size is 0"),
        (ColumnParallelLinear, {"widths": [45, 3]}, "a width is 3"),
        (RowParallelLinear, {"widths": [40, 4]}, "add up to 48"),
        (RowParallelLinear, {"bias": torch.ones(12)}, r"bias has shape \[12\], expected \[48\]"),
        (RowParallelLinear, {"activation": "tanh"}, "activation is 'tanh'"),
    ]:
        with pytest.raises(ValueError, match=f"{kind.__name__}: .*{message}"):
            kind(weight, group=group, **arguments)
    with pytest.raises(ValueError, match=r"weight has shape \[2, 48, 32\], expected \[N, K\]"):
        ColumnParallelLinear(linfuse.pack(torch.ones(2, 48, 32), "int8"), group=group)
    with pytest.raises(ValueError, match=r"residual is \[48\] on cpu, expected \[5, 48\]"):
        RowParallelLinear(weight, group=group)(torch.ones(5, 8), residual=torch.ones(48))


def test_bad_layers(ranks):
    ranks.run(4, bad_layers)


def cuts_through_groups(group):
    # Ranks 0 and 2 start at a group, and would wait for the others in their first call.
    for format, k in ("mxfp4", 192), ("nvfp4", 96):
        with pytest.raises(ValueError, match=f"RowParallelLinear: rank 1's .* start at {k // 4}"):
            RowParallelLinear(linfuse.pack(torch.ones(4, k), format), group=group)


def test_every_rank_refuses_a_cut_through_a_group_with_a_byte_for_a_scale(ranks):
    ranks.run(4, cuts_through_groups)


def on_a_device(group, device):
    whole = Whole(linfuse.pack(torch.randn(48, 256), "int8"), [32, 16])
    exact, magnitude = whole.before_activation(), whole.before_activation(torch.abs)
    x, ids = whole.x.to(device), IDS.to(device)
    columns = whole.split(ColumnParallelLinear, group, device=device)
    assert_rounded_once(columns(x, ids).cpu(), exact[:, columns.rows], magnitude[:, columns.rows])
    rows = whole.split(RowParallelLinear, group, device=device)
    assert_rounded_once(rows(x[:, rows.columns], ids).cpu(), exact, magnitude)


def test_a_named_device(ranks):
    ranks.run(2, on_a_device, "cpu")


def test_nccl(gpu, tmp_path):
    with alone_on_nccl(tmp_path) as group:
        on_a_device(group, gpu)


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group first"):
        RowParallelLinear(torch.ones(8, 8))
