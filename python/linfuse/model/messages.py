"""Saying what an error is about."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

_NAMES_IN_A_MESSAGE = 4


def abridged(names: Sequence[str]) -> str:
    shown = ", ".join(sorted(names)[:_NAMES_IN_A_MESSAGE])
    hidden = len(names) - _NAMES_IN_A_MESSAGE
    return f"{shown} and {hidden} more" if hidden > 0 else shown


def naming_adapter(name: str) -> AbstractContextManager[None]:
    return _prefixing(f"adapter {name!r}")


def naming_checkpoint(operation: str, name: str | os.PathLike[str]) -> AbstractContextManager[None]:
    return _prefixing(f"{operation}: {name}")


@contextmanager
def _prefixing(subject: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, ValueError) as error:
        kind = ValueError if isinstance(error, ValueError) else FileNotFoundError
        raise kind(f"{subject}: {error}") from error
