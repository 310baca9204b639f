"""No intermediate overflows where the inputs and the result fit their types."""

import pytest
import torch
from exact_layer import assert_equal

import linfuse
from linfuse import _native
from linfuse.graph import Executor, Graph, Program, compile_report
from linfuse.graph._backend import compile_graph

HALF = torch.float16
K, WIDTH = 64, 32


def results_of_each_kernel(device, call):
    results = [call(None)]
    for kernel in _native.kernel_names():
        try:
            results += [call(kernel)] if kernel.startswith(device) else []
        except ValueError as error:
            if "cannot run this call" not in str(error):
                raise
    return results


def large_shrink(device, tokens):
    """The last token's x · Aᵀ is 81,920, and the adapter's part of its outputs -160."""
    x, a = torch.zeros(tokens, K, device=device), torch.zeros(2, K, device=device)
    b = torch.zeros(WIDTH, 2, device=device)
    x[-1, 0], a[0, 0], b[:, 0] = 40960, 2, -(2**-10)
    return x.half(), a, b


@pytest.mark.parametrize("tokens", [1, 20, 100, 600])
@pytest.mark.parametrize(("factor", "scale"), [(1, 2), (0.5, 4), (4, 0.5)])
def test_a_shrink_past_float16_leaves_other_slices_alone(device, tokens, factor, scale):
    x, a, b = large_shrink(device, tokens)
    x[:, 1] = 2**-10
    small = torch.zeros_like(a)
    small[0, 1] = 1
    pool = linfuse.AdapterPool(K, [WIDTH] * 3, dtype=HALF, device=device)
    pool.load(0, [small, factor * a, None], [-(2**20) * b, b, None], scale=[1, scale, 1])
    ids = torch.zeros(tokens, dtype=torch.int32, device=device)
    w, bias = x.new_zeros(3 * WIDTH, K), x.new_full((3 * WIDTH,), 260)
    expected = torch.full((tokens, 3 * WIDTH), 260.0)
    expected[:, :WIDTH] = 261
    expected[-1, WIDTH : 2 * WIDTH] = 100

    def linear(kernel):
        return linfuse.linear(x, w, bias, adapters=pool, adapter_ids=ids, kernel=kernel)

    def add_lora(kernel):
        return linfuse.add_lora(bias.repeat(tokens, 1), x, pool, ids, kernel=kernel)

    for y in results_of_each_kernel(device, linear) + results_of_each_kernel(device, add_lora):
        assert_equal(y, expected, HALF)


@pytest.mark.parametrize("tokens", [1, 100])
def test_a_compiled_shrink_past_float16_with_float32_factors(device, tokens):
    x, a, b = large_shrink(device, tokens)
    w, bias = x.new_zeros(WIDTH, K), x.new_full((WIDTH,), 260)

    def layer(x):
        return (torch.nn.functional.linear(x, w, bias) + x.float() @ a.T @ b.T * 2).half()

    torch.compiler.reset()
    compile_report()
    with torch.no_grad():
        y = torch.compile(layer, backend=compile_graph)(x)
    assert "not " not in str(compile_report())
    assert y[-1].tolist() == [100] * WIDTH
    assert torch.equal(y, layer(x))


@pytest.mark.parametrize("tokens", [1, 20, 100])
@pytest.mark.parametrize(
    ("format", "scale_dtype"),
    [("int4", HALF), ("int4", torch.bfloat16), ("int8", torch.float32), ("fp8", torch.float32)],
)
def test_weights_past_float16_on_float16_inputs(device, tokens, format, scale_dtype):
    codes = torch.ones(WIDTH, 256).to(torch.float8_e4m3fn if format == "fp8" else torch.int8)
    codes[3, 200] = 6
    scales = torch.ones(WIDTH, 2, dtype=scale_dtype)
    scales[3, 1] = 2**14
    w = linfuse.pack_quantized(codes, scales, format=format, group_size=128, device=device)
    x = torch.full((tokens, 256), 2**-8, dtype=HALF, device=device)
    expected = x.double() @ w.dequantize(torch.float32).double().T
    for y in results_of_each_kernel(device, lambda kernel: linfuse.linear(x, w, kernel=kernel)):
        assert_equal(y, expected, HALF)


def test_large_scales_on_small_codes_keep_the_tuned_kernels(gpu):
    codes = torch.ones(WIDTH, 128, dtype=torch.int8, device=gpu)
    w = linfuse.pack_quantized(codes, torch.full((WIDTH, 1), 2.0**15), group_size=128)
    assert linfuse.explain(codes[:1].half(), w).kernel.startswith("cuda_decode")


@pytest.mark.parametrize("m", [1, 40])
@pytest.mark.parametrize("k", [131_071, 131_072, 140_000])
@pytest.mark.parametrize("code", [127, -128])
@pytest.mark.parametrize("b_is_transposed", [False, True])
def test_int8_sums_past_int32(device, m, k, code, b_is_transposed):
    a = torch.full((m, k), code, dtype=torch.int8, device=device)
    b = a.new_full((8, k), code).T if b_is_transposed else a.new_full((k, 8), code)
    b[-1, 0] = 0
    exact = torch.full((m, 8), code * code * k)
    exact[:, 0] -= code * code
    scale = torch.tensor(1e-6, device=device)
    assert_equal(linfuse.matmul(a, b), exact, torch.int32 if k < 131_072 else torch.int64)
    assert_equal(linfuse.matmul(a, b, activation="relu", out_dtype=torch.float32), exact)
    assert_equal(linfuse.matmul(a, b, scale_a=scale), exact.float() * scale.cpu())


@pytest.mark.parametrize("k", [65_535, 65_536, 131_071])
def test_int8_sums_leave_room_for_a_bias(device, k):
    a = torch.full((2, k), -128, dtype=torch.int8, device=device)
    bias = torch.tensor([2**30, 100_000], dtype=torch.int32, device=device)
    exact = (k * 2**14 + bias.cpu().long()).expand(2, 2)
    assert_equal(linfuse.matmul(a, a.T, bias), exact, torch.int32 if k < 65_536 else torch.int64)


@pytest.mark.parametrize("target", ["native", None])
def test_int8_sums_past_int32_in_a_graph(device, target):
    a = torch.full((2, 140_000), 127, dtype=torch.int8, device=device)
    graph = Graph()
    x = graph.input("x", a.shape, torch.int8)
    graph.output(graph.matmul(x, graph.transpose(x)))
    (y,) = Executor(Program(graph, target, device=device))(a)
    assert y.tolist() == [[127 * 127 * 140_000] * 2] * 2
