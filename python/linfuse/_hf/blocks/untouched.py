"""Whether a module can be passed by, because nobody has hooked, patched or subclassed it.

Every call asks anew, so a change acts at once and for as long as it is there.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import lru_cache
from types import FunctionType
from typing import Any

import torch

from linfuse._hf.transformers_private import OUTPUT_HOOKS_MODULE
from linfuse._torch_private import forward_hooks, hook_tables

# Transformers calls some of its functions through `kernels`.
_PACKAGES = ("linfuse.", "torch.", "transformers.", "kernels.")


def untouched_class(module: torch.nn.Module, *, may_be_recorded: bool = False) -> str | None:
    """The name of its class, or None if calling it may do more than that class says.

    With `may_be_recorded`, the hooks by which Transformers collects outputs don't count.
    """
    if any(hook_tables(module)) and (not may_be_recorded or has_users_hooks(module)):
        return None
    if module.training or "forward" in vars(module):
        return None
    kind: Any = type(module)
    return stock_class(kind, kind.forward)


def has_users_hooks(module: torch.nn.Module) -> bool:
    return any(
        getattr(getattr(hook, "func", hook), "__module__", None) != OUTPUT_HOOKS_MODULE
        for hook in forward_hooks(module)
    )


@lru_cache(maxsize=256)
def stock_class(kind: type, forward: object) -> str | None:
    """Its name, if it and its `forward` are what a library's module defines."""
    home = vars(sys.modules[kind.__module__]) if kind.__module__ in sys.modules else {}
    *_, innermost = _unwrapped(forward)
    is_own = home.get(kind.__name__) is kind and getattr(innermost, "__globals__", None) is home
    return kind.__name__ if is_own and is_stock(forward) else None


def is_stock(function: object) -> bool:
    """It goes by globals, as a wrapper copies `__module__`."""
    origins = (
        each.__globals__.get("__name__") if type(each) is FunctionType else type(each).__module__
        for each in _unwrapped(function)
    )
    return all(str(origin).startswith(_PACKAGES) for origin in origins)


def _unwrapped(function: Any) -> Iterator[Any]:
    yield function
    while (function := getattr(function, "__wrapped__", None)) is not None:
        yield function
