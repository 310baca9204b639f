import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from exact_layer import assert_equal, integers

import linfuse


@pytest.mark.parametrize("zero_point", [False, True])
def test_int8_is_within_half_a_step(device, zero_point):
    matrix = torch.randn(10, 77, device=device) + 1
    w = linfuse.pack(matrix, "int8", zero_point=zero_point)
    low, high = matrix.clamp(max=0).amin(1, keepdim=True), matrix.amax(1, keepdim=True)
    step = (high - low) / 255 if zero_point else torch.maximum(high, -low) / 127
    assert ((w.dequantize() - matrix).abs() <= 0.5001 * step).all()


def test_a_weight_describes_itself(device):
    matrix = integers(6, 20, device=device, dtype=torch.float16)
    w = linfuse.pack(matrix, "int8", gate="stacked")
    assert (w.shape, w.out_features, w.format, w.gate) == ((6, 20), 3, "int8", "stacked")
    assert (w.dtype, w.device) == (torch.float16, matrix.device)
    assert w.dequantize().dtype == torch.float16
    assert w.dequantize(torch.float32).dtype == torch.float32
    assert repr(w).startswith("Weight([6, 20], format='int8', gate='stacked'")


def test_a_dense_weight_shares_its_tensor(device):
    matrix = integers(4, 8, device=device)
    w = linfuse.pack(matrix)
    matrix += 1
    assert_equal(w.dequantize(), matrix)


def test_int8_takes_little_over_a_byte_a_parameter_and_keeps_no_original(device):
    matrix = torch.randn(256, 4096, dtype=torch.bfloat16, device=device)
    original = weakref.ref(matrix.untyped_storage())
    w = linfuse.pack(matrix, "int8", zero_point=True)
    assert matrix.numel() <= w.nbytes <= 1.05 * matrix.numel()
    del matrix
    gc.collect()
    assert original() is None


def test_int8_holds_no_hidden_gpu_memory(gpu):
    matrix = torch.randn(256, 4096, dtype=torch.bfloat16, device=gpu)
    gc.collect()
    before = torch.cuda.memory_allocated()
    w = linfuse.pack(matrix, "int8")
    assert w.nbytes <= torch.cuda.memory_allocated() - before <= 1.05 * matrix.numel()


@pytest.mark.parametrize("gate", [None, "stacked", "interleaved"])
def test_another_tools_codes_are_kept_exactly(device, gate):
    codes = torch.arange(6 * 301, device=device).view(301, 6).T.to(torch.int8)
    scales = torch.rand(6, 1, device=device)
    zeros = torch.tensor([[-128], [128], [0], [127], [-1], [5]], device=device)
    w = linfuse.pack_quantized(codes, scales, zeros, gate=gate)
    assert_equal(w.dequantize(), (codes - zeros) * scales)
    for unpacked, given in zip(w.unpack(), (codes, scales, zeros), strict=True):
        assert_equal(unpacked, given)


@pytest.mark.parametrize("format", ["dense", "int8"])
@pytest.mark.parametrize("shape", [(0, 5), (5, 0)], ids=str)
def test_empty_weights(device, format, shape):
    w = linfuse.pack(torch.empty(shape, device=device), format)
    bias = torch.ones(shape[0], device=device)
    assert w.dequantize().shape == shape
    assert_equal(
        linfuse.linear(torch.ones(2, shape[1], device=device), w, bias), bias.expand(2, -1)
    )


def saved_and_loaded(w, **options):
    file = io.BytesIO()
    torch.save(w, file)
    file.seek(0)
    return torch.load(file, weights_only=False, **options)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda w: pickle.loads(pickle.dumps(w)), saved_and_loaded]
)
@pytest.mark.parametrize(
    "options", [{}, {"format": "int8"}, {"format": "int8", "zero_point": True}, {"format": "fp8"}]
)
def test_a_weight_survives_pickling(device, duplicate, options):
    w = linfuse.pack(torch.randn(6, 21, device=device).half(), gate="interleaved", **options)
    other = duplicate(w)
    assert repr(other) == repr(w)
    assert_equal(other.dequantize(torch.float32), w.dequantize(torch.float32))


@pytest.mark.parametrize("format", ["dense", "int8"])
def test_a_weight_is_the_same_on_every_device(gpu, format):
    matrix = torch.randn(6, 21)
    on_cpu, on_gpu = linfuse.pack(matrix, format), linfuse.pack(matrix, format, device=gpu)
    assert on_gpu.to(gpu) is on_gpu
    moved = on_gpu, on_cpu.to(gpu), on_gpu.to("cpu"), saved_and_loaded(on_gpu, map_location="cpu")
    assert [w.device.type for w in moved] == ["cuda", "cuda", "cpu", "cpu"]
    for w in moved:
        assert_equal(w.dequantize(), on_cpu.dequantize())
