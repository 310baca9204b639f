"""`torch.compile(backend="linfuse")`. Most tests leave out Inductor, which takes the time."""

import copy
from importlib import metadata

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional

from linfuse.graph import compile_report
from linfuse.graph._backend import compile_graph, fuse
from linfuse.graph._report import reports

INSTALLED = any(
    entry.name == "linfuse" for entry in metadata.entry_points(group="torch_dynamo_backends")
)
BACKEND = "linfuse" if INSTALLED else compile_graph
PYTORCH_PRODUCTS = {"aten::mm", "aten::addmm", "aten::linear", "aten::matmul", "aten::bmm"}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    compile_report()
    with torch.no_grad():
        yield


def fused_only(module, _inputs):
    reports.append(fuse(module))
    return module


def patterns(report):
    return [pattern for pattern, _ in report.fused]


def ops_of(call):
    """Products count only if they read a hidden state, unlike that of the rotary angles."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        call()
    return [
        event.name
        for event in profile.events()
        if event.name not in PYTORCH_PRODUCTS or any(64 in shape for shape in event.input_shapes)
    ]


def llama_mlp(device, dtype):
    import peft
    from transformers.models.llama import modeling_llama

    mlp = modeling_llama.LlamaMLP(modeling_llama.LlamaConfig(hidden_size=64, intermediate_size=96))
    config = peft.LoraConfig(
        r=4, lora_dropout=0.1, target_modules=".*_proj", init_lora_weights=False
    )
    return peft.get_peft_model(mlp.to(device, dtype), config).eval()


@pytest.mark.skipif(not INSTALLED, reason="the package is not installed")
def test_the_name_is_an_entry_point():
    assert torch._dynamo.lookup_backend("linfuse") is compile_graph


@pytest.mark.parametrize("family", ["Llama", "Bert"])
def test_a_transformers_model_matches_eager_with_no_pytorch_matmul(device, family):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    config = getattr(transformers, family + "Config")(vocab_size=99, num_hidden_layers=2, **sizes)
    head = "ForCausalLM" if family == "Llama" else "ForSequenceClassification"
    model = getattr(transformers, family + head)(config).to(device).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias") or parameter.ndim == 2:
            parameter.normal_(std=0.1)
    compiled = torch.compile(model, backend=BACKEND, fullgraph=True)
    tokens = torch.randint(1, 99, (2, 7), device=device)
    torch.testing.assert_close(compiled(tokens).logits, model(tokens).logits, rtol=1e-4, atol=1e-4)

    middle = "gated_layer" if family == "Llama" else "layer"
    heads = ["layer"] * (1 if family == "Llama" else 2)
    assert patterns(compile_report()) == ["sibling_layers", "layer", middle, "layer"] * 2 + heads
    ops = ops_of(lambda: compiled(tokens))
    assert ops.count("linfuse::adapted_linear") == 8 + len(heads)
    assert not PYTORCH_PRODUCTS & set(ops)
    assert PYTORCH_PRODUCTS & set(ops_of(lambda: model(tokens)))


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_a_peft_mlp_with_dynamic_shapes_reads_its_parameters_in_place(device, mode):
    mlp = llama_mlp(device, torch.bfloat16)
    compiled = torch.compile(mlp, backend=BACKEND, dynamic=True, fullgraph=True, mode=mode)
    for tokens in 5, 5, 5, 70, 70, 70, 5:
        x = torch.randn(3, tokens, 64).to(device, torch.bfloat16)
        expected = copy.deepcopy(mlp).float()(x.float())
        tolerance = 0.02 * float(expected.abs().max())
        torch.testing.assert_close(compiled(x).float(), expected, rtol=0, atol=tolerance)
        for parameter in mlp.parameters():
            parameter.copy_(parameter.roll(1))
    report = compile_report()
    assert (patterns(report), report.refused) == (["gated_layer", "layer"], ())
    if mode and device == "cuda":
        assert "linfuse::adapted_linear" not in ops_of(lambda: compiled(x))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_changed_adapter_scale_is_noticed(dynamic):
    mlp, x = llama_mlp("cpu", torch.float32), torch.randn(5, 64)
    compiled = torch.compile(mlp, backend=fused_only, dynamic=dynamic)
    for scale in 2.0, 0.5, 3.0:
        mlp.down_proj.scaling["default"] = scale
        torch.testing.assert_close(compiled(x), mlp(x))
    assert set(patterns(compile_report())) == {"gated_layer", "layer"}


def written_in_between(x, w, b):
    y = functional.linear(x, w)
    x.mul_(2)
    return y.relu(), functional.linear(x, w.flip(0))


def in_place_steps(x, w, b):
    y = x @ w.T
    y += b
    return functional.relu(y, inplace=True).add_(x)


def written_through_a_view(x, w, b):
    y = functional.linear(x, w, b)
    row = y[0]
    y.relu_()
    return row, y


def siblings_viewed_flat(x, w, b):
    first, second = functional.linear(x, w, b), functional.linear(x, w.t().t())
    return first.view(-1), second.view(-1)


def one_token_s_sibling_viewed_as_complex(x, w, b):
    x, narrow = x[:1], w[:3]
    first, second = functional.linear(x, narrow), functional.linear(x, w)
    return first, torch.view_as_complex(second.view(4, 2))


def strided_sum(x, w, b):
    return (x.t() + functional.linear(x, w)).t().view(-1)


def returns_nothing(x, w, b):
    x[:4] = functional.linear(x, w)[4:]


def reshaped_later(x, w, b):
    column = b[:, None] * 2
    y = functional.linear(x, w) + column
    column.squeeze_(1)
    return y, column


def renormalised_in_between(x, w, b):
    y = functional.linear(x, w)
    return y + functional.embedding(torch.arange(8, device=x.device), w, max_norm=0.5)


def autocast(x, w, b):
    with torch.autocast(x.device.type, torch.bfloat16):
        return functional.linear(x, w, b)


@pytest.mark.parametrize(
    ("function", "expected", "reason"),
    [
        (written_in_between, ["layer", "layer"], "a node with effects"),
        (in_place_steps, ["layer"], None),
        (written_through_a_view, ["layer"], None),
        (siblings_viewed_flat, ["sibling_layers"], None),
        (one_token_s_sibling_viewed_as_complex, ["sibling_layers"], None),
        (strided_sum, ["layer"], None),
        (autocast, [], "autocast"),
        (returns_nothing, ["layer"], None),
        (reshaped_later, ["layer"], None),
        (renormalised_in_between, ["layer"], "a node with effects"),
        (lambda x, w, b: x @ (w * w).transpose_(1, 1), [], "is reshaped in place"),
        (lambda x, w, b: torch.matmul(x, other=w.T), ["layer"], None),
        (lambda x, w, b: torch.ops.aten.linear.default(x, w, b), ["layer"], None),
        (lambda x, w, b: torch.linalg.matmul(x, w.T), ["layer"], None),
        (lambda x, w, b: x.__matmul__(w.T), ["layer"], None),
        (lambda x, w, b: x @ b, [], "a product with a vector"),
        (lambda x, w, b: (x @ w) * 1e40, ["matmul"], "stored [K, N]"),
        (lambda x, w, b: torch.linalg.multi_dot([x, w]), [], "not looked for"),
        (lambda x, w, b: torch.einsum("mk,nk->mn", x, w), [], "not looked for"),
        (lambda x, w, b: functional.gelu(torch.addmm(b, x, w)), ["matmul"], "stored [K, N]"),
        (lambda x, w, b: (x.T @ w) * 0.5 * b, ["matmul"], None),
        (lambda x, w, b: torch.addmm(x, x, w), [], "only a part of this node"),
        (lambda x, w, b: torch.addmm(b, x, w, alpha=2), [], "other arguments"),
        (lambda x, w, b: torch.add(x @ w.T, b, alpha=2), ["layer"], None),
        (lambda x, w, b: functional.dropout(x @ w.T, 1.0) + b, ["layer"], None),
        (lambda x, w, b: x @ w.expand(2, 8, 8), [], "a batch of products"),
        (lambda x, w, b: x.double() @ w.double(), [], "not a plain floating tensor"),
        (lambda x, w, b: ((y := x @ w.T).relu(), y), ["layer"], "is used elsewhere"),
    ],
)
def test_what_python_code_does_is_kept(device, function, expected, reason):
    inputs = [torch.randn(shape, device=device) for shape in [(8, 8), (8, 8), (8,)]]
    theirs = [tensor.clone() for tensor in inputs]
    actual = torch.compile(function, backend=fused_only, fullgraph=True)(*inputs)
    torch.testing.assert_close((actual, inputs), (function(*theirs), theirs))
    report = compile_report()
    assert patterns(report) == expected
    assert reason in str(report) if reason else report.refused == ()
    assert len(set(report.refused)) == len(report.refused)


def test_a_changing_factor_does_not_recompile():
    def scaled(x, w, factor):
        return (x @ w.T @ w) * x.shape[0] ** -0.5, (x @ w) * factor

    compiled, w = torch.compile(scaled, backend=fused_only, dynamic=True), torch.randn(9, 9)
    for tokens in 3, 4, 5:
        x = torch.randn(tokens, 9)
        torch.testing.assert_close(compiled(x, w, tokens / 7), scaled(x, w, tokens / 7))
    assert len(reports) == 1


def test_forward_mode_gradients_are_left_to_pytorch():
    def tangent(x, w):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(functional.linear(forward_ad.make_dual(x, x), w)).tangent

    x, w = torch.randn(2, 4, 4)
    with pytest.warns(UserWarning, match="leaves linear layers unfused"):
        torch.testing.assert_close(torch.compile(tangent, backend=fused_only)(x, w), x @ w.T)


def test_the_report_names_modules():
    model = nn.Sequential(nn.Linear(8, 8), nn.SiLU(), nn.Linear(8, 4, bias=False))
    torch.compile(model, backend=fused_only)(torch.randn(2, 8))
    lines = str(compile_report()).splitlines()
    assert lines[0] == "2 fused calls"
    assert [part.split(":")[0] for part in lines[1].split(" ")[3:]] == ["0", "1"]
    assert compile_report().fused == ()


@pytest.mark.parametrize("batch_first", [False, True])
def test_the_report_names_layers_that_pytorch_s_own_modules_hide(batch_first):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=batch_first).eval()
    torch.compile(layer, backend=fused_only)(torch.randn(2, 3, 16))
    assert "not looked for" in str(compile_report())


def test_training_is_left_to_pytorch_with_a_warning():
    layer = nn.Linear(8, 8)
    with torch.enable_grad(), pytest.warns(UserWarning, match="call it under torch.no_grad"):
        torch.compile(layer, backend=fused_only)(torch.ones(2, 8)).sum().backward()
    assert torch.equal(layer.bias.grad, torch.full((8,), 2.0))


def test_the_fused_op_passes_opcheck(device):
    x, w, a, b = (torch.randn(s, device=device) for s in [(3, 8), (4, 8), (2, 8), (4, 2)])
    arguments = x, [w, w], 1, None, 2, [1], [a], [b], [0.5], None, x[0].clone(), 0.1, torch.float16
    torch.library.opcheck(torch.ops.linfuse.adapted_linear, arguments)
