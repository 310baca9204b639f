"""The private names of PyTorch and of Transformers are each used in one module."""

import ast
import re

import pytest
from package_source import imported_names, sources

HOMES = ("linfuse._torch_private", "linfuse._hf.transformers_private")
# The benchmark times PyTorch's private kernels as rivals, and nothing else depends on them.
EXEMPT = (*HOMES, "linfuse._bench.")
# Of huggingface_hub, whose try_to_load_from_cache documents it.
OF_OTHER_LIBRARIES = {"_CACHED_NO_EXIST"}
DOCUMENTED = re.compile(r"transformers(\.(cache_utils|modeling_outputs|pytorch_utils))?\.\w+")
PRIVATE = re.compile(r"_[A-Za-z]\w*")


def defined_names(text):
    for node in ast.walk(ast.parse(text)):
        match node:
            case ast.FunctionDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.Attribute(attr=name, ctx=ast.Store()):
                yield name


def used_names(text):
    """The private attributes of anything but `self` that it reads or writes."""
    for node in ast.walk(ast.parse(text)):
        match node:
            case ast.Attribute(value=ast.Name(id="self")):
                pass
            case ast.Attribute(attr=name) if PRIVATE.fullmatch(name):
                yield name
            case ast.Call(func=ast.Name(id=function), args=args) if "attr" in function:
                names = (each.value for each in args if isinstance(each, ast.Constant))
                yield from (name for name in names if PRIVATE.fullmatch(str(name)))


def is_private_import(name):
    package, *parts = name.split(".")
    if package == "transformers" and parts and not DOCUMENTED.fullmatch(name):
        return True
    return package in ("torch", "transformers") and any(map(PRIVATE.fullmatch, parts))


@pytest.fixture(scope="module")
def foreign_names():
    modules = sources()
    ours = {name for text in modules.values() for name in defined_names(text)}
    ours -= {name for home in HOMES for name in used_names(modules[home])}

    def foreign_names(module, text):
        imports = filter(is_private_import, imported_names(module, text))
        return {*used_names(text), *imports} - ours - OF_OTHER_LIBRARIES

    return foreign_names


def test_no_other_module_uses_them(foreign_names):
    others = {name: text for name, text in sources().items() if not name.startswith(EXEMPT)}
    found = {name: foreign_names(name, text) for name, text in others.items()}
    assert {name: names for name, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "text",
    [
        "torch._C._get_tracing_state()",
        "module._buffers",
        "module._modules",
        "op._op(x)",
        "getattr(config, '_attn_implementation', None)",
        "from torch._dynamo import disable",
        "import torch.utils._pytree",
        "from transformers.core_model_loading import Chunk",
    ],
)
def test_a_use_is_found(foreign_names, text):
    assert foreign_names("linfuse.nn", text)
