import subprocess
import sys

import pytest

import linfuse
from linfuse import _native


def test_importing_linfuse_leaves_transformers_the_compilers_and_cuda_alone():
    script = (
        "import sys, torch; from linfuse import linear, matmul, nn;"
        "slow = 'transformers', 'peft', 'torch._dynamo', 'torch._inductor';"
        "print(*(name in sys.modules for name in slow), torch.cuda.is_initialized())"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == ["False"] * 5


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="has no attribute 'lienar'"):
        _ = linfuse.lienar


@pytest.mark.parametrize(
    "arguments",
    [
        ["-m", "linfuse", "--help"],
        ["-m", "linfuse", "--version"],
        ["-c", "from linfuse.integrations.vllm import register; register()"],
    ],
    ids=["help", "version", "plugin"],
)
def test_what_needs_no_pytorch_imports_none(arguments, monkeypatch):
    monkeypatch.delenv("LINFUSE_VLLM", raising=False)
    command = [sys.executable, "-X", "importtime", *arguments]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "linfuse" in imported
    assert "torch" not in imported


def test_a_name_may_first_be_used_while_compiling():
    script = (
        "import torch, linfuse;"
        "layer = torch.compile(lambda x: linfuse.linear(x, x), backend='eager', fullgraph=True);"
        "print(layer(torch.ones(1, 3)).item())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "3.0\n"


def test_the_version_is_the_librarys():
    assert linfuse.__version__ == _native.build_info()["version"]


def test_dir_lists_the_public_names():
    assert {*linfuse.__all__} <= {*dir(linfuse)}
