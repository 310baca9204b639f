"""load_model's peak memory, for a model whose embedding is too small to loosen the bound."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tiny_models import save_model

SCRIPT = Path(__file__).resolve().parents[3] / "bench" / "load_memory.py"


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 4}
    return save_model(tmp_path_factory.mktemp("dense"), "llama", dtype=torch.bfloat16, **sizes)


def assert_within_bound(*arguments):
    result = subprocess.run(
        [sys.executable, SCRIPT, *arguments], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    model, peak, bound = map(int, re.findall(r"(\d+) MiB", result.stdout))
    assert model <= peak <= bound == model + 32


def test_quantising_on_load(dense):
    assert_within_bound(dense, "--weights", "int4")


def test_opening_a_quantised_checkpoint(command, dense, tmp_path):
    assert command("quantize", dense, "--format", "int4", "-o", tmp_path)[0] == 0
    assert_within_bound(tmp_path)
