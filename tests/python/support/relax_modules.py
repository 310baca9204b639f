"""Builds Relax modules, runs them in TVM's VM, and tells what was offloaded."""

import json

import torch
import tvm
from tvm import relax

from linfuse.integrations.tvm import offload


def tensor_type(shape, dtype, symbols):
    """An axis is a size, a name, or a function of `symbols`, to which new names are added."""

    def axis(size):
        if isinstance(size, str):
            return symbols.setdefault(size, tvm.tirx.Var(size, "int64"))
        return size(symbols) if callable(size) else size

    return relax.TensorType([axis(size) for size in shape], dtype)


def module_of(function, *inputs):
    """`main` applies `function` to an argument for each (shape, dtype)."""
    symbols = {}
    arguments = [relax.Var(f"x{i}", tensor_type(*each, symbols)) for i, each in enumerate(inputs)]
    builder = relax.BlockBuilder()
    with builder.function("main", arguments):
        with builder.dataflow():
            result = builder.emit_output(function(*arguments))
        builder.emit_func_output(result)
    return builder.get()


def steps(module, name="main"):
    """A function's operations in order. A call of linfuse is the set of what it fuses."""
    found = []

    def visit(node):
        if not isinstance(node, relax.Call) or not isinstance(node.op, tvm.ir.Op):
            return
        if node.op.name != "relax.call_dps_packed":
            found.append(node.op.name.rpartition(".")[2])
            return
        assert node.args[0].global_symbol == "linfuse.matmul"
        form = json.loads(node.args[1].fields[0].value)
        fused = {*form.pop("operands"), form.pop("activation", "a"), *form}
        found.append(fused - {"a", "b"})

    relax.analysis.post_order_visit(module[name], visit)
    return found


def compiled(module, name="main"):
    """The function as TVM's LLVM build runs it, from and to PyTorch's tensors."""
    function = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())[name]

    def call(*inputs):
        result = function(*map(tvm.runtime.from_dlpack, inputs))
        if isinstance(result, tvm.runtime.Tensor):
            return torch.from_dlpack(result)
        return tuple(map(torch.from_dlpack, result))

    return call


def check_against_tvm(module, inputs, expected_steps, tolerance):
    offloaded = offload(module)
    relax.analysis.well_formed(offloaded)
    assert steps(offloaded) == expected_steps
    actual = compiled(offloaded)(*inputs)
    torch.testing.assert_close(actual, compiled(module)(*inputs), rtol=tolerance, atol=tolerance)
    return actual
