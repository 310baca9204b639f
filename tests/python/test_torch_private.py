"""PyTorch's private names exist, and behave as linfuse relies on."""

import importlib
import inspect
import sys
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import linfuse
from linfuse import _torch_private as private

aten = torch.ops.aten


def test_an_ops_op_computes_the_same():
    x = torch.randn(3)
    assert torch.equal(private.bare_op(aten.neg.default)(x), -x)


def test_the_current_level_shows_forward_mode_to_eager_and_to_compiled_code():
    @torch.compile(backend="eager", fullgraph=True)
    def add_level(x):
        return x + private.forward_ad_level()

    assert private.forward_ad_level() == add_level(torch.zeros(())) == -1
    with forward_ad.dual_level():
        assert private.forward_ad_level() == add_level(torch.zeros(())) == 0


def test_modules_is_the_live_table_of_children():
    parent = torch.nn.Module()
    table = private.submodules(parent)
    parent.child = torch.nn.ReLU()
    assert table == {"child": parent.child}


def test_what_every_eager_call_uses_runs_no_python():
    op, module, events = aten.neg.default, torch.nn.Module(), []
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        private.bare_op(op), private.forward_ad_level(), private.submodules(module)
    finally:
        sys.setprofile(None)
    assert "call" not in events


def test_the_version_counts_writes_through_views():
    x = torch.zeros(2)
    before = private.count_writes(x)
    x[:1].add_(1)
    assert private.count_writes(x) > before


def test_a_modules_forward_hooks():
    module, before, after = torch.nn.ReLU(), mock.Mock(), mock.Mock()
    with module.register_forward_pre_hook(before), module.register_forward_hook(after):
        assert private.forward_hooks(module) == [before, after]
    assert private.forward_hooks(module) == []


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook"])
def test_the_global_forward_hooks_are_live_tables(kind):
    tables, hook = private.global_forward_hooks(), mock.Mock()
    with getattr(torch.nn.modules.module, f"register_module_{kind}")(hook):
        assert [each for table in tables for each in table.values()] == [hook]
    assert not any(tables)


@pytest.mark.parametrize(
    ("mode", "count"),
    [
        (TorchFunctionMode, private.count_function_modes),
        (TorchDispatchMode, private.count_dispatch_modes),
    ],
)
def test_the_stacks_count_modes(mode, count):
    before = count()
    with mode():
        assert count() == before + 1


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of PyTorch")
@pytest.mark.parametrize(
    "name", ["beginAllocateCurrentThreadToPool", "endAllocateToPool", "releasePool"]
)
def test_the_allocator_has_its_pool_functions(name):
    assert callable(getattr(torch._C, f"_cuda_{name}"))


def test_a_pool_gets_only_what_is_allocated_between_begin_and_end(gpu):
    torch.zeros(1, device=gpu)
    index, pool = torch.cuda.current_device(), torch.cuda.graph_pool_handle()
    private.begin_allocating_to_pool(index, pool)
    inside = torch.empty(100, device=gpu)
    private.end_allocating_to_pool(index, pool)
    outside = torch.empty(100, device=gpu)
    [segment] = torch.cuda.memory_snapshot(pool)
    private.release_pool(index, pool)
    addresses = range(segment["address"], segment["address"] + segment["total_size"])
    assert (inside.data_ptr() in addresses, outside.data_ptr() in addresses) == (True, False)


def test_fake_tensors():
    x = torch.zeros(1)
    assert private.is_plain_fake(FakeTensorMode().from_tensor(x))
    assert not private.is_plain_fake(x)


def test_the_kinds_of_op_and_their_schemas():
    targets = aten.add, aten.add.Tensor, aten.add_.Tensor, torch.ops.higher_order.cond, torch.add
    assert list(map(private.is_op, targets)) == [True, True, True, False, False]
    assert list(map(private.is_higher_order_op, targets)) == [False, False, False, True, False]
    assert list(map(private.declares_writes, targets)) == [None, False, True, None, None]


def test_the_names_in_traced_graphs():
    examples = torch.nn.functional.gelu, torch.linalg.matmul, torch.special.erf, torch.fft.fft
    modules = [each.__module__ for each in (*examples, torch.Tensor.split)]
    assert modules == list(private.FUNCTION_MODULES)
    assert all(hasattr(torch, name) for name in private.PRODUCT_FUNCTIONS)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="may have no kernels in Python")
def test_the_package_of_kernels_in_python():
    assert any(name.startswith(private.PYTHON_KERNELS) for name in sys.modules)


def test_the_path_of_a_traced_module():
    class Outer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = torch.nn.Linear(2, 2)

        def forward(self, x):
            return self.inner(x)

    graphs = []
    torch.compile(Outer(), backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(2))
    [node] = graphs[0].graph.find_nodes(op="call_function", target=torch.nn.functional.linear)
    path, _ = list(node.meta["nn_module_stack"].values())[-1]
    assert private.dotted_path(path).partition(".")[2] == "inner"


def test_inductor_takes_a_modes_options():
    options = private.inductor_options("reduce-overhead")
    assert options["triton.cudagraphs"]
    inductor = importlib.import_module("torch._inductor.compile_fx")
    with mock.patch.object(inductor, "compile_fx", autospec=True) as compile_fx:
        assert private.compile_with_inductor(None, [], options) is compile_fx.return_value


@pytest.mark.parametrize("name", ["_apply", "_save_to_state_dict", "_load_from_state_dict"])
def test_an_overridden_method_has_modules_own_parameters(name):
    ours, theirs = (vars(kind)[name] for kind in (linfuse.nn.Linear, torch.nn.Module))
    assert list(inspect.signature(ours).parameters) == list(inspect.signature(theirs).parameters)
