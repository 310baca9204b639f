"""The vLLM plugin. vLLM calls `register` in each of its processes."""

import os
from importlib.metadata import version

__all__ = ["register"]

_TESTED_VERSIONS = ("0.36.0",)
_MODES = ("1", "lora", "all")


def register() -> None:
    """Does nothing unless LINFUSE_VLLM is set."""
    mode = os.environ.get("LINFUSE_VLLM", "")
    if mode in ("", "0"):
        return
    if mode not in _MODES:
        raise ValueError(f"LINFUSE_VLLM is {mode!r}, expected 0, {', '.join(_MODES)}")
    if (found := version("vllm")).partition("+")[0] not in _TESTED_VERSIONS:
        raise RuntimeError(
            f"LINFUSE_VLLM is set, but vLLM is {found}, expected {' or '.join(_TESTED_VERSIONS)}. "
            "Run `pip install 'linfuse[vllm]'`, or unset it"
        )
    from linfuse.integrations.vllm import _seams

    _seams.install(mode)
