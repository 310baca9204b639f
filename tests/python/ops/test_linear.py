import pytest
import torch
from exact_layer import ExactLayer, assert_equal, integers
from torch.nn import functional

import linfuse
from linfuse import _native

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(), (0,), (1,), (2, 5), (33,), (2, 0)], ids=str)
def test_the_whole_layer(device, dtype, shape):
    layer = ExactLayer(device, dtype)
    x, ids = layer.inputs(*shape)
    residual = layer.integers(*shape, layer.n)
    y = layer.call(x, ids, activation="relu", residual=residual)
    assert_equal(y, layer.expected(x, ids).relu() + residual.cpu(), dtype)
    assert y.device == x.device


def test_every_form_of_a_dense_weight(device):
    x, matrix = integers(5, 64, device=device), integers(48, 64, device=device)
    parts = [part.clone() for part in matrix.split([32, 8, 8])]
    for w in matrix, linfuse.pack(matrix), parts, tuple(parts):
        assert_equal(linfuse.linear(x, w), x.double() @ matrix.double().T)


@pytest.mark.parametrize("gate", ["stacked", "interleaved"])
def test_bias_and_adapters_follow_the_callers_rows_through_a_gate(device, gate):
    layer = ExactLayer(device)
    x, ids = layer.inputs(7)
    sums = layer.expected(x, ids)
    first, up = sums.chunk(2, dim=1) if gate == "stacked" else (sums[:, ::2], sums[:, 1::2])
    for weight, options in [
        (layer.packed(gate), {}),
        (linfuse.pack(layer.matrix, gate=gate), {}),
        (list(layer.matrix.chunk(2)), {"gate": gate}),
    ]:
        layer.weight = weight
        assert_equal(layer.call(x, ids, activation="relu", **options), first.relu() * up)


