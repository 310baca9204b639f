"""From the names in an adapter's file to the model's, whichever class and version saved it."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

from linfuse._files.messages import abridged, cut
from linfuse._hf.fit.outline import Outline
from linfuse._hf.transformers_private import KeyRules, unused_key_patterns
from linfuse._peft.folder import Adapter

# Tinker's name for the head.
_OTHER_HEADS = ("model.unembed_tokens",)
# The paths at which the classes of one family keep its language model.
_WRAPPERS = re.compile(r"(model\.|language_model\.)*")

_T = TypeVar("_T")


def with_the_models_names(adapter: Adapter, outline: Outline) -> Adapter:
    """Leaves out the modules that inference never runs. Unknown ones keep their names."""
    names = _Names(outline)
    factors, tensors = names.applied(adapter.factors), names.applied(adapter.tensors)
    experts = names.applied(adapter.experts)
    is_renamed = not {*factors, *experts} <= {*adapter.factors, *adapter.experts}
    return replace(
        adapter, factors=factors, tensors=tensors, experts=experts, is_renamed=is_renamed
    )


def no_such_modules(adapter: Adapter, outline: Outline, modules: list[str]) -> ValueError:
    message = f"{outline.kind} has no module named {abridged(modules)}"
    trained_class = adapter.config.base_class
    if trained_class and trained_class != outline.kind:
        message += f"; if it needs a {cut(trained_class)}, pass that as load_model's model_class"
    return misfit(adapter, message)


def misfit(adapter: Adapter, message: str) -> ValueError:
    base = adapter.config.base_name
    return ValueError(f"{message}; the adapter's base is {cut(base)}" if base else message)


class _Names:
    def __init__(self, outline: Outline) -> None:
        self._outline = outline

    def applied(self, by_name: dict[str, _T]) -> dict[str, _T]:
        renamed: dict[str, _T] = {}
        for stored, value in by_name.items():
            if (name := self._name_of(stored)) in renamed:
                raise ValueError(f"{name} is stored twice, under different names")
            if name is not None:
                renamed[name] = value
        return renamed

    def _name_of(self, stored: str) -> str | None:
        outline = self._outline
        known = next((name for name in self._spellings(stored) if name in outline.names), None)
        if known is not None:
            return known
        # Earlier versions built these, as they did Gemma 4's projections of shared keys and values.
        unused = unused_key_patterns(outline.model)
        keys = [f"{name}.weight" for name in self._spellings(stored)]
        return None if any(re.search(each, key) for each in unused for key in keys) else stored

    def _spellings(self, stored: str) -> Iterator[str]:
        yield stored
        if stored in _OTHER_HEADS and self._outline.head:
            yield self._outline.head
        key, conversion = self._rules.apply(f"{stored}.weight", self._weights)
        if conversion is None:
            yield key.removesuffix(".weight")
        inner = _WRAPPERS.sub("", stored, count=1)
        yield from (f"{path}{inner}" for path in self._language_paths)

    @functools.cached_property
    def _rules(self) -> KeyRules:
        return KeyRules(self._outline.model)

    @functools.cached_property
    def _weights(self) -> dict[str, bool]:
        return {f"{name}.weight": True for name in self._outline.names}

    @functools.cached_property
    def _language_paths(self) -> list[str]:
        """The deepest first, as a wrapper may have modules of the same names."""
        paths = (f"{name}." for name in self._outline.names if _WRAPPERS.fullmatch(f"{name}."))
        return [*sorted(paths, key=len, reverse=True), ""]
