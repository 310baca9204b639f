"""The private names of PyTorch, Transformers and vLLM are each used in one module."""

import re

import pytest
from package_source import PRIVATE, defined_names, imported_names, sources, used_names

HOMES = (
    "linfuse._torch_private",
    "linfuse._hf.transformers_private",
    "linfuse.integrations.vllm._seams",
)
# The benchmark times PyTorch's private kernels as rivals, and nothing else depends on them.
EXEMPT = (*HOMES, "linfuse._bench.")
# huggingface_hub's try_to_load_from_cache and Python's NamedTuple document these.
OF_OTHER_LIBRARIES = {"_CACHED_NO_EXIST", "_asdict"}
DOCUMENTED = re.compile(r"transformers(\.(cache_utils|modeling_outputs|pytorch_utils))?\.\w+")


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
