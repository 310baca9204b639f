"""The linear modules of DeepSpeed's inference v2."""

from linfuse.compat.deepspeed import _modules  # noqa: F401  (registers the built-in modules)
from linfuse.compat.deepspeed._config import (
    ActivationType,
    ConfigBundle,
    DSLinearConfig,
    DtypeEnum,
    is_gated,
)
from linfuse.compat.deepspeed._registry import DSLinearBase, DSLinearRegistry

__all__ = [
    "ActivationType",
    "ConfigBundle",
    "DSLinearBase",
    "DSLinearConfig",
    "DSLinearRegistry",
    "DtypeEnum",
    "is_gated",
]
