import itertools
import os
import random

import pytest
import torch
from bounds import ACTIVATIONS, FLOAT32_SUMS, assert_rounded_once

import linfuse

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FLOATS = [torch.float32, torch.float16, torch.bfloat16]
PAIRS = [(t, t) for t in [*FLOATS, torch.int8]] + list(itertools.product([E4M3, E5M2], repeat=2))
LAYOUTS = ["plain", "plain", "transposed", "transposed", "padded", "offset", "stepped", "repeated"]


def laid_out(values, layout):
    """`values`, or for "repeated" their first row, with the strides that `layout` names."""
    if layout == "plain" or values.ndim < 2:
        return values
    if layout == "transposed":
        return values.mT.contiguous().mT
    if layout == "repeated":
        return values[..., :1, :].expand(values.shape)
    width = values.shape[-1]
    columns = {"padded": slice(width), "offset": slice(1, width + 1)}.get(layout)
    memory = torch.full((*values.shape[:-1], 2 * width + 16), 99.0).to(values.dtype)
    return memory.to(values.device)[..., columns or slice(0, 2 * width, 2)].copy_(values)


def small_integers(shape, dtype, device):
    """Their sums are exact even in the fp8 tensor cores."""
    return torch.randint(-3, 4, shape).to(dtype).to(device)


def random_call(draw, a_dtype, b_dtype, device):
    sizes = [1, 3, 16, 32, 33, 48, 70]
    m, n, k = (draw.choice(sizes) for _ in range(3))
    batch = [draw.choice([2, 3]) for _ in range(draw.choice([0, 0, 1, 2, 3]))]

    def operand(matrix, dtype):
        own = [draw.choice([1, size, size]) for size in batch][draw.randint(0, len(batch)) :]
        return laid_out(small_integers((*own, *matrix), dtype, device), draw.choice(LAYOUTS))

    def scale(shape):
        chosen = draw.choice([None, None, None, (), (1,), shape])
        return None if chosen is None else (torch.rand(chosen) + 0.5).to(device)

    out_dtype = draw.choice(FLOATS + 3 * [a_dtype] * (a_dtype in FLOATS))
    bias = torch.randn(n).to(device, draw.choice([out_dtype, out_dtype, torch.float32]))
    options = {
        "bias": draw.choice([None, bias]),
        "activation": draw.choice([None] * 5 + list(ACTIVATIONS)),
        "scale_a": scale((m, 1)),
        "scale_b": scale((1, n)),
    }
    return operand((m, k), a_dtype), operand((k, n), b_dtype), out_dtype, options


def exact_and_magnitude(a, b, bias=None, activation=None, scale_a=None, scale_b=None):
    total, magnitude = a.double() @ b.double(), a.double().abs() @ b.double().abs()
    for scale in scale_a, scale_b:
        if scale is not None:
            total, magnitude = total * scale, magnitude * scale
    if bias is not None:
        total, magnitude = total + bias, magnitude + bias.abs()
    return ACTIVATIONS[activation](total), magnitude


def kernels_of(device):
    """The library lists them when it is asked for one that it lacks."""
    with pytest.raises(ValueError, match="expected one of") as refusal:
        linfuse.matmul(torch.ones(1), torch.ones(1), kernel="?")
    names = str(refusal.value).partition("expected one of ")[2].split(", ")
    return [name for name in names if name.startswith(device)]


def test_any_shape_layout_and_epilogue_on_every_kernel(device):
    """LINFUSE_TEST_CASES says how many calls, and LINFUSE_TEST_SEED picks other ones."""
    draw = random.Random(os.environ.get("LINFUSE_TEST_SEED", "0"))
    runs = dict.fromkeys([None, *kernels_of(device)], 0)
    for index in range(int(os.environ.get("LINFUSE_TEST_CASES", 1200))):
        a, b, out_dtype, options = random_call(draw, *PAIRS[index % len(PAIRS)], device)
        exact, magnitude = exact_and_magnitude(a, b, **options)
        layout = draw.choice(["plain"] * 4 + LAYOUTS[2:-1])
        for kernel in runs:
            poison = torch.full(exact.shape, torch.nan, dtype=out_dtype, device=device)
            out = laid_out(poison, layout)
            try:
                assert linfuse.matmul(a, b, out=out, kernel=kernel, **options) is out
            except ValueError as error:
                if "cannot run this call" not in str(error):
                    raise
                continue
            runs[kernel] += 1
            assert_rounded_once(out, exact, magnitude)
            if out._base is not None and out._base.shape[-1] > out.shape[-1] + 16:
                assert (out._base == 99).sum() >= out._base.numel() - out.numel()
    assert runs[f"{device}_reference"] == runs[None]
    assert all(runs.values()), f"a kernel never ran: {runs}"


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("layout", ["plain", "transposed"])
@pytest.mark.parametrize("m", [1, 37, 300])
def test_sums_are_float32(device, dtype, layout, m):
    a = torch.randn(m, 2000).to(device, dtype)
    b = laid_out(torch.randn(2000, 136).to(device, dtype), layout)
    bias = torch.randn(136).to(device, dtype)
    assert_rounded_once(linfuse.matmul(a, b, bias), *exact_and_magnitude(a, b, bias))


