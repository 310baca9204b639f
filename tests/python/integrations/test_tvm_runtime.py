"""The function that an offloaded module calls."""

import os
import subprocess
import sys

import pytest
import torch

pytest.importorskip("tvm")

import tvm
import tvm_ffi
from relax_modules import compiled, module_of
from tvm import relax
from tvm.relax import op

import linfuse
from linfuse.integrations.tvm import offload
from linfuse.integrations.tvm._streams import on_tvm_stream

TYPES = [(shape, "float32") for shape in (("m", "k"), ("n", "k"), ("n",))]
PLAIN = '{"operands": ["a", "b"]}'


@pytest.fixture(scope="module")
def module():
    return offload(module_of(op.linear, *TYPES))


def operands(m=3, k=7, n=5):
    return [torch.randint(-3, 4, shape).float() for shape in ((m, k), (n, k), (n,))]


def call(text, *tensors):
    tvm.get_global_func("linfuse.matmul")(text, *map(tvm.runtime.from_dlpack, tensors))


def test_one_build_takes_every_size(module):
    layer = compiled(module)
    for sizes in (1, 1, 1), (0, 7, 5), (3, 0, 5), (3, 7, 0), (70, 129, 33):
        x, w, bias = operands(*sizes)
        with torch.inference_mode():
            assert torch.equal(layer(x, w, bias), x @ w.T + bias)


def test_no_tensor_is_copied(module, monkeypatch):
    addresses, matmul = [], linfuse.matmul

    def recorded(*tensors, out, **options):
        addresses.extend(tensor.data_ptr() for tensor in (*tensors, out))
        return matmul(*tensors, out=out, **options)

    monkeypatch.setattr(linfuse, "matmul", recorded)
    inputs = operands()
    result = compiled(module)(*inputs)
    assert addresses == [tensor.data_ptr() for tensor in (*inputs, result)]


def test_a_view_at_an_offset_is_read_there():
    def second_half(x, w):
        return op.linear(op.memory.view(x, [2, 7], relative_byte_offset=2 * 7 * 4), w)

    module = module_of(second_half, ((4, 7), "float32"), ((5, 7), "float32"))
    x, w, _ = operands(m=4)
    assert torch.equal(compiled(offload(module))(x, w), x[2:] @ w.T)


def test_the_vms_compiled_mode(module):
    vm = relax.VirtualMachine(relax.build(module, "llvm", exec_mode="compiled"), tvm.cpu())
    x, w, bias = inputs = operands()
    result = vm["main"](*map(tvm.runtime.from_dlpack, inputs))
    assert torch.equal(torch.from_dlpack(result), x @ w.T + bias)


LOADER = """
import sys, torch, tvm
import linfuse.integrations.tvm
from tvm.runtime.vm import VirtualMachine

vm = VirtualMachine(tvm.runtime.load_module(sys.argv[1]), tvm.cpu())
result = vm["main"](*map(tvm.runtime.from_dlpack, torch.load(sys.argv[2])))
print(result.numpy().tolist(), "libtvm_compiler" in open("/proc/self/maps").read())
"""


def test_an_exported_module_runs_without_tvms_compiler(module, tmp_path):
    library, stored = str(tmp_path / "layer.so"), str(tmp_path / "inputs.pt")
    tvm.compile(module, "llvm").export_library(library)
    x, w, bias = inputs = operands()
    torch.save(inputs, stored)
    environment = {**os.environ, "TVM_USE_RUNTIME_LIB": "1"}
    command = [sys.executable, "-c", LOADER, library, stored]
    output = subprocess.check_output(command, env=environment, text=True)
    assert output == f"{(x @ w.T + bias).tolist()} False\n"


def test_the_form_that_exported_modules_hold_keeps_its_meaning():
    text = (
        '{"operands": ["a", "b", "scale_a", "scale_b", "bias"], "a_axes": [1, 0], '
        '"b_axes": [1, 0], "activation": "relu", "saturate": true}'
    )
    x, w, bias = operands()
    scales, out = (torch.tensor(8192.0), torch.arange(5.0)), torch.empty(3, 5, dtype=torch.half)
    call(text, x.T.contiguous(), w, *scales, bias, out)
    assert torch.equal(out, (x @ w.T * scales[0] * scales[1] + bias).clamp(0, 65504).half())


@pytest.mark.parametrize(
    "text", ["", "[]", '{"operands": ["a"]}', '{"operands": ["a", "b"], "newer": 1}']
)
def test_an_unknown_form_is_refused(text):
    with pytest.raises(ValueError, match=r"linfuse\.matmul: the form is .* may need that version"):
        call(text, *operands())


def test_wrong_tensors_are_refused():
    x, w, _ = operands()
    with pytest.raises(TypeError, match="got 2 tensors, expected a, b and out"):
        call(PLAIN, x, w)
    with pytest.raises(ValueError, match=r"a has shape \[3, 7\] and b \[5, 7\]"):
        call(PLAIN, x, w, torch.empty(3, 7))


def test_another_kind_of_device_is_refused():
    with pytest.raises(ValueError, match="out is on vulkan:0, expected a CPU or a CUDA device"):
        on_tvm_stream(tvm_ffi.device("vulkan"))


def test_the_error_without_tvm_names_the_extra():
    script = "import sys; sys.modules['tvm_ffi'] = None; import linfuse.integrations.tvm"
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "pip install 'linfuse[tvm]'" in errors
