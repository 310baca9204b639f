import subprocess
import sys

import pytest

import linfuse


def test_importing_linfuse_leaves_transformers_and_cuda_alone():
    script = (
        "import sys, torch, linfuse;"
        "print('transformers' in sys.modules, 'peft' in sys.modules, torch.cuda.is_initialized())"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == ["False"] * 3


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="has no attribute 'lienar'"):
        _ = linfuse.lienar