def test_tf32_is_used_only_when_allowed(gpu):
    a, b = torch.randn(256, 512, device=gpu), torch.randn(512, 256, device=gpu)
    exact, magnitude = exact_and_magnitude(a, b)
    assert_rounded_once(linfuse.matmul(a, b), exact, magnitude)
    fast = linfuse.matmul(a, b, allow_tf32=True)
    assert_rounded_once(fast, exact, magnitude, summation=2**-10)
    assert ((fast - exact).abs() > 4 * FLOAT32_SUMS * magnitude).any()


@pytest.mark.parametrize("tokens", [1, 16, 32, 64, 140])
def test_long_fp8_sums_move_to_float32(device, tokens):
    a, b = (torch.rand(rows, 4096).to(E4M3).to(device) for rows in (tokens, 64))
    # Hopper's tensor cores keep about 14 bits between promotions to float32.
    assert_rounded_once(linfuse.matmul(a, b.T), *exact_and_magnitude(a, b.T), 2**-10)


@pytest.mark.parametrize("tokens", range(60, 257, 16))
def test_fast_fp8_sums_are_exact_while_they_fit_the_tensor_cores(device, tokens):
    # On a GPU, enough rows that one tile takes all the tokens, and the bias keeps cuBLASLt away.
    rows = 64 if device == "cpu" else 16384
    a, b = (small_integers((count, 512), E4M3, device) for count in (tokens, rows))
    bias = small_integers((rows,), torch.float16, device)
    actual = linfuse.matmul(a, b.T, bias, fast_accum=True)
    assert torch.equal(actual, a.float() @ b.float().T + bias)


@pytest.mark.parametrize("layout", ["plain", "transposed"])
@pytest.mark.parametrize("k", [33, 4099, 40000])
def test_int8_is_exact_past_the_reach_of_float32(device, k, layout):
    a = torch.randint(100, 128, (2, 5, k), dtype=torch.int8)
    b = torch.randint(-128, -100, (k, 9), dtype=torch.int8)
    bias = torch.randint(-(2**20), 2**20, (9,), dtype=torch.int32)
    actual = linfuse.matmul(a.to(device), laid_out(b.to(device), layout), bias.to(device))
    assert torch.equal(actual.cpu(), (a.long() @ b.long() + bias).int())


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((8,), (8,)),
        ((8,), (3, 8, 5)),
        ((2, 3, 8), (8,)),
        ((0, 8), (8, 5)),
        ((4, 0), (0, 5)),
        ((2, 4, 0), (2, 0, 5)),
        ((0, 4, 8), (1, 8, 5)),
        ((2, 1, 2, 1, 2, 1, 3, 8), (2, 1, 2, 1, 2, 8, 5)),
        ((40000, 2, 4), (40000, 4, 2)),
    ],
)
def test_vectors_empty_axes_and_long_batches(device, a_shape, b_shape):
    a, b = (small_integers(shape, torch.float32, device) for shape in (a_shape, b_shape))
    assert torch.equal(linfuse.matmul(a, b), a @ b)


@pytest.mark.parametrize("columns", [1, 16])
@pytest.mark.parametrize("rows", [1, 5])
def test_scales_may_differ_along_the_batch(device, rows, columns):
    a, b = small_integers((3, rows, 16), E4M3, device), small_integers((16, 16), E4M3, device).T
    scales = {"scale_a": torch.rand(3, rows, 1), "scale_b": torch.rand(3, 1, columns)}
    scales = {name: scale.to(device) for name, scale in scales.items()}
    assert_rounded_once(linfuse.matmul(a, b, **scales), *exact_and_magnitude(a, b, **scales))


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_fp8_value_is_read_and_results_round_and_saturate(device, dtype):
    values = torch.arange(256, dtype=torch.uint8).view(dtype)
    read = linfuse.matmul(values[:, None].to(device), torch.ones(1, 1).to(dtype).to(device))
    torch.testing.assert_close(read[:, 0].cpu(), values.float(), rtol=0, atol=0, equal_nan=True)

    finite = values.float()[values.float().isfinite()].sort().values
    ties = (finite[1:] + finite[:-1]) / 2
    wanted = torch.cat([finite, ties, ties * 1.001, ties * 0.999, torch.tensor([1e9, -1e9])])
    one = torch.ones(1, device=device)
    written = linfuse.matmul(wanted[:, None].to(device), one, out_dtype=dtype)
    assert torch.equal(written.cpu().float(), wanted.clamp(finite[0], finite[-1]).to(dtype).float())


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_nan_stays_in_its_row(device, activation):
    a, b = torch.randn(40, 64).to(device).half(), torch.randn(64, 32).to(device).half()
    a[7, 3] = torch.nan
    result = linfuse.matmul(a, b, b[0], activation=activation)
    assert result[7].isnan().all()
    assert result.isnan().sum() == 32


