import pytest
import torch

from linfuse import _native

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
