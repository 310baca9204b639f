"""Whether a step runs only code that is known to do the same at every token.

A replay runs no Python, so it would skip whatever a user has hooked, patched or swapped in.
"""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch

from linfuse import _torch_private
from linfuse._hf import transformers_private
from linfuse._hf.experts.kinds import is_in_registry
from linfuse._hf.families import family_of

_ROPES_THAT_CHANGE = ("dynamic", "longrope")
# Transformers calls some of its functions through `kernels`.
_STOCK_PACKAGES = {"linfuse", "torch", "transformers", "kernels"}
_STOCK_PACKAGES |= sys.stdlib_module_names - {"unittest"}
# Transformers leaves its hooks in place once hidden states were asked for.
_STOCK_HOOKS = ("linfuse.", transformers_private.OUTPUT_HOOKS_MODULE)

Namespaces = dict[int, dict[str, Any]]


def looks_stock(model: Any) -> bool:
    """What can be told without running it. Hooks on the model itself run outside a step."""
    return (
        family_of(model.config.model_type).replays
        and transformers_private.attention_name(model.config) == "sdpa"
        and getattr(model, "_process_group", None) is None
        and not torch.is_autocast_enabled(model.device.type)
        and not _torch_private.count_dispatch_modes()
        and sys.getprofile() is None  # `watching` would displace it
        and not any(_torch_private.global_forward_hooks())
        and all(
            not module.training
            and not is_in_registry(module)  # Transformers' own experts may choose on the host
            and getattr(module, "rope_type", None) not in _ROPES_THAT_CHANGE
            and (module is model or _has_stock_hooks(module))
            for module in model.modules()
        )
    )


def _has_stock_hooks(module: torch.nn.Module) -> bool:
    hooks = _torch_private.forward_hooks(module)
    functions = (getattr(hook, "func", hook) for hook in hooks)  # that of a partial
    return all(str(getattr(each, "__module__", "")).startswith(_STOCK_HOOKS) for each in functions)


def are_stock(namespaces: Namespaces) -> bool:
    packages = (str(each.get("__name__")).partition(".")[0] for each in namespaces.values())
    return all(name in _STOCK_PACKAGES or name.startswith("namedtuple_") for name in packages)


@contextmanager
def watching(namespaces: Namespaces) -> Iterator[None]:
    """Adds the globals of each Python function that this thread runs, which no wrapper forges."""
    sealed = None

    def note(frame: FrameType, event: str, _: object) -> None:
        nonlocal sealed
        if event == "call" and sealed is None:
            if _seals(frame):
                sealed = frame
            else:
                namespaces[id(frame.f_globals)] = frame.f_globals
        elif frame is sealed and event == "return":
            sealed = None

    before = sys.getprofile()
    with COLLECTOR.paused():
        sys.setprofile(note)
        try:
            yield
        finally:
            sys.setprofile(before)


def _seals(frame: FrameType) -> bool:
    """An import runs anyone's finders, and some of PyTorch's own kernels run Triton's launcher."""
    module = str(frame.f_globals.get("__name__"))
    is_import = frame.f_code.co_name == "_find_and_load"
    return is_import or module.startswith(_torch_private.PYTHON_KERNELS)


class _Collector:
    """A collection would run strangers' finalizers within the step, and within its capture."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._pauses = 0
        self._resume = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        with self._lock:
            if not self._pauses:
                self._resume = gc.isenabled()
                gc.disable()
            self._pauses += 1
        try:
            yield
        finally:
            with self._lock:
                self._pauses -= 1
                if self._resume and not self._pauses:
                    gc.enable()


COLLECTOR = _Collector()
