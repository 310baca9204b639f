"""The linear layer of LLM inference in one call: quantised weights, LoRA, activation and gate."""

import importlib
from typing import TYPE_CHECKING, Any

from linfuse import _native
from linfuse._matmul import matmul
from linfuse._ops import Explanation, add_embedding_lora, add_lora, explain, linear
from linfuse._pool import AdapterPool
from linfuse.weight import Weight, pack, pack_quantized

if TYPE_CHECKING:
    from linfuse import graph, nn
    from linfuse._hf import load_model

__version__ = _native.build_info()["version"]

__all__ = [
    "AdapterPool",
    "Explanation",
    "Weight",
    "add_embedding_lora",
    "add_lora",
    "explain",
    "graph",
    "linear",
    "load_model",
    "matmul",
    "nn",
    "pack",
    "pack_quantized",
]


def __getattr__(name: str) -> Any:
    # Transformers takes seconds to import, and only load_model needs it.
    if name == "load_model":
        return importlib.import_module("linfuse._hf").load_model
    if name in ("graph", "nn"):
        return importlib.import_module(f"linfuse.{name}")
    raise AttributeError(f"module 'linfuse' has no attribute {name!r}")
