"""RMSNorm in a graph, and as torch.compile finds it."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm

from linfuse.graph import Executor, Graph, Program
from linfuse.graph._backend import fuse

EPS = 0.25  # large enough to show in the result
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.05}


def normed(x, weight):
    return functional.rms_norm(x.double(), x.shape[-1:], weight.double(), EPS)


def assert_close(result, expected):
    tolerance = TOLERANCES[result.dtype] * float(expected.abs().max())
    torch.testing.assert_close(result.double(), expected.double(), rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("k", [37, 64])
@pytest.mark.parametrize("shown", [False, True])
def test_siblings_take_the_norm_unless_it_is_read_elsewhere(device, dtype, k, shown):
    x, gain, *weights = (
        torch.randn(shape).to(device, dtype) for shape in [(2, 3, k), (k,), (32, k), (64, k)]
    )
    graph = Graph()
    norm = graph.rms_norm(graph.input("x", (2, "m", k), dtype), graph.constant(gain), EPS)
    graph.output(*(graph.matmul(norm, graph.transpose(graph.constant(w))) for w in weights))
    expected = [normed(x, gain) @ w.double().T for w in weights]
    if shown:
        graph.output(norm)
        expected.append(normed(x, gain))
    program = Program(graph, device=device)
    assert [each.pattern for each in program.partitions] == ["sibling_layers"]
    assert program.leftovers == ((norm,) if shown else ())
    assert [each.reason for each in program.refusals] == [
        f"{norm} (rms_norm) is used elsewhere"
    ] * shown
    for result, wanted in zip(Executor(program)(x), expected, strict=True):
        assert_close(result, wanted)


def test_a_norm_that_is_also_the_residual_stays(device):
    x, gain, w = (torch.randn(shape).to(device) for shape in [(3, 32), (32,), (32, 32)])
    graph = Graph()
    norm = graph.rms_norm(graph.input("x", x.shape, x.dtype), graph.constant(gain), EPS)
    graph.output(graph.add(graph.matmul(norm, graph.transpose(graph.constant(w))), norm))
    (y,) = Executor(Program(graph, device=device))(x)
    assert_close(y, normed(x, gain) @ w.double().T + normed(x, gain))


@pytest.mark.parametrize(
    ("shape", "eps", "message"),
    [((5,), 0.1, r"expected \[..., K\] and \[K\]"), ((4,), -1, "eps is -1")],
)
def test_a_bad_norm_is_refused(shape, eps, message):
    graph = Graph()
    x = graph.input("x", (2, 4), torch.float32)
    with pytest.raises(ValueError, match=message):
        graph.rms_norm(x, graph.constant(torch.ones(shape)), eps)


@torch.no_grad()
def compiled_run(function, *inputs, dynamic=None):
    """The result, and the operations that are left in the graph."""
    left = []

    def backend(module, _inputs):
        fuse(module)
        left.extend(str(node.target) for node in module.graph.nodes if node.op != "placeholder")
        return module

    torch.compiler.reset()
    result = torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)(*inputs)
    return result, " ".join(left)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("kind", [nn.RMSNorm, LlamaRMSNorm, GemmaRMSNorm, Olmo2RMSNorm])
def test_torch_compile_moves_a_norm_into_the_call(device, dtype, dynamic, kind):
    model = nn.Sequential(kind(64, eps=EPS), nn.Linear(64, 32))
    nn.init.normal_(model[0].weight)
    x = torch.randn(5, 64).to(device, dtype)
    result, left = compiled_run(model.to(device, dtype), x, dynamic=dynamic)
    assert "adapted_linear" in left
    assert not any(step in left for step in ("rsqrt", "rms_norm", "mean"))
    assert_close(result, model.float()(x.float()).detach())


def factor(x, axis=-1, power=2):
    return torch.rsqrt(x.pow(power).mean(axis, keepdim=True) + EPS)


def written_in_between(x, gain):
    scaled = x * factor(x)
    x.add_(1)
    return gain * scaled


@pytest.mark.parametrize(
    "almost",
    [
        written_in_between,
        lambda x, gain: gain * (x * factor(x, axis=0)),
        lambda x, gain: gain * (x * factor(x, power=4)),
        lambda x, gain: gain * (x * factor(x + 1)),
        lambda x, gain: gain[:, None] * (x * factor(x)),
        lambda x, gain: gain * (x * factor(x)).bfloat16(),
        lambda x, gain: functional.rms_norm(x, x.shape, gain.expand(32, 32), EPS),
    ],
)
def test_what_only_resembles_the_norm_is_left(almost):
    def function(x, gain, w):
        return functional.linear(almost(x, gain), w)

    x, gain, w = torch.randn(32, 32), torch.randn(32), torch.randn(8, 32)
    result, left = compiled_run(function, x.clone(), gain, w)
    assert "rsqrt" in left or "rms_norm" in left
    assert_close(result, function(x, gain, w))
