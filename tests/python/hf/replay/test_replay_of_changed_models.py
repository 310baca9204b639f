"""Whatever is done to a model, before a call or during it, `generate` gives the eager result."""

import functools
import itertools
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from recorders import REPLAYS, TOKENS, Counted, assert_same, check, scored
from tiny_models import MIXED, left_padded_batch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

from linfuse._torch_private import PYTHON_KERNELS


@pytest.fixture
def recorder(monkeypatch):
    return Counted(monkeypatch)


@pytest.fixture
def model(llama, device):
    return llama.load(device=device)


def drifting():
    """Scales a tensor by more at each call, which no recording repeats."""
    calls = itertools.count()
    return lambda x: x * (1.1 + 0.1 * next(calls))


def mlp(model):
    return model.model.layers[0].mlp


def wrapped(owner, name, after=lambda drift, result: drift(result)):
    function, drift = getattr(owner, name), drifting()

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return after(drift, function(*args, **kwargs))

    return mock.patch.object(owner, name, wrapper)


def first(drift, results):
    return drift(results[0]), *results[1:]


def hook(model):
    drift = drifting()
    return mlp(model).register_forward_hook(lambda _, args, y: drift(y))


def pre_hook(model):
    drift = drifting()
    return mlp(model).register_forward_pre_hook(lambda _, args: drift(args[0]))


def hook_that_reads(model):
    return mlp(model).register_forward_hook(lambda _, args, y: y / y.abs().max().item())


def hook_on_the_model(model):
    drift = drifting()
    return model.register_forward_hook(lambda _, args, y: setattr(y, "logits", drift(y.logits)))


def global_hook(model):
    drift = drifting()
    return register_module_forward_hook(lambda m, _, y: drift(y) if m is mlp(model) else y)


def global_pre_hook(model):
    drift = drifting()
    return register_module_forward_pre_hook(lambda m, x: drift(*x) if m is mlp(model) else None)


def submodule(model):
    class Drifting(torch.nn.Module):
        forward = staticmethod(drifting())

    layers = torch.nn.Sequential(mlp(model), Drifting()).eval()
    return mock.patch.dict(model.model.layers[0]._modules, mlp=layers)


