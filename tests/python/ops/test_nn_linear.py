"""linfuse.nn.Linear as a PyTorch module."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F

import linfuse
from linfuse.nn import Linear

K, N = 24, 10
PACKINGS = [{"format": "dense"}, {"format": "int8"}, {"format": "int8", "zero_point": True}]
every_packing = pytest.mark.parametrize("packing", PACKINGS, ids=str)


def torch_linear(seed=0, device="cpu"):
    torch.manual_seed(seed)
    return torch.nn.Linear(K, N).to(device)


def gated_layer(packing, seed=0, device="cpu"):
    source = torch_linear(seed, device)
    return Linear.from_linear(source, **packing, gate="stacked", activation="silu")


def tokens(device="cpu"):
    return torch.randn(2, 3, K, generator=torch.Generator().manual_seed(5)).to(device)


def loaded_pool(device="cpu"):
    a, b = torch.randn(3, K, device=device), torch.randn(N, 3, device=device)
    pool = linfuse.AdapterPool(K, [N], slots=2, max_rank=4, dtype=torch.float32, device=device)
    pool.load(1, [a], [b], scale=0.5)
    return pool, 0.5 * b @ a


@every_packing
def test_gate_bias_and_residual(packing, device):
    source, x = torch_linear(device=device), tokens(device)
    matrix = linfuse.pack(source.weight.detach(), **packing).dequantize()
    gate, up = F.linear(x, matrix, source.bias).chunk(2, dim=-1)
    residual = torch.randn(2, 3, N // 2, device=device)
    layer = gated_layer(packing, device=device)
    assert (layer.in_features, layer.out_features) == (K, N // 2)
    torch.testing.assert_close(layer(x, residual=residual), F.silu(gate) * up + residual)


def test_adapters(device):
    source, x = torch_linear(device=device), tokens(device)
    pool, delta = loaded_pool(device)
    layer = Linear(source.weight, source.bias, adapters=pool)
    ids = torch.tensor([[1, -1, 1], [-1, -1, 1]], device=device)
    expected = source(x) + (ids == 1).unsqueeze(-1) * F.linear(x, delta)
    torch.testing.assert_close(layer(x, ids), expected)
    torch.testing.assert_close(layer(x), source(x))


def test_ids_without_a_pool_are_an_error():
    with pytest.raises((TypeError, ValueError), match="adapter"):
        Linear(torch.ones(N, K))(tokens(), torch.zeros(2, 3, dtype=torch.int32))


def test_from_linear_shares_a_dense_weight_and_leaves_the_source_trainable():
    source = torch_linear()
    assert Linear.from_linear(source).weight.data_ptr() == source.weight.data_ptr()
    assert all(parameter.requires_grad for parameter in source.parameters())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Linear([[1.0]]), "weight"),
        (lambda: Linear(torch.ones(K)), "weight"),
        (lambda: Linear(torch.ones(N, K), torch.ones(N + 1)), "bias"),
        (lambda: Linear(torch.ones(N, K), True), "bias"),
        (lambda: Linear(torch.ones(N, K), activation="swoosh"), "swoosh"),
        (lambda: Linear(torch.ones(N + 1, K), adapters=loaded_pool()[0]), "adapters|pool"),
        (lambda: Linear.from_linear(torch.nn.ReLU()), "ReLU"),
    ],
)
def test_bad_arguments_fail_at_construction(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


@every_packing
def test_state_dict_round_trip(packing, device):
    source = torch.nn.Sequential(gated_layer(packing, 0, device))
    target = torch.nn.Sequential(gated_layer(packing, 1, device))
    file = io.BytesIO()
    torch.save(source.state_dict(), file)
    file.seek(0)
    target.load_state_dict(torch.load(file, map_location="cpu", weights_only=True))
    assert torch.equal(target(tokens(device)), source(tokens(device)))


def test_a_quantised_state_is_the_logical_codes_and_scales():
    layer = Linear.from_linear(torch_linear(), "int8")
    state = layer.state_dict()
    assert set(state) == {"weight_codes", "weight_scales", "bias"}
    matrix = state["weight_codes"] * state["weight_scales"]
    torch.testing.assert_close(matrix, layer.weight.dequantize())


def test_a_dense_state_is_that_of_torch_linear():
    layer, other = Linear.from_linear(torch_linear(0)), torch_linear(1)
    layer.load_state_dict(other.state_dict())
    torch.testing.assert_close(layer(tokens()), other(tokens()))


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(("ours", "theirs"), [(0, 1), (1, 0), (1, 2), (2, 1)])
def test_a_state_of_another_format_is_refused(ours, theirs, strict):
    layer = gated_layer(PACKINGS[ours], 0)
    before = layer(tokens())
    with pytest.raises(RuntimeError, match="but this layer holds"):
        layer.load_state_dict(gated_layer(PACKINGS[theirs], 1).state_dict(), strict=strict)
    assert torch.equal(layer(tokens()), before)


def test_missing_or_misshapen_codes_are_refused():
    layer = Linear.from_linear(torch_linear(), "int8")
    with pytest.raises(RuntimeError, match=r"Missing key.*weight_codes"):
        layer.load_state_dict({"bias": layer.bias})
    with pytest.raises(RuntimeError, match="weight_codes has shape"):
        layer.load_state_dict(Linear.from_linear(torch.nn.Linear(K + 1, N), "int8").state_dict())


@every_packing
def test_half_converts_the_whole_layer(packing, device):
    layer, x = gated_layer(packing, device=device), tokens(device)
    expected = layer(x)
    torch.nn.Sequential(layer).half()
    assert layer.weight.dtype == layer.bias.dtype == torch.float16
    torch.testing.assert_close(layer(x.half()), expected.half(), rtol=4e-3, atol=2e-3)


@every_packing
def test_to_moves_the_whole_layer(packing, device):
    layer = gated_layer(packing)
    expected = layer(tokens())
    torch.testing.assert_close(layer.to(device)(tokens(device)).cpu(), expected)
    assert torch.equal(layer.cpu()(tokens()), expected)


@every_packing
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_equal_and_independent(packing, duplicate, device):
    layer, x = gated_layer(packing, device=device), tokens(device)
    expected, twin = layer(x), duplicate(layer)
    layer.load_state_dict(gated_layer(packing, 1).state_dict())
    assert torch.equal(twin(x), expected)
    assert not torch.equal(layer(x), expected)


def test_a_layer_with_a_pool_refuses_conversion_and_copying():
    layer = Linear.from_linear(torch_linear(), "int8", adapters=loaded_pool()[0])
    with pytest.raises(RuntimeError, match="AdapterPool is fixed"):
        layer.half()
    with pytest.raises(TypeError, match="AdapterPool"):
        copy.deepcopy(layer)
    assert layer.float().cpu().bias.dtype == layer.weight.dtype == torch.float32
