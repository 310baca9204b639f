import os
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import constants, hf_hub_download
from real_model import with_adapters
from stored_checkpoints import Stored, wide_model
from tiny_models import TinyModels
from truncate_model import ADAPTERS, MODEL

from linfuse import _native
from linfuse._cli import main

transformers.logging.disable_progress_bar()

HAS_CUDA = torch.cuda.is_available() and "cuda_reference" in _native.kernel_names()
NEEDS_CUDA = pytest.mark.skipif(not HAS_CUDA, reason="needs a CUDA GPU and a CUDA build")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=NEEDS_CUDA)])
def device(request):
    return request.param


@pytest.fixture(scope="session", params=[pytest.param("cuda", marks=NEEDS_CUDA)])
def gpu(request):
    return request.param


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return TinyModels(tmp_path_factory.mktemp("tiny_models"))


@pytest.fixture(scope="session")
def llama(tiny):
    return tiny["llama"]


@pytest.fixture(scope="session")
def grouped(tmp_path_factory):
    """A Llama whose rows hold several groups, with biases and a head of its own."""
    fields = {"tie_word_embeddings": False, "attention_bias": True}
    return wide_model(tmp_path_factory.mktemp("grouped"), "llama", **fields)


@pytest.fixture
def stored(grouped, tmp_path):
    return lambda method, **options: Stored(grouped, tmp_path, method, **options)


@pytest.fixture
def command(capsys):
    def command(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return command


@pytest.fixture(scope="session")
def whole():
    try:
        hf_hub_download(MODEL, "model.safetensors")
    except OSError:
        if not constants.HF_HUB_OFFLINE:
            raise
        pytest.skip(f"{MODEL} is not cached, and HF_HUB_OFFLINE is set")
    return with_adapters(MODEL, ADAPTERS)


@pytest.fixture(scope="session")
def real(request):
    if folder := os.environ.get("LINFUSE_TEST_MODEL"):
        return with_adapters(Path(folder), Path(folder, "adapters"))
    return request.getfixturevalue("whole")