def test_a_captured_graph_reads_new_scales(gpu):
    a, b = small_integers((32, 64), E4M3, gpu), small_integers((48, 64), E4M3, gpu).T
    scale, rows = torch.ones((), device=gpu), torch.ones(32, 1, device=gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [linfuse.matmul(a, b, scale_a=chosen) for chosen in (scale, rows)]
    scale.fill_(3)
    rows.fill_(3)
    graph.replay()
    for result in results:
        assert torch.equal(result, 3 * (a.float() @ b.float()))


def test_one_shape_at_each_alignment(device):
    memory = small_integers((64 * 64 + 8,), torch.float16, device)
    b = small_integers((64, 64), torch.float16, device)
    for offset in 0, 4, 2, 1, 8:
        a = memory[offset:][: 64 * 64].view(64, 64)
        assert torch.equal(linfuse.matmul(a, b).float(), a.float() @ b.float())


REFUSALS = [
    ({"b": torch.ones(7, 5)}, r"a has shape \[4, 8\] and b \[7, 5\], expected \[..., M, K\]"),
    ({"a": torch.ones(2, 4, 8), "b": torch.ones(3, 8, 5)}, "leading axes that broadcast"),
    ({"a": torch.ones(())}, r"a has shape \[\]"),
    ({"b": torch.ones(8, 5).half()}, "b is float16, expected float32"),
    ({"a": torch.ones(4, 8).int(), "b": torch.ones(8, 5).int()}, "a is int32, expected"),
    ({"a": torch.ones(4, 8).double()}, "a has dtype Double"),
    ({"bias": torch.ones(4)}, r"bias has shape \[4\], expected \[5\]"),
    ({"bias": torch.ones(5).int()}, "bias is int32"),
    ({"scale_a": torch.ones(5)}, r"scale_a has shape \[5\], expected one element or \[..., 4, 1\]"),
    ({"scale_b": torch.ones(4, 1)}, r"scale_b has shape \[4, 1\]"),
    ({"scale_a": torch.ones(1).half()}, "scale_a is float16, expected float32"),
    ({"activation": "tanh"}, "activation is 'tanh'"),
    ({"out": torch.zeros(5, 4)}, r"out has shape \[5, 4\], expected \[4, 5\]"),
    ({"out": torch.zeros(4, 5).int()}, "out is int32, expected a floating type"),
    ({"out_dtype": torch.float16}, "out is torch.float32, expected out_dtype"),
    ({"kernel": "fastest"}, "kernel is 'fastest', expected one of"),
]


@pytest.mark.parametrize(("changes", "message"), REFUSALS)
def test_a_bad_argument_is_named_and_nothing_is_written(device, changes, message):
    arguments = {"a": torch.ones(4, 8), "b": torch.ones(8, 5), "out": torch.zeros(4, 5), **changes}
    arguments = {k: v.to(device) if torch.is_tensor(v) else v for k, v in arguments.items()}
    with pytest.raises(ValueError, match=f"matmul: .*{message}"):
        linfuse.matmul(**arguments)
    assert not arguments["out"].any()


def test_out_must_have_its_own_memory(device):
    a = torch.ones(8, 16, device=device)
    b = torch.ones(8, 8, device=device)
    with pytest.raises(ValueError, match="out overlaps a"):
        linfuse.matmul(a[:, :8], b, out=a[:, 4:12])
    with pytest.raises(ValueError, match="out is a broadcast"):
        linfuse.matmul(b, b, out=a[:1, :8].expand(8, 8))
    assert (linfuse.matmul(a[:, :8], b, out=a[:, 8:]) == 8).all()


def test_gradients_are_refused():
    a = torch.ones(2, 2, requires_grad=True)
    with pytest.raises(RuntimeError, match="matmul: linfuse is for inference"):
        linfuse.matmul(a, a).sum().backward()


def test_the_ops_pass_opcheck_and_compile(device):
    a, b = torch.randn(3, 4, 8, device=device), torch.randn(8, 5, device=device)
    arguments = a, b, b[0], 2, torch.rand(4, 1, device=device), None, False, False, None
    torch.library.opcheck(torch.ops.linfuse.matmul, (*arguments, torch.float16))
    torch.library.opcheck(torch.ops.linfuse.matmul_out, (*arguments, a.new_zeros(3, 4, 5)))
    compiled = torch.compile(linfuse.matmul, backend="aot_eager", fullgraph=True, dynamic=True)
    assert torch.equal(compiled(a, b), linfuse.matmul(a, b))
    assert torch.equal(compiled(a, b[:, 0]), linfuse.matmul(a, b[:, 0]))
