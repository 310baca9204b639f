import subprocess
import sys

import pytest

import linfuse


def test_importing_linfuse_leaves_transformers_the_compilers_and_cuda_alone():
    script = (
        "import sys, torch, linfuse;"
        "slow = 'transformers', 'peft', 'torch._dynamo', 'torch._inductor';"
        "print(*(name in sys.modules for name in slow), torch.cuda.is_initialized())"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == ["False"] * 5


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="has no attribute 'lienar'"):
        _ = linfuse.lienar
