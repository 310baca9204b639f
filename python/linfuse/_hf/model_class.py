"""Giving a loaded Transformers model more methods, and changing no other model."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

Forward = Callable[..., Any]


def extend_class(model: Any, mixin: type, forward_of: Callable[[Any], Forward]) -> None:
    """Puts `mixin` before the model's class, from which `forward_of` makes the new `forward`."""
    model.__class__ = _extended(model.__class__, mixin, forward_of)


@functools.cache
def _extended(original: Any, mixin: type, forward_of: Callable[[Any], Forward]) -> type:
    # generate reads the signature to choose its arguments, so the original's must show through.
    forward = functools.wraps(original.forward)(forward_of(original))
    # Transformers looks up a model's loss, attention and more by these two names.
    namespace = {"forward": forward, "__module__": original.__module__}
    return type(original.__name__, (mixin, original), namespace)