def function_mode(model):
    drift = drifting()

    class Mode(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return drift(result) if function is torch.nn.functional.embedding else result

    return Mode()


def dispatch_mode(model):
    drift = drifting()

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return drift(result) if function is torch.ops.aten.embedding.default else result

    return Mode()


def dropout(model):
    model.model.layers[0].self_attn.attention_dropout = 0.5
    return mock.patch.object(model.model.layers[0].self_attn, "training", True)


def weight(model):
    norm = model.model.norm.weight
    return mock.patch.dict(model.model.norm._parameters, weight=torch.nn.Parameter(2 * norm))


def weight_data(model):
    undo, norm = ExitStack(), model.model.norm.weight
    undo.callback(setattr, norm, "data", norm.data)
    norm.data = 2 * norm.data
    return undo


def attention_function(model):
    function, drift = ALL_ATTENTION_FUNCTIONS["sdpa"], drifting()
    patched = {"sdpa": lambda *args, **kwargs: first(drift, function(*args, **kwargs))}
    return mock.patch.dict(ALL_ATTENTION_FUNCTIONS._global_mapping, patched)


CHANGES = {
    **{each.__name__: each for each in (hook, pre_hook, hook_that_reads, hook_on_the_model)},
    **{each.__name__: each for each in (global_hook, global_pre_hook, submodule, dropout)},
    **{each.__name__: each for each in (function_mode, dispatch_mode, attention_function)},
    **{each.__name__: each for each in (weight, weight_data)},
    "instance": lambda model: wrapped(mlp(model), "forward"),
    "class": lambda model: wrapped(type(model.model.norm), "forward"),
    "function": lambda model: wrapped(modeling_llama, "apply_rotary_pos_emb", first),
    "torch_function": lambda model: wrapped(torch.nn.functional, "scaled_dot_product_attention"),
    "cache_class": lambda model: wrapped(DynamicLayer, "update", first),
    "scaling": lambda model: mock.patch.object(model.model.layers[0].self_attn, "scaling", 2.0),
    "eps": lambda model: mock.patch.object(model.model.norm, "variance_epsilon", 1.0),
    "activation": lambda model: mock.patch.object(mlp(model).gate_up_proj, "activation", "relu"),
    "config": lambda model: mock.patch.object(model.config, "num_hidden_layers", 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_acts_for_as_long_as_it_is_there(model, recorder, change):
    plain = scored(model)
    with CHANGES[change](model):
        expected = scored(model, disable_compile=True)
    assert not torch.allclose(expected[1], plain[1], atol=1e-3)
    with CHANGES[change](model):
        assert_same(scored(model), expected)
    replays = recorder.replays
    assert_same(scored(model), plain)
    assert recorder.replays == replays + REPLAYS


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_replays(model, recorder, change):
    def run(**options):
        with ExitStack() as undo:

            def each_step(step):
                if step == 2:
                    undo.enter_context(CHANGES[change](model))

            return scored(model, each_step=each_step, **options)

    assert_same(run(), run(disable_compile=True))
    assert recorder.replays > 0


def test_a_hook_that_only_looks_sees_each_step_once(model, recorder):
    seen = mock.Mock(return_value=None)
    with mlp(model).register_forward_hook(seen):
        scored(model)
    assert seen.call_count == TOKENS


def test_pytorchs_own_counter_counts_each_step(model, recorder):
    def count(**options):
        with FlopCounterMode(display=False) as counter:
            scored(model, **options)
        return counter.get_total_flops()

    with sdpa_kernel(SDPBackend.MATH):
        assert count() == count(disable_compile=True) > 0


def test_a_backend_that_is_chosen_during_a_call_is_used(model, recorder):
    with ExitStack() as undo:
        choose = functools.partial(sdpa_kernel, SDPBackend.MATH)
        scored(model, each_step=lambda step: step == 2 and undo.enter_context(choose()))
    assert recorder.replays == 2  # of which the last was discarded


@pytest.mark.parametrize(("module", "replays"), [(f"{PYTHON_KERNELS}bmm", REPLAYS), ("triton", 0)])
def test_only_pytorchs_own_kernels_may_run_a_foreign_launcher(model, recorder, module, replays):
    scope = {"__name__": module, "launch": lambda: None, "rotate": modeling_llama.rotate_half}
    with mock.patch.object(
        modeling_llama, "rotate_half", eval("lambda x: launch() or rotate(x)", scope)
    ):
        check(model)
    assert recorder.replays == replays


def test_a_default_device_and_a_hook_on_the_model_leave_it_replaying(model, recorder, device):
    with torch.device(device), model.register_forward_hook(lambda *_: None):
        check(model)
    assert recorder.replays == REPLAYS


@pytest.mark.parametrize("change", ["names", "mask", "cache"])
def test_a_hook_on_the_model_may_change_its_arguments(model, recorder, device, change):
    def run(**options):
        steps = itertools.count()

        def edit(_, args, kwargs):
            if next(steps) != 3:
                return
            [cache] = [each for each in kwargs.values() if isinstance(each, DynamicCache)]
            if change == "names":
                kwargs["adapter_names"] = MIXED[::-1]
            elif change == "mask":
                kwargs["attention_mask"] = kwargs["attention_mask"].clone()
                kwargs["attention_mask"][:, 5:8] = 0
            else:
                cache.layers[0].values = -cache.layers[0].values

        with model.register_forward_pre_hook(edit, with_kwargs=True):
            return scored(model, MIXED, left_padded_batch(device), **options)

    assert_same(run(), run(disable_compile=True))
    assert recorder.replays > 0
