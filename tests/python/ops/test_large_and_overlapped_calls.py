"""What only a GPU has the room or the overlapping launches for."""

import pytest
import torch

import linfuse


def pool_of(k, n, device, count=3, rank=8):
    options = {"dtype": torch.bfloat16, "device": device}
    a = torch.randn(count, rank, k, **options) * k**-0.5
    b = torch.randn(count, n, rank, **options) * rank**-0.5
    pool = linfuse.AdapterPool(k, [n], slots=count, max_rank=rank, **options)
    for slot in range(count):
        pool.load(slot, a[slot], b[slot])
    return pool, a.float(), b.float()


@pytest.mark.parametrize("kernel", [None, "cuda_cublaslt"])
@pytest.mark.parametrize(("k", "n"), [(64, 65536), (65536, 64)])
def test_more_than_two_billion_elements(gpu, k, n, kernel):
    tokens = 32769
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of free GPU memory")
    x = torch.randn(tokens, k, dtype=torch.bfloat16, device=gpu)
    y = torch.randn(tokens, n, dtype=torch.bfloat16, device=gpu)
    w = linfuse.pack(torch.randn(n, k, device=gpu) * k**-0.5, "int8")
    pool, a, b = pool_of(k, n, gpu)
    ids = torch.arange(tokens, device=gpu) * 7 // 1000 % 3
    rows = torch.tensor([*range(0, tokens, 61), tokens - 1], device=gpu)
    some = x[rows].float()
    deltas = torch.stack([some @ a[slot].T @ b[slot].T for slot in range(3)])
    delta = deltas[ids[rows], torch.arange(len(rows), device=gpu)]
    # bf16 rounds the sum once, and x @ a.T before it.
    close = {"rtol": 2**-8, "atol": 0.05}

    expected = some @ w.dequantize().T + delta + y[rows]
    linfuse.linear(x, w, adapters=pool, adapter_ids=ids, residual=y, out=y, kernel=kernel)
    torch.testing.assert_close(y[rows].float(), expected, **close)
    expected = y[rows] + delta
    torch.testing.assert_close(linfuse.add_lora(y, x, pool, ids)[rows].float(), expected, **close)


@pytest.mark.parametrize("group_size", [None, 128])
def test_a_weight_that_is_dequantised_in_several_panels(gpu, group_size):
    k, n = 8192, 17000
    options = {"dtype": torch.bfloat16, "device": gpu}
    codes = torch.randint(-8, 8, (n, k), dtype=torch.int8, device=gpu)
    scales = 2.0 ** torch.randint(-2, 3, (n, k // (group_size or k)), **options)
    w = linfuse.pack_quantized(codes, scales, format="int4", group_size=group_size)
    x = torch.randint(-2, 3, (9, k), **options)
    y = linfuse.linear(x, w, out_dtype=torch.float32, kernel="cuda_cublaslt")
    weights = codes.double() * scales.repeat_interleave(group_size or k, 1)
    assert torch.equal(y.double(), x.double() @ weights.T)


@pytest.mark.parametrize("format", ["dense", "int8"])
@pytest.mark.parametrize("tokens", [1, 24, 80, 600])
def test_overlapped_calls_that_update_one_tensor(gpu, tokens, format):
    """The graph leaves no gaps between launches, and must still equal one call at a time."""
    k, n = 1024, 2064
    x = torch.randn(tokens, k, dtype=torch.bfloat16, device=gpu)
    w = linfuse.pack(torch.randn(n, k, dtype=x.dtype, device=gpu) * k**-0.5, format)
    pool, _, _ = pool_of(k, n, gpu)
    choices = torch.randint(-1, 3, (8, tokens), device=gpu)
    ids = torch.empty_like(choices[0])

    def run(pause):
        y = linfuse.linear(x, w)
        for choice in choices:
            ids.copy_(choice)
            for _ in range(2):
                pause()
                linfuse.add_lora(y, x, pool, ids)
            pause()
            linfuse.linear(x, w, adapters=pool, adapter_ids=ids, residual=y, out=y)
            pause()
            y = linfuse.linear(x, w, activation="relu", residual=y)
        return y

    expected = run(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run(lambda: None)
    for _ in range(10):
        graph.replay()
        assert result.equal(expected)
