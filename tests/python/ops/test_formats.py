"""Int4, fp8, groups of scales, activation order and W8A8, through the Python surface."""

import copy

import pytest
import torch
from bounds import assert_rounded_once
from exact_layer import assert_equal

import linfuse

FP8 = torch.float8_e4m3fn
SCHEMES = [
    {"format": "int4"},
    {"format": "int4", "group_size": 32, "zero_point": True},
    {"format": "int8", "group_size": 64},
    {"format": "fp8"},
    {"format": "fp8", "group_size": 128},
    {"format": "int8", "activations": "int8"},
    {"format": "fp8", "activations": "fp8"},
]


def shuffled_int4(n, k, device):
    groups = -(-k // 32)
    codes = torch.randint(-8, 8, (n, k), dtype=torch.int8, device=device)
    scales = torch.rand(n, groups, device=device).half()
    zeros = torch.randint(-8, 9, (n, groups), device=device)
    g_idx = (torch.randperm(k, device=device) // 32).int()
    w = linfuse.pack_quantized(codes, scales, zeros, "int4", group_size=32, g_idx=g_idx)
    return w, codes, scales, zeros, g_idx


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("zero_point", [False, True])
@pytest.mark.parametrize(("format", "steps"), [("int4", 15), ("int8", 254)])
def test_each_group_is_within_half_a_step_of_its_own_grid(device, format, steps, zero_point, dtype):
    sizes = torch.tensor([1.0, 0.01, 30.0], device=device).repeat_interleave(64)[:150]
    matrix = ((torch.randn(9, 150, device=device) + 1) * sizes).to(dtype)
    w = linfuse.pack(matrix, format, group_size=64, zero_point=zero_point)
    errors = (w.dequantize(torch.float32) - matrix.float()).abs()
    scales = w.unpack()[1]
    assert (scales.shape, scales.dtype) == ((9, 3), dtype)
    for group, error in zip(matrix.float().split(64, 1), errors.split(64, 1), strict=True):
        low, high = group.clamp(max=0).amin(1, True), group.clamp(min=0).amax(1, True)
        step = (high - low if zero_point else 2 * torch.maximum(high, -low)) / steps
        # A scale is rounded up to its type.
        assert (error <= 0.5001 * step * (1 + torch.finfo(dtype).eps)).all()


@pytest.mark.parametrize("tokens", [1, 16, 40, 200])
@pytest.mark.parametrize("largest", [2.0**-90, 1.0, 510.0, 512.0, 2.0**100])
def test_int4_takes_bfloat16_scales_of_any_size(device, largest, tokens):
    codes = torch.randint(-8, 8, (72, 256), dtype=torch.int8, device=device)
    scales = (largest * (2 * torch.rand(72, 2, device=device) - 1)).bfloat16()
    scales[5, 1] = -largest
    w = linfuse.pack_quantized(codes, scales, format="int4", group_size=128)
    kept = w.unpack()[1]
    assert kept.dtype == (torch.bfloat16 if largest < 512 else torch.float32)
    assert_equal(kept.float(), scales.float())
    inputs = 255 - torch.arange(tokens, device=device)
    x = torch.eye(256, dtype=torch.bfloat16, device=device)[inputs]
    matrix = codes.float() * scales.float().repeat_interleave(128, 1)
    assert_equal(linfuse.linear(x, w), matrix.T[inputs].bfloat16())


def test_fp8_rounds_as_pytorch_does(device):
    matrix = torch.randn(7, 300, device=device) * torch.logspace(-5, 0, 300, device=device)
    codes, scales, zeros = linfuse.pack(matrix, "fp8").unpack()
    assert_equal(scales.cpu(), matrix.cpu().abs().amax(1, keepdim=True) / 448)
    assert_equal(codes.float(), (matrix / scales).to(FP8).float())
    assert zeros is None


@pytest.mark.parametrize("tokens", [1, 254])
def test_every_fp8_code_is_multiplied_exactly(device, tokens):
    codes = torch.tensor([b for b in range(256) if b % 128 != 127], dtype=torch.uint8).view(FP8)
    w = linfuse.pack_quantized(codes[:, None], torch.tensor(0.5), format="fp8", device=device)
    y = linfuse.linear(torch.ones(tokens, 1, device=device), w)
    assert_equal(y.cpu(), codes.float().expand(tokens, -1) / 2)


def test_int4_takes_little_over_half_a_byte_a_parameter(device):
    matrix = torch.randn(64, 4096, dtype=torch.bfloat16, device=device)
    assert linfuse.pack(matrix, "int4", group_size=128).nbytes == 64 * (2048 + 32 * 2)


def test_activation_order_is_kept_exactly(device):
    w, codes, scales, zeros, g_idx = shuffled_int4(5, 100, device)
    assert_equal(w.dequantize(torch.float32), (codes - zeros[:, g_idx]) * scales.float()[:, g_idx])
    for kept, given in zip((*w.unpack(), w.g_idx), (codes, scales, zeros, g_idx), strict=True):
        assert_equal(kept, given)
    in_order = torch.arange(100, device=device) // 32
    assert linfuse.pack_quantized(*w.unpack(), "int4", group_size=32, g_idx=in_order).g_idx is None


def test_an_adapter_reads_x_in_its_own_order(device):
    w = shuffled_int4(24, 100, device)[0]
    pool = linfuse.AdapterPool(100, 24, device=device)
    a, b, x = (torch.randn(shape, device=device) for shape in [(8, 100), (24, 8), (3, 100)])
    pool.load(0, a, b)
    y = linfuse.linear(x, w, adapters=pool, adapter_ids=torch.zeros(3, device=device).int())
    x, a, b, matrix = (t.double() for t in (x, a, b, w.dequantize(torch.float32)))
    assert_rounded_once(y, x @ (matrix + b @ a).T, x.abs() @ (matrix.abs() + b.abs() @ a.abs()).T)


def test_each_row_keeps_the_scale_of_its_block(device):
    codes = torch.randn(300, 200, device=device).to(FP8)
    blocks = torch.tensor([[1, 2**-10], [2, 2**-20], [4, 8.0]], device=device)
    w = linfuse.pack_quantized(codes, blocks, format="fp8", group_size=128)
    scales = blocks.repeat_interleave(128, 0).repeat_interleave(128, 1)[:300, :200]
    assert_equal(w.dequantize(), codes.float() * scales)


@pytest.mark.parametrize("tokens", [2, 40])
@pytest.mark.parametrize("static", [None, 0.03125])
@pytest.mark.parametrize("format", ["int8", "fp8"])
def test_w8a8_quantises_x_for_the_base_and_not_for_the_adapter(device, format, static, tokens):
    codes, scales, _ = linfuse.pack(torch.randn(20, 72), format).unpack()
    options = {"activations": format, "activation_scale": static, "device": device}
    w = linfuse.pack_quantized(codes, scales, format=format, **options)
    x, a, b = torch.randn(tokens, 72) * 3, torch.randn(4, 72), torch.randn(20, 4)
    pool = linfuse.AdapterPool(72, 20, device=device)
    pool.load(0, a, b)
    ids = torch.zeros(tokens, dtype=torch.int32, device=device)
    y = linfuse.linear(x.to(device), w, adapters=pool, adapter_ids=ids)

    scale = static or x.abs().amax(1, keepdim=True) / (127 if format == "int8" else 448)
    steps = x / scale
    rounded = steps.round().clamp(-128, 127) if format == "int8" else steps.clamp(-448, 448).to(FP8)
    x, a, b, matrix = x.double(), a.double(), b.double(), codes.double() * scales
    exact = (rounded.double() * scale) @ matrix.T + x @ a.T @ b.T
    assert_rounded_once(y, exact, x.abs() @ (matrix.abs() + b.abs() @ a.abs()).T)


def int8_product(x, codes, kernel):
    w = linfuse.pack_quantized(codes, torch.tensor(1.0), activations="int8", activation_scale=1.0)
    return linfuse.linear(x, w, kernel=kernel)


@pytest.mark.parametrize("kernel", ["cpu_w8a8", "cpu_reference"])
@pytest.mark.parametrize("tokens", [1, 20])
def test_int8_products_are_summed_exactly_on_the_cpu(tokens, kernel):
    # The sums pass 2**24 by far, and then cancel.
    codes = torch.randint(100, 128, (5, 60_000), dtype=torch.int8)
    x = torch.randint(100, 128, (tokens, 60_000))
    x[:, 30_000:] *= -1
    assert_equal(int8_product(x.float(), codes, kernel), (x @ codes.long().T).float())


@pytest.mark.parametrize("code", [-128, 127])
def test_int8_sums_past_int32_do_not_wrap(code):
    k = 2**18
    y = int8_product(torch.full((1, k), -128.0), torch.full((1, k), code, dtype=torch.int8), None)
    assert y.item() == -128 * code * k


@pytest.mark.parametrize("static", [None, 0.5])
@pytest.mark.parametrize("special", ["nan", "inf", "-inf"])
def test_a_non_finite_int8_input_gives_what_the_reference_gives(special, static):
    codes, x = torch.randint(-128, 128, (5, 70), dtype=torch.int8), torch.randn(3, 70)
    x[1, 66] = float(special)
    w = linfuse.pack_quantized(codes, torch.ones(()), activations="int8", activation_scale=static)
    y, expected = (linfuse.linear(x, w, kernel=name) for name in ("cpu_w8a8", "cpu_reference"))
    torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)
    saturates = static is not None and special != "nan"
    assert y.isnan().all(1).tolist() == [False, not saturates, False]


@pytest.mark.parametrize("options", SCHEMES, ids=str)
@pytest.mark.parametrize("shape", [(0, 5), (4, 0), (6, 70)], ids=str)
def test_a_copy_computes_the_same(device, options, shape):
    w = linfuse.pack(torch.randn(shape, device=device).half(), gate="stacked", **options)
    other = copy.deepcopy(w)
    assert repr(other) == repr(w)
    x = torch.randn(3, shape[1], device=device)
    assert_equal(linfuse.linear(x, other), linfuse.linear(x, w))


def test_a_modules_state_has_the_order_and_the_static_scale(device):
    def static(scale):
        codes, scales, _ = linfuse.pack(torch.randn(5, 100, device=device), "int8").unpack()
        return linfuse.pack_quantized(codes, scales, activations="int8", activation_scale=scale)

    x = torch.randn(3, 100, device=device)
    pairs = [static(0.1), static(0.7)], [shuffled_int4(5, 100, device)[0] for _ in range(2)]
    for saved, other in ([linfuse.nn.Linear(w) for w in pair] for pair in pairs):
        assert not torch.equal(other(x), saved(x))
        other.load_state_dict(saved.state_dict())
        assert_equal(other.bfloat16()(x), saved(x))


@pytest.mark.parametrize("options", SCHEMES[1::2], ids=str)
def test_the_op_passes_opcheck(device, options):
    w = linfuse.pack(torch.randn(6, 70, device=device), **options)
    x = torch.randn(3, 70, device=device)
    operands = linfuse._ops._operands(x, w, *[None] * 6, (None, 0.0, False), None, None)
    torch.library.opcheck(
        torch.ops.linfuse.linear.default, operands, test_utils=("test_faketensor",)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_size": 48}, "group_size is 48, expected a multiple of 32"),
        ({"group_size": -1}, "group_size is -1, expected a multiple of 32, or None"),
        ({"format": "fp8", "zero_point": True}, "expected none for fp8 weights"),
        ({"format": "dense", "group_size": 32}, "expected none for a dense weight"),
        ({"activations": "int8"}, "activations is int8 beside int4 weights"),
        ({"format": "int8", "activations": "fp8"}, "expected one format for both: int8 or fp8"),
        ({"format": "int8", "activations": "int8", "group_size": 32}, "beside int8 in groups"),
        ({"format": "int8", "activations": "int8", "zero_point": True}, "beside zero points"),
    ],
)
def test_pack_refuses(options, message):
    with pytest.raises(ValueError, match=f"^pack: .*{message}"):
        linfuse.pack(torch.ones(2, 64), **{"format": "int4"} | options)


