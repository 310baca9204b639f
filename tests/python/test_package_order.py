"""A part of the Python package imports only itself and the parts on lines above it."""

import json
import re
import subprocess
import sys

import pytest
import torch
from package_source import defined_names, imported_names, sources, used_names
from stored_checkpoints import UP, gptq, save

import linfuse

CORE = "core"  # the modules that lie directly in linfuse
LINES = [
    CORE,
    "_files",
    "graph distributed compat _peft _checkpoint _serving",
    "transformers",
    "_hf integrations",
    "_bench",
    "_cli",
    "__init__ __main__",
]
LINE_OF = {part: number for number, line in enumerate(LINES) for part in line.split()}
# Public names that linfuse imports when they are first used.
LAZY = {"linfuse.load_model": "_hf"}


def part_of(name):
    package, _, rest = name.partition(".")
    if package != "linfuse":
        return package if package == "transformers" else None
    first = rest.partition(".")[0]
    return LAZY.get(name, first if first in LINE_OF else CORE)


def upward_imports(module, text):
    own = part_of(module)
    parts = {name: part_of(name) for name in imported_names(module, text)}
    return [
        f"{module} imports {name}"
        for name, part in parts.items()
        if part not in (None, own) and LINE_OF[part] >= LINE_OF[own]
    ]


def test_each_part_imports_only_those_above_it():
    modules = sources()
    assert {name.split(".")[1] for name in modules if name.count(".") > 1} <= LINE_OF.keys()
    assert {*map(part_of, modules), "transformers"} == LINE_OF.keys()
    assert [each for item in modules.items() for each in upward_imports(*item)] == []


def test_integrations_use_only_public_names():
    modules = sources()
    integrations = {name: modules.pop(name) for name in [*modules] if ".integrations" in name}
    private = {name for text in modules.values() for name in defined_names(text)}
    for module, text in integrations.items():
        ours = {name for name in imported_names(module, text) if name.startswith("linfuse.")}
        assert {name for name in ours if not name.startswith("linfuse.integrations.")} == set()
        assert {*used_names(text)} & private == set()
        assert {*re.findall(r"\blinfuse\.(\w+)", text)} <= {
            *linfuse.__all__,
            "integrations",
            "__version__",
        }


@pytest.mark.parametrize(
    ("module", "text"),
    [
        ("linfuse._checkpoint.source", "from transformers import AutoConfig"),
        ("linfuse._checkpoint.source", "from linfuse._peft.files import open_adapter"),
        ("linfuse._checkpoint.source", "from .._peft import files"),
        ("linfuse._serving.dora", "def f():\n    import transformers.utils"),
        ("linfuse.compat.punica", "importlib.import_module('transformers')"),
        ("linfuse.graph._graph", "from linfuse import load_model"),
        ("linfuse.weight", "from linfuse import graph"),
        ("linfuse._hf.loading", "import linfuse._cli"),
    ],
)
def test_a_wrong_import_is_found(module, text):
    assert len(upward_imports(module, text)) == 1


READER = """
import json, sys
import torch
from linfuse._checkpoint.methods import read_method
from linfuse._checkpoint.source import Source
from linfuse._checkpoint.stored_layers import LayerTensors, pack_stacked
from linfuse._checkpoint.tensor_files import open_tensors
from linfuse._peft.folder import read_adapter

adapter, checkpoint, name, n, k = sys.argv[1:]
source = Source(checkpoint)
tensors = {
    key.rpartition(".")[2]: tensor
    for key, tensor in open_tensors(source).items()
    if key.startswith(name)
}
found = LayerTensors((name, name), torch.nn.Linear(1, 1), (int(n), int(k)), tensors)
layer = read_method(source).read_layer(found)
codes = pack_stacked([layer], None, torch.float32, torch.device("cpu")).unpack()[0]
ranks = sorted({len(factors.a) for factors in read_adapter(adapter).factors.values()})
print(json.dumps([ranks, codes.tolist(), sorted({"transformers", "peft"} & sys.modules.keys())]))
"""


def test_adapters_and_quantised_layers_are_read_without_transformers(llama, stored, tmp_path):
    checkpoint = stored(gptq())
    folder = save(tmp_path / "gptq", checkpoint.config, checkpoint.tensors)
    expected = checkpoint.codes[UP].codes
    arguments = map(str, (llama.adapters["narrow"], folder, UP, *expected.shape))
    output = subprocess.check_output([sys.executable, "-c", READER, *arguments])
    ranks, codes, imported = json.loads(output)
    assert (ranks, imported) == ([3], [])
    assert torch.equal(torch.tensor(codes, dtype=torch.int8), expected)
