import pytest
import torch
from bounds import assert_rounded_once

import linfuse
from linfuse.compat import allspark
from linfuse.compat.allspark import (
    allspark_repack_weight,
    allspark_w8a16_gemm,
    quantize_weights,
    scalar_types,
)

UINT8B128 = scalar_types.uint8b128
UPSTREAM_SHAPES = [
    *((1, 64, 128), (13, 272, 1072), (26, 592, 208), (48, 256, 384)),
    *((67, 208, 1408), (257, 208, 176), (658, 208, 176), (1033, 144, 272)),
]


class Layer:
    def __init__(self, device, dtype, n, k, has_zp):
        w = torch.randn(k, n).to(device, dtype)
        self.n, self.has_zp = n, has_zp
        self.reference, codes, self.scales, zeros = quantize_weights(w, UINT8B128, -1, has_zp)
        self.codes, self.zeros = codes.to(torch.uint8), zeros.to(dtype) if has_zp else None
        self.exact = (codes - 128 - (zeros if has_zp else 0)) * self.scales.double()
        self.packed = allspark_repack_weight(self.codes, self.scales, self.zeros, has_zp)

    def arguments(self, a):
        threshold = allspark.ALLSPARK_AMPERE_M_CUBLAS_THRESHOLD
        return a, *self.packed, self.n, -1, 132, 90, threshold, self.has_zp, True

    def check(self, out, a):
        assert out.dtype == a.dtype
        assert_rounded_once(out, a.double() @ self.exact, a.double().abs() @ self.exact.abs())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("has_zp", [False, True])
@pytest.mark.parametrize(("m", "n", "k"), UPSTREAM_SHAPES)
def test_upstream_cases(device, m, n, k, has_zp, dtype):
    layer, a = Layer(device, dtype, n, k, has_zp), torch.randn(m, k).to(device, dtype)
    padded = (n + 31) // 32 * 32
    assert [t.shape for t in layer.packed if t is not None] == [
        (padded, k),
        *[(1, padded)] * (1 + has_zp),
    ]
    out = allspark_w8a16_gemm(*layer.arguments(a))
    reference = (a @ layer.reference).float()
    assert (out - reference).abs().mean() / reference.abs().mean() < 0.04
    layer.check(out, a)


@pytest.mark.parametrize(
    ("m", "n", "k"), [(0, 16, 16), (2, 0, 17), (3, 1, 1), (5, 37, 75), (70, 37, 75)]
)
def test_shapes_that_upstream_refuses(device, m, n, k):
    layer = Layer(device, torch.float16, n, k, has_zp=True)
    a = torch.randn(m, k).to(device, torch.float16)
    layer.check(allspark_w8a16_gemm(*layer.arguments(a)), a)


@pytest.mark.parametrize("m", [1, 24, 100])
def test_scales_that_the_call_before_wrote(gpu, m):
    n, k = 256, 16384  # a long K keeps that call running while this one starts
    ones = torch.ones(1, n, dtype=torch.half, device=gpu)
    codes = torch.full((64, n), 129, dtype=torch.uint8, device=gpu)
    codes, scales, zeros = allspark_repack_weight(codes, ones, ones, True)
    a, w = ones.new_ones(m, 64), ones.new_full((2 * n, k), 1 / k)
    w[n:] *= -1
    both = torch.cat([scales, zeros], 1)
    inputs = [ones.new_full((1, k), value) for value in range(1, 21)]

    def calls():
        results = []
        for x in inputs:
            linfuse.linear(x, w, out=both)
            packed = codes, both[:, :n], both[:, n:]
            results.append(allspark_w8a16_gemm(a, *packed, n, -1, 132, 90, 0, True, True))
        return results

    calls()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # so that no launch waits for the host
        results = calls()
    graph.replay()
    assert [y.unique().tolist() for y in results] == [[64 * v * (1 + v)] for v in range(1, 21)]


def test_repacked_tensors_may_move_to_a_gpu(gpu):
    layer, a = Layer("cpu", torch.float16, 48, 80, has_zp=True), torch.randn(4, 80).half()
    layer.packed = [tensor.to(gpu) for tensor in layer.packed]
    layer.check(allspark_w8a16_gemm(*layer.arguments(a.to(gpu))), a)