@pytest.mark.parametrize(
    ("activation", "function"),
    [
        ("silu", functional.silu),
        ("gelu", functional.gelu),
        ("gelu_tanh", lambda z: functional.gelu(z, approximate="tanh")),
    ],
)
def test_activations_match_pytorch(device, activation, function):
    far = torch.tensor([-1e30, -1e4, -100, 100, 1e4, 1e30])
    z = torch.cat([torch.linspace(-12, 12, 1001), far]).to(device)
    y = linfuse.linear(torch.ones(1, device=device), z[:, None], activation=activation)
    torch.testing.assert_close(y, function(z.double()).float(), rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize(("activation", "value"), [("gelu", -0.009361), ("gelu_tanh", -0.008888)])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_gelu_only_when_asked_for(device, dtype, activation, value):
    x, w = (torch.zeros(rows, 64, dtype=dtype, device=device) for rows in (1, 16))
    bias = torch.full((16,), -2.7, device=device)
    y = linfuse.linear(x, w, bias, activation=activation, out_dtype=torch.float32)
    assert y.tolist()[0] == pytest.approx([value] * 16, abs=2e-6)


def test_out_dtype_keeps_the_fp32_result(device):
    layer = ExactLayer(device)
    layer.bias = layer.bias.float() + 2**-10
    x, ids = layer.inputs(4)
    assert_equal(layer.call(x, ids, out_dtype=torch.float32), layer.expected(x, ids), torch.float32)


def test_out_is_returned_and_may_be_the_residual(device):
    layer = ExactLayer(device)
    x, ids = layer.inputs(4)
    out = layer.integers(4, layer.n)
    expected = layer.expected(x, ids) + out.cpu()
    assert layer.call(x, ids, residual=out, out=out) is out
    assert_equal(out, expected)


RELAYOUTS = {
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "every_other": lambda t: torch.stack([t, t + 1], dim=-1)[..., 0],
    "offset_rows": lambda t: functional.pad(t, (1, 2), value=1)[..., 1:-2],
}


@pytest.mark.parametrize("relayout", RELAYOUTS.values(), ids=RELAYOUTS)
def test_tensors_need_not_be_contiguous(device, relayout):
    layer = ExactLayer(device)
    x, ids = layer.inputs(3, 4, id_dtype=torch.int64)
    residual = layer.integers(3, 4, layer.n)
    expected = layer.expected(x, ids) + residual.cpu()
    layer.weight, layer.bias = relayout(layer.matrix), relayout(layer.bias)
    out = relayout(torch.zeros_like(residual))
    layer.call(relayout(x), relayout(ids), residual=relayout(residual), out=out)
    assert_equal(out, expected)

    y = relayout(residual.clone())
    linfuse.add_lora(y, relayout(x), layer.pool, relayout(ids))
    assert_equal(y, residual.cpu() + layer.adapter_part(x, ids))


def test_inputs_may_be_broadcast_views(device):
    layer = ExactLayer(device)
    x, ids = layer.inputs(1)
    x, ids, residual = x.expand(6, -1), ids.expand(6), layer.integers(layer.n).expand(6, -1)
    assert_equal(layer.call(x, ids, residual=residual), layer.expected(x, ids) + residual.cpu())


def test_ids_may_be_flat(device):
    layer = ExactLayer(device)
    x, ids = layer.inputs(2, 3)
    assert_equal(layer.call(x, ids.flatten()), layer.expected(x, ids))


def test_very_many_tokens_of_a_tiny_layer(device):
    x, w, bias = (integers(*shape, device=device) for shape in [(655360, 10), (10, 10), (10,)])
    assert_equal(linfuse.linear(x, w, bias), x.float() @ w.float().T + bias)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_add_lora_works_in_place_and_spares_rows_with_no_adapter(device, dtype):
    layer = ExactLayer(device, dtype)
    x, ids = layer.inputs(9)
    y = layer.integers(9, layer.n)
    y[ids < 0] = -0.0
    expected = y.cpu() + layer.adapter_part(x, ids)
    assert linfuse.add_lora(y, x, layer.pool, ids) is y
    assert_equal(y, expected, dtype)
    assert y[ids < 0].signbit().all()


def test_repeated_calls_give_the_same_bits(device):
    x, a, b, matrix = (
        torch.randn(shape, dtype=torch.bfloat16, device=device)
        for shape in [(1, 4096), (32, 4096), (256, 32), (256, 4096)]
    )
    pool = linfuse.AdapterPool(4096, 256, dtype=x.dtype, device=device)
    pool.load(0, a, b)
    w, ids = linfuse.pack(matrix, "int8"), torch.zeros(1, dtype=torch.int32, device=device)
    options = {"adapters": pool, "adapter_ids": ids, "out_dtype": torch.float32}
    results = torch.cat([linfuse.linear(x, w, **options) for _ in range(1000)])
    assert (results == results[0]).all()


def test_explain_accounts_for_every_kernel_and_runs_nothing(device):
    layer = ExactLayer(device)
    x, ids = layer.inputs(4)
    out = torch.zeros(4, layer.n, dtype=x.dtype, device=device)
    plan = linfuse.explain(x, layer.weight, adapters=layer.pool, adapter_ids=ids, out=out)
    assert plan.kernel.startswith(f"{device}_")
    assert sorted([plan.kernel, *plan.rejected]) == sorted(_native.kernel_names())
    assert all(f"not {name}: {why}" in str(plan) for name, why in plan.rejected.items())
    assert not out.any()


def test_explain_says_when_cublaslt_has_no_algorithm(gpu):
    x, w = integers(1, 64, device=gpu, dtype=torch.float32), torch.ones(48, 64, device=gpu)
    # cuBLASLt can't describe rows that overlap.
    for inputs, falls_back in (x.repeat(40, 1), False), (x.expand(40, 64), True):
        plan = linfuse.explain(inputs, w)
        assert (plan.kernel, "product=reference" in plan.tiling) == ("cuda_cublaslt", falls_back)
        assert_equal(linfuse.linear(inputs, w), inputs.double() @ w.double().T)


def test_a_kernel_can_be_forced_by_name(device):
    layer = ExactLayer(device)
    x, ids = layer.inputs(4)
    kernel = f"{device}_reference"
    assert linfuse.explain(x, layer.weight).kernel != kernel
    assert linfuse.explain(x, layer.weight, kernel=kernel).kernel == kernel
    assert_equal(layer.call(x, ids, kernel=kernel), layer.expected(x, ids))


@pytest.mark.parametrize("tokens", [48, 128])
def test_equal_tokens_get_equal_bits_however_k_is_split(gpu, tokens):
    w = linfuse.pack(torch.randn(512, 8192, device=gpu, dtype=torch.bfloat16), "int8")
    x = torch.randn(1, 8192, device=gpu, dtype=torch.bfloat16).repeat(tokens, 1)
    y = linfuse.linear(x, w, out_dtype=torch.float32)
    assert (y == y[0]).all()
