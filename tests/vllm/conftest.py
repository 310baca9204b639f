import os
import shutil

import pytest
import transformers

transformers.logging.disable_progress_bar()


def pytest_configure():
    if not shutil.which(os.environ.get("VLLM_PYTHON", "")):
        raise pytest.UsageError("VLLM_PYTHON must name a Python with vLLM: run `make test-vllm`")