INT8 = {"format": "int8", "group_size": None, "scales": torch.ones(2)}
NAN_CODES = torch.full((2, 64), torch.nan).to(FP8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"codes": torch.full((2, 64), 8, dtype=torch.int8)}, "int4 lacks, expected -8 to 7"),
        ({"codes": NAN_CODES, "format": "fp8"}, "fp8 lacks"),
        ({"format": "fp8"}, "codes is int8, expected float8_e4m3"),
        ({"scales": torch.ones(2, 3)}, r"scales has shape \[2, 3\], expected \[2, 2\]"),
        ({"zeros": torch.full((2, 2), 9)}, "zeros is 9 in row 0, expected .* -8 to 8"),
        ({"g_idx": torch.arange(63) % 2}, r"g_idx has shape \[63\], expected \[64\]"),
        ({"g_idx": torch.arange(64) % 3}, "a group in g_idx is 2, expected 0 to 1"),
        ({"g_idx": torch.zeros(64)}, "g_idx is float32, expected int32 or int64"),
        ({"g_idx": torch.zeros(64).int()}, "more than 32 inputs in group 0"),
        ({"g_idx": torch.arange(64), "scales": torch.ones(2, 999)}, "number of groups in scales"),
        (INT8 | {"g_idx": torch.zeros(64).int()}, "expected a group_size with it"),
        (INT8 | {"activation_scale": 1.0}, "expected activations with it"),
        (INT8 | {"activations": "int8", "activation_scale": 0.0}, "expected a positive, finite"),
        (INT8 | {"activations": "int8", "activation_scale": -2}, "activation_scale is -2"),
        (INT8 | {"activations": "int8", "activation_scale": 1e99}, "activation_scale is inf"),
    ],
)
def test_pack_quantized_refuses(change, message):
    codes = torch.zeros(2, 64, dtype=torch.int8)
    arguments = {"codes": codes, "scales": torch.ones(2, 2), "format": "int4", "group_size": 32}
    with pytest.raises(ValueError, match=f"^pack_quantized: .*{message}"):
        linfuse.pack_quantized(**arguments | change)
