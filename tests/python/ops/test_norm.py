"""RMSNorm and the residual add in front of `linear`. The C++ tests have the exact bounds."""

import pytest
import torch
from torch.nn import functional

import linfuse

K, N = 264, 48


@pytest.fixture
def operands(device):
    shapes = (2, 5, K), (2, 5, K), (K,), (N, K)
    return [torch.randn(shape, device=device) for shape in shapes]


def assert_is_layer_of(y, x, norm_weight, w, eps=1e-6):
    expected = functional.rms_norm(x.double(), [K], norm_weight.double(), eps) @ w.double().T
    torch.testing.assert_close(y, expected.float(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("eps", [1e-6, 2.0, 0])
@pytest.mark.parametrize("options", [{}, {"out_dtype": torch.float32}], ids=["eager", "full"])
def test_the_norm_alone(operands, eps, options):
    x, _, norm_weight, w = operands
    y = linfuse.linear(x, w, norm_weight=norm_weight, norm_eps=eps, **options)
    assert_is_layer_of(y, x, norm_weight, w, eps)


@pytest.mark.parametrize("place", ["residual", "x", "apart", "strided"])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_sum_goes_where_it_is_told(operands, place, compiled):
    x, residual, norm_weight, w = operands
    before = x.clone(), residual.clone()
    strided = x.new_empty(K, 2, 5).permute(1, 2, 0)
    total = {"residual": None, "x": x, "apart": torch.empty_like(x), "strided": strided}[place]

    def call(x, residual, total):
        return linfuse.linear(x, w, norm_weight=norm_weight, norm_residual=residual, norm_sum=total)

    torch.compiler.reset()
    y = (torch.compile(call, backend="aot_eager", fullgraph=True) if compiled else call)(
        x, residual, total
    )
    total = residual if total is None else total
    assert torch.equal(total, sum(before))
    for tensor, old in zip((x, residual), before, strict=True):
        assert tensor is total or torch.equal(tensor, old)
    assert_is_layer_of(y, total, norm_weight, w)


def test_a_cuda_graph_adds_the_residual_at_each_replay(gpu):
    options = {"device": gpu, "dtype": torch.bfloat16}
    w = linfuse.pack(torch.randn(4096, 4096, **options), "fp8", activations="fp8")
    pool = linfuse.AdapterPool(4096, [4096], **options)
    for slot in range(2):
        pool.load(slot, torch.randn(16, 4096), torch.randn(4096, 16), scale=0.1)
    x, norm_weight = torch.randn(100, 4096, **options), torch.randn(4096, **options)
    ids = torch.zeros(100, dtype=torch.int32, device=gpu)

    def chain(residual):
        y = x
        for _ in range(3):
            ids.neg_().add_(1)
            norm = {"norm_weight": norm_weight, "norm_residual": residual}
            y = linfuse.linear(y, w, adapters=pool, adapter_ids=ids, **norm)
        return y

    captured, eager = torch.zeros_like(x), torch.zeros_like(x)
    chain(x.clone())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = chain(captured)
    for _ in range(20):
        x.normal_()
        ids.random_(2)
        first = ids.clone()
        graph.replay()
        ids.copy_(first)
        assert torch.equal(y, chain(eager))
        assert torch.equal(captured, eager)


def test_explain_counts_the_norms_scratch(operands):
    x, residual, norm_weight, w = operands
    before = residual.clone()
    plan = linfuse.explain(x, w, norm_weight=norm_weight, norm_residual=residual)
    assert plan.scratch_bytes >= linfuse.explain(x, w).scratch_bytes + x.nbytes
    assert torch.equal(residual, before)


BAD = {
    r"norm_weight has shape \[3\]": lambda x, r: {"norm_weight": x.new_ones(3)},
    "norm_weight is int32": lambda x, r: {"norm_weight": x.new_ones(K, dtype=torch.int32)},
    "expected norm_weight with it": lambda x, r: {"norm_weight": None},
    "norm_eps is -1": lambda x, r: {"norm_eps": -1.0},
    "norm_eps is nan": lambda x, r: {"norm_eps": float("nan")},
    "got only norm_sum": lambda x, r: {"norm_residual": None, "norm_sum": r},
    r"norm_residual has shape \[5, 264\]": lambda x, r: {"norm_residual": r[0]},
    "norm_sum is float16": lambda x, r: {"norm_sum": r.half()},
    "out overlaps norm_residual": lambda x, r: {"out": r[..., :N]},
    "norm_residual overlaps residual": lambda x, r: {"residual": r[..., :N]},
    "norm_residual overlaps norm_weight": lambda x, r: {"norm_weight": r[0, 0]},
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_argument_changes_nothing(operands, message):
    x, residual, norm_weight, w = operands
    before = residual.clone()
    options = {"norm_weight": norm_weight, "norm_residual": residual} | BAD[message](x, residual)
    with pytest.raises(ValueError, match=message):
        linfuse.linear(x, w, **options)
    assert torch.equal(residual, before)


def test_a_bad_id_on_the_cpu_leaves_the_residual():
    x, residual, pool = torch.ones(1, K), torch.ones(1, K), linfuse.AdapterPool(K, [N])
    norm = {"norm_weight": x[0], "norm_residual": residual}
    with pytest.raises(ValueError, match="adapter_ids"):
        linfuse.linear(x, torch.ones(N, K), adapters=pool, adapter_ids=torch.tensor([3]), **norm)
    assert torch.equal(residual, x)
