"""The linear layer of LLM inference in one call: quantised weights, LoRA, activation and gate."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from linfuse import graph, nn
    from linfuse._hf import load_model
    from linfuse._matmul import matmul
    from linfuse._moe import explain_moe, moe
    from linfuse._ops import Explanation, add_embedding_lora, add_lora, explain, linear
    from linfuse._pool import AdapterPool
    from linfuse.weight import Weight, pack, pack_quantized

__version__ = "0.2.0"

__all__ = [
    "AdapterPool",
    "Explanation",
    "Weight",
    "add_embedding_lora",
    "add_lora",
    "explain",
    "explain_moe",
    "graph",
    "linear",
    "load_model",
    "matmul",
    "moe",
    "nn",
    "pack",
    "pack_quantized",
]

# PyTorch takes seconds to import. The command's help, and vLLM without the plugin, need none of it.
_HOMES = {
    "load_model": "_hf",
    "matmul": "_matmul",
    **dict.fromkeys(["explain_moe", "moe"], "_moe"),
    **dict.fromkeys(["Explanation", "add_embedding_lora", "add_lora", "explain", "linear"], "_ops"),
    "AdapterPool": "_pool",
    **dict.fromkeys(["Weight", "pack", "pack_quantized"], "weight"),
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> Any:
        if name in ("graph", "nn", "weight"):
            return importlib.import_module(f"linfuse.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'linfuse' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"linfuse.{_HOMES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
