"""MXFP4, NVFP4 and NF4, against their makers' own libraries where those are installed."""

import copy

import pytest
import torch
from bounds import assert_rounded_once
from exact_layer import assert_equal

import linfuse
from linfuse.distributed._shards import take_columns, take_rows

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
GROUPS = {"mxfp4": 32, "nvfp4": 16, "nf4": 64}


def values_of(packed):
    return E2M1[torch.stack([packed & 15, packed >> 4], -1).flatten(-2).long()]


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


@pytest.mark.parametrize("scale_type", [torch.uint8, torch.float8_e8m0fnu])
def test_mxfp4_keeps_every_code_and_exponent(device, scale_type):
    packed, exponents = (
        random_bytes(253, 32),
        torch.arange(253).to(torch.uint8)[:, None].repeat(1, 2),
    )
    w = linfuse.pack_quantized(
        packed, exponents.view(scale_type), format="mxfp4", words="low-first", device=device
    )
    scales = 2.0 ** (exponents.double() - 127)
    assert_equal(w.dequantize(), values_of(packed) * scales.repeat_interleave(32, 1), torch.float32)
    codes, kept, _ = w.unpack()
    assert_equal(codes[:, ::2] + 16 * codes[:, 1::2].int(), packed)
    assert_equal(kept, scales)


def test_nvfp4_multiplies_or_divides_its_scales_as_each_maker_does(device):
    packed, scales = random_bytes(2, 9, 40), random_bytes(2, 9, 5, high=127).view(FP8)
    factors = torch.rand(2) * 1000
    options = {"format": "nvfp4", "words": "low-first", "device": device}
    for name, apply in ("global_scale", torch.mul), ("global_divisor", torch.div):
        w = linfuse.pack_quantized(packed, scales, **options, **{name: factors})
        whole = apply(scales.float(), factors[:, None, None])
        assert_equal(w.dequantize(), values_of(packed) * whole.repeat_interleave(16, -1))
        assert_equal(getattr(w, name), factors[:, None].expand(2, 9))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_nf4_rounds_and_reads_as_bitsandbytes_does(device, dtype):
    bnb = pytest.importorskip("bitsandbytes.functional")
    matrix = torch.randn(40, 192).to(dtype)
    packed, state = bnb.quantize_4bit(matrix, quant_type="nf4")
    expected = bnb.dequantize_4bit(packed, state)
    kept = linfuse.pack_quantized(
        packed.view(40, 96), state.absmax.view(40, 3), format="nf4", words="high-first"
    )
    assert_equal(kept.to(device).dequantize(dtype), expected)
    assert_equal(linfuse.pack(matrix.to(device), "nf4").dequantize(), expected)


@pytest.mark.parametrize("size", [1e-20, 1.0, 1e20])
@pytest.mark.parametrize(("format", "error"), [("mxfp4", 0.115), ("nvfp4", 0.098), ("nf4", 0.095)])
def test_packing_has_the_formats_known_error_on_normal_weights(device, format, error, size):
    matrix = torch.randn(64, 1000, device=device) * size
    matrix[3] = matrix[:, 128:192] = 0
    w = linfuse.pack(matrix, format)
    assert w.group_size == GROUPS[format]
    assert (w.dequantize() - matrix).double().norm() < error * matrix.double().norm()
    assert not w.dequantize()[matrix == 0].any()


def test_e2m1_rounds_to_nearest_and_ties_to_even(device):
    steps = torch.arange(28, device=device) / 4
    nearest = [0, 0, 0.5, 1, 1, 1, 1.5, 2, 2, 2, 2, 3, 3, 3, 4, 4, 4, 4, 4, 4, 4, *[6] * 7]
    w = linfuse.pack(torch.stack([steps, -steps / 8]), "mxfp4")
    assert_equal(w.dequantize(), torch.tensor(nearest) * torch.tensor([[1], [-1 / 8]]))