@pytest.mark.parametrize("has_zp", [False, True])
def test_both_ops_pass_opcheck(device, has_zp):
    layer = Layer(device, torch.float16, 48, 64, has_zp)
    a = torch.randn(4, 64).to(device, torch.float16)
    torch.library.opcheck(torch.ops.linfuse.allspark_w8a16_gemm, layer.arguments(a))
    outputs = [None if tensor is None else torch.zeros_like(tensor) for tensor in layer.packed]
    torch.library.opcheck(
        torch.ops.linfuse.rearrange_kn_weight_as_n32k16_order,
        (layer.codes, layer.scales, layer.zeros, has_zp, *outputs, 64, 48, 64),
    )


@pytest.mark.parametrize(
    ("zero_points", "codes", "scale", "zero"),
    [(False, [86, 255], 3 / 127, None), (True, [128, 255], 4 / 127, 32)],
)
def test_the_quantiser_gives_upstream_s_values(zero_points, codes, scale, zero):
    w = torch.tensor([[-1.0], [3.0]])
    restored, w_q, w_s, zp = quantize_weights(w, UINT8B128, -1, zero_points)
    assert (w_q.dtype, w_q.flatten().tolist()) == (torch.int32, codes)
    assert w_s.item() == pytest.approx(scale)
    assert (None if zp is None else zp.item()) == zero
    assert torch.equal(restored, (w_q - 128 - (zero or 0)) * w_s)


@pytest.mark.parametrize("zero_points", [False, True])
def test_groups_of_zeros_or_of_one_sign_are_restored(zero_points):
    w = torch.cat([torch.zeros(8, 4), torch.rand(8, 4) + 1, -torch.rand(8, 4) - 1])
    restored, _, scales, _ = quantize_weights(w, UINT8B128, 8, zero_points)
    assert scales.shape == (3, 4)
    assert ((restored - w).abs() <= 0.501 * scales.repeat_interleave(8, dim=0)).all()


def test_the_constants():
    assert (allspark.ALLSPARK_AMPERE_N_ALIGN, allspark.ALLSPARK_AMPERE_K_ALIGN) == (16, 16)
    assert allspark.ALLSPARK_SUPPORTED_QUANT_TYPES == [UINT8B128]
    assert (UINT8B128.min(), UINT8B128.max(), UINT8B128.is_signed()) == (-128, 127, False)


@pytest.mark.parametrize(
    ("position", "change", "message"),
    [
        (0, lambda a: a[:, :32], "b_qweight is not a contiguous uint8"),
        (0, lambda a: a.int(), "x is int32"),
        (2, lambda scales: scales[:, :48], r"b_scales is not \[1, 64\]"),
        (3, lambda _: None, "b_qzeros is None"),
        (4, lambda _: 96, r"uint8 \[96, 64\] for n = 96"),
        (5, lambda _: 128, "group_size is 128"),
    ],
)
def test_the_gemm_names_a_bad_argument(device, position, change, message):
    layer = Layer(device, torch.float16, 48, 64, has_zp=True)
    arguments = list(layer.arguments(torch.ones(4, 64).to(device, torch.float16)))
    arguments[position] = change(arguments[position])
    with pytest.raises(ValueError, match=message):
        allspark_w8a16_gemm(*arguments)


def test_the_repack_and_the_quantiser_name_a_bad_argument():
    codes, scales = torch.zeros(16, 8, dtype=torch.uint8), torch.ones(1, 8).half()
    with pytest.raises(ValueError, match="zero_point is None"):
        allspark_repack_weight(codes, scales, has_zp=True)
    with pytest.raises(ValueError, match=r"qweight is torch\.int32"):
        allspark_repack_weight(codes.int(), scales)
    with pytest.raises(ValueError, match=r"scale is torch.float16 \[1, 4\]"):
        allspark_repack_weight(codes, scales[:, :4])
    with pytest.raises(ValueError, match="group_size is 5"):
        quantize_weights(torch.ones(16, 8), UINT8B128, 5)
    with pytest.raises(ValueError, match="w has a NaN"):
        quantize_weights(torch.full((16, 8), torch.nan), UINT8B128, -1)
