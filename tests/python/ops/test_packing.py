"""Packing on a GPU, from checkpoints' words, and into a weight that is in use."""

import math
import pickle

import pytest
import torch

import linfuse

BITS = {"int4": 4, "int8": 8}


def assert_same(weight, other):
    ours, theirs = weight.buffers(), other.buffers()
    assert ours.keys() == theirs.keys()
    for name, values in ours.items():
        torch.testing.assert_close(values.cpu(), theirs[name].cpu(), rtol=0, atol=0)
    assert weight._scheme == other._scheme


def in_words(codes, bits, order=None):
    """Packs the last axis, as the makers of checkpoints do."""
    fields = 32 // bits
    stored = torch.nn.functional.pad(codes.long() + 2 ** (bits - 1), (0, -codes.shape[1] % fields))
    stored = stored.unflatten(1, (-1, fields))[..., order or slice(None)]
    return (stored << bits * torch.arange(fields)).sum(-1).int()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("group_size", [None, 32, 128])
@pytest.mark.parametrize(
    ("format", "zero_point"),
    [("int8", False), ("int8", True), ("int4", False), ("int4", True), ("fp8", False)],
)
def test_a_gpu_rounds_to_the_hosts_bits(gpu, format, zero_point, group_size, dtype):
    exponents = (
        torch.linspace(-12, 3.5, 90) if dtype == torch.float16 else torch.linspace(-44, 36, 90)
    )
    matrix = (torch.randn(1000, 90) * 10**exponents).to(dtype).T
    matrix[3], matrix[4] = 0, matrix[4].abs()
    matrix[5] = torch.arange(1000) % 255 / 2  # ties
    for rows in matrix, matrix[:40].contiguous(), matrix[:0], matrix[:, :1]:
        options = {"group_size": group_size, "zero_point": zero_point}
        on_gpu = linfuse.pack(rows.to(gpu), format, **options)
        on_host = linfuse.pack(rows, format, **options)
        assert_same(on_gpu, on_host)
        assert_same(on_gpu, linfuse.pack(rows, format, device=gpu, **options))
        codes = on_gpu.unpack()[0].cpu().view(torch.int8)
        assert torch.equal(codes, on_host.unpack()[0].view(torch.int8))


@pytest.mark.parametrize("format", BITS)
@pytest.mark.parametrize("words", ["compressed-tensors", "gptq", "awq"])
@pytest.mark.parametrize(("k", "shuffled"), [(128, False), (128, True), (75, False)])
def test_words_give_the_same_weight_as_their_codes(device, format, words, k, shuffled):
    bits, groups = BITS[format], math.ceil(k / 32)
    bound = 2 ** (bits - 1)
    codes = torch.randint(-bound, bound, (24, k), dtype=torch.int8)
    scales, zeros = torch.rand(groups, 24).half().T, torch.randint(-bound, bound, (24, groups))
    options = {"group_size": 32, "g_idx": torch.randperm(k) // 32 if shuffled else None}
    stored = {
        "compressed-tensors": in_words(codes, bits),
        "gptq": in_words(codes, bits).T.contiguous(),
        "awq": in_words(codes.T, bits, [0, 2, 4, 6, 1, 3, 5, 7] if bits == 4 else [0, 2, 1, 3]),
    }[words]
    weight = linfuse.pack_quantized(
        stored.to(device), scales.to(device), zeros, format, words=words, k=k, **options
    )
    assert weight.device.type == device
    assert_same(weight, linfuse.pack_quantized(codes, scales, zeros, format, **options))
    assert torch.equal(weight.unpack()[0].cpu(), codes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"words": "marlin"}, "words is 'marlin', expected one of"),
        ({"words": "gptq", "format": "fp8"}, "words is set to a layout of integers, .* for fp8"),
        ({"words": "gptq", "k": 12}, "k is 12, expected 13 to 16"),
        ({"words": "gptq", "k": 17}, "k is 17, expected 13 to 16"),
        ({"words": "gptq", "k": 0}, "k is 0"),
        ({"words": "awq"}, "scales has shape"),
        ({}, "codes is int32, expected int8"),
    ],
)
def test_words_that_do_not_fit_are_refused(device, options, message):
    words = torch.zeros(4, 4, dtype=torch.int32, device=device)
    with pytest.raises(ValueError, match=f"pack_quantized: {message}"):
        linfuse.pack_quantized(words, torch.ones(4), **options)


def test_the_first_bad_row_is_named(device):
    def spoiled(value, dtype=torch.float32):
        values = torch.ones(70, 64, dtype=dtype, device=device)
        values[[41, 69], -1] = value
        return values

    with pytest.raises(ValueError, match="NaN or an infinity in row 41"):
        linfuse.pack(spoiled(math.inf), "int8")
    good = {"codes": spoiled(1, torch.int8), "scales": spoiled(1)[:, -2:], "format": "int4"}
    for bad, message in [
        ({"codes": spoiled(8, torch.int8)}, "codes has a value in row 41"),
        ({"scales": spoiled(math.nan)[:, -2:]}, "scales is nan in row 41"),
        ({"zeros": spoiled(0.5)[:, -2:]}, "zeros is 0.5 in row 41"),
    ]:
        with pytest.raises(ValueError, match=message):
            linfuse.pack_quantized(**good | bad, group_size=32)


@pytest.mark.parametrize("options", [{}, {"format": "int4", "group_size": 32, "zero_point": True}])
def test_a_copy_refills_the_same_memory(device, options):
    weight, other = (linfuse.pack(torch.randn(8, 64, device=device), **options) for _ in "ab")
    addresses = [each.data_ptr() for each in weight.buffers().values()]
    assert weight.copy_(other.to("cpu")) is weight
    assert torch.equal(weight.dequantize(), other.dequantize())
    assert [each.data_ptr() for each in weight.buffers().values()] == addresses
    assert sum(each.nbytes for each in weight.buffers().values()) == weight.nbytes


def test_a_copy_of_what_calls_would_misread_is_refused():
    matrix = torch.randn(8, 64)
    weight = linfuse.pack(matrix, "int4", group_size=32)
    before = weight.dequantize()
    for values, options, message in [
        (matrix[:4], {}, r"shape is \[4, 64\], expected \[8, 64\]"),
        (matrix, {"gate": "stacked"}, "gate is stacked, expected None"),
        (matrix, {"zero_point": True}, "zeros is .*, expected None"),
        (matrix.half(), {}, "scales is .*float16"),
        (matrix * 1e6, {}, "values past float16"),
    ]:
        with pytest.raises(ValueError, match=message):
            weight.copy_(linfuse.pack(2 * values, "int4", group_size=32, **options))
    assert torch.equal(weight.dequantize(), before)


def test_scales_in_blocks_are_refilled_only_with_such(device):
    options = {"format": "fp8", "group_size": 128, "activations": "fp8", "device": device}
    codes = torch.randn(200, 256).to(torch.float8_e4m3fn)
    rows = torch.rand(2, 2).repeat_interleave(128, 0)[:200]
    in_blocks = linfuse.pack_quantized(codes, torch.rand(2, 2), **options)
    in_blocks.copy_(pickle.loads(pickle.dumps(linfuse.pack_quantized(codes, rows, **options))))
    before = in_blocks.dequantize()
    rows[199, 1] *= 2
    by_row = linfuse.pack_quantized(codes, rows, **options)
    with pytest.raises(ValueError, match="scales for each row, expected them in blocks"):
        in_blocks.copy_(by_row)
    assert torch.equal(in_blocks.dequantize(), before)
    assert torch.equal(by_row.copy_(in_blocks).dequantize(), before)
