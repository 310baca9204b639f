"""Saying what an error is about."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

_NAMES_IN_A_MESSAGE = 4
_LONGEST_QUOTATION = 200
_REPR = reprlib.Repr()
_REPR.maxlevel, _REPR.maxstring = 2, 100


def cut(text: str) -> str:
    return text if len(text) <= _LONGEST_QUOTATION else f"{text[:_LONGEST_QUOTATION]}..."


def shown(value: object) -> str:
    """A short repr of something from a file, however long or deep it is."""
    return cut(_REPR.repr(value))


def bad_value(field: str, value: object, expected: str) -> ValueError:
    return ValueError(f"{field} is {shown(value)}, expected {expected}")


def abridged(names: Sequence[str]) -> str:
    some = ", ".join(map(cut, sorted(names)[:_NAMES_IN_A_MESSAGE]))
    hidden = len(names) - _NAMES_IN_A_MESSAGE
    return f"{some} and {hidden} more" if hidden > 0 else some


def naming_adapter(name: str) -> AbstractContextManager[None]:
    return prefixing(f"adapter {name!r}")


def naming_checkpoint(operation: str, name: str | os.PathLike[str]) -> AbstractContextManager[None]:
    return prefixing(f"{operation}: {name}")


@contextmanager
def prefixing(subject: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, ValueError) as error:
        kind = ValueError if isinstance(error, ValueError) else FileNotFoundError
        raise kind(f"{subject}: {error}") from error