@pytest.mark.parametrize(("format", "bits"), [("mxfp4", 4.25), ("nvfp4", 4.5), ("nf4", 4.25)])
def test_sizes_are_those_of_the_files(device, format, bits):
    w = linfuse.pack(torch.randn(64, 4096, dtype=torch.bfloat16, device=device), format)
    assert w.nbytes == 64 * (4096 * bits / 8 + (8 if format == "nvfp4" else 0))


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("format", GROUPS)
def test_linear_multiplies_what_dequantize_gives(device, format, tokens):
    w = linfuse.pack(torch.randn(50, 333, device=device), format)
    x, matrix = torch.randn(tokens, 333, device=device), w.dequantize().double()
    assert_rounded_once(
        linfuse.linear(x, w), x.double() @ matrix.T, x.abs() @ matrix.abs().T.float()
    )


@pytest.mark.parametrize("format", GROUPS)
def test_copies_states_and_shards_keep_the_values(device, format):
    w, other = (linfuse.pack(torch.randn(12, 200, device=device) * s, format) for s in (1, 9))
    matrix = w.dequantize()
    layer = linfuse.nn.Linear(other)
    layer.load_state_dict(linfuse.nn.Linear(w).state_dict())
    for same in copy.deepcopy(w), layer.weight, other.copy_(w):
        assert_equal(same.dequantize(), matrix)
    assert_equal(take_rows(w, torch.tensor([7, 2]), w.device).dequantize(), matrix[[7, 2]])
    assert_equal(take_columns(w, range(96, 200), w.device).dequantize(), matrix[:, 96:])


@pytest.mark.parametrize(
    ("saved", "held"), [("nf4", "int8"), ("mxfp4", "int8"), ("mxfp4", "nf4"), ("int8", "nf4")]
)
def test_a_state_of_another_format_with_the_same_shapes_is_refused(saved, held):
    matrix = torch.rand(4, 64)
    source, layer = (
        linfuse.nn.Linear(linfuse.pack(matrix, format, group_size=32)) for format in (saved, held)
    )
    weight = layer.weight
    with pytest.raises(RuntimeError, match="weight_format"):
        layer.load_state_dict(source.state_dict(), strict=False)
    assert layer.weight is weight


@pytest.mark.parametrize(
    ("format", "change", "message"),
    [
        ("mxfp4", {"scales": torch.full((2, 2), 255).byte()}, "scales is nan in row 0"),
        ("mxfp4", {"scales": torch.full((2, 2), 3.0)}, "scales is 3 .* a power of two"),
        ("mxfp4", {"scales": -torch.ones(2, 2)}, "scales is -1 .* a power of two"),
        ("nvfp4", {"scales": torch.full((2, 4), 17.0)}, "scales is 17 .* a value of e4m3"),
        ("nvfp4", {"global_divisor": 0}, "global_divisor is 0"),
        ("nvfp4", {"global_scale": torch.ones(3)}, r"global_scale has shape \[3\], expected \[2\]"),
        ("nvfp4", {"group_size": 32}, "group_size is 32, expected 16 for nvfp4"),
        ("mxfp4", {"global_scale": 2}, "a global scale is set, expected none for mxfp4"),
        ("mxfp4", {"g_idx": torch.arange(64) // 32}, "g_idx is given, expected none for mxfp4"),
        ("nf4", {"codes": torch.full((2, 64), 16).byte()}, "codes has a value .* 0 to 15"),
        ("nf4", {"zeros": torch.ones(2, 1)}, "zero_point is set, expected none for nf4"),
        ("nf4", {"words": "gptq"}, "words is set to a layout of integers"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(format, change, message):
    parts = {"codes": random_bytes(2, 64, high=16), "scales": torch.ones(2, 64 // GROUPS[format])}
    with pytest.raises(ValueError, match=f"pack_quantized: {message}"):
        linfuse.pack_quantized(**parts | change, format=format)
