import pytest
import torch
from exact_layer import ExactLayer, assert_equal, integers

import linfuse


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(), (0,), (2, 5), (300,)], ids=str)
def test_it_is_add_lora_on_one_hot_inputs(device, dtype, shape):
    layer = ExactLayer(device, dtype, k=67, widths=(29, 16))
    layer.load(1, 11, skip=0)
    _, ids = layer.inputs(*shape)
    tokens = torch.randint(layer.k, shape, device=device)
    y = layer.integers(*shape, layer.n)
    one_hot = torch.eye(layer.k)[tokens.cpu()]
    expected = y.cpu().double() + layer.adapter_part(one_hot, ids)
    assert linfuse.add_embedding_lora(y, tokens, layer.pool, ids) is y
    assert_equal(y, expected)


def test_a_gain_and_a_bias_on_a_large_vocabulary(device):
    vocabulary = 256_000
    a, b = integers(3, vocabulary, device=device), integers(24, 3, device=device)
    gain, bias = integers(2, 24, device=device, largest=2)
    pool = linfuse.AdapterPool(vocabulary, 24, dtype=a.dtype, device=device)
    pool.load(2, a, b, 2.0, gain=gain, bias=bias)
    tokens = torch.randint(vocabulary, (50_000,), dtype=torch.int32, device=device)
    y = integers(len(tokens), 24, device=device)
    expected = gain * (y + 2 * a.T[tokens].double() @ b.T.double()) + bias
    assert_equal(linfuse.add_embedding_lora(y, tokens, pool, torch.full_like(tokens, 2)), expected)


@pytest.mark.parametrize(("token", "id"), [(64, 0), (-1, 0), (0, 2), (0, 4)])
def test_a_bad_token_or_id_raises_or_spoils_its_own_row(device, token, id):
    layer = ExactLayer(device)
    y = torch.zeros(2, layer.n, dtype=layer.dtype, device=device)
    tokens, ids = torch.tensor([[token, 1000], [id, -1]], device=device)
    if device == "cpu":
        with pytest.raises(ValueError, match=r"add_embedding_lora: (a token|adapter_ids) is"):
            linfuse.add_embedding_lora(y, tokens, layer.pool, ids)
        assert not y.any()
    else:
        linfuse.add_embedding_lora(y, tokens, layer.pool, ids)
        assert y[0].isnan().all()
        assert not y[1].any()


@pytest.mark.parametrize(
    ("argument", "spoil", "message"),
    [
        ("y", lambda y: y[:, 1:], r"y has shape \[3, 47\], expected \[\.\.\., 48\]"),
        ("y", torch.Tensor.float, "y is float32, expected bfloat16"),
        ("tokens", torch.Tensor.float, "tokens is float32, expected int32 or int64"),
        ("tokens", lambda tokens: tokens[1:], r"tokens has shape \[2\]"),
    ],
)
def test_a_bad_argument_is_named(argument, spoil, message):
    layer, zeros = ExactLayer("cpu"), torch.zeros(3, dtype=torch.int64)
    arguments = {"y": layer.integers(3, layer.n), "tokens": zeros, "adapter_ids": zeros}
    arguments[argument] = spoil(arguments[argument])
    with pytest.raises(ValueError, match=message):
        linfuse.add_embedding_lora(adapters=layer.pool, **arguments)
