"""The layers that a config lists as unquantised, as the code that reads such a list takes it."""

from __future__ import annotations

import re
from collections.abc import Iterable

from linfuse._checkpoint.settings import Settings
from linfuse._files.patterns import Pattern

_PLAIN = re.compile(r"[\w.-]*")


class SkipList:
    """As in Transformers: an entry is the end of a name, or a pattern for its first parts.

    After re: comes a pattern for its start, as llm-compressor writes them.
    """

    def __init__(self, settings: Settings, *keys: str) -> None:
        # Most entries are plain, and some configs have thousands. Their dots are just dots.
        self._plain: set[str] = set()
        self._patterns: list[Pattern] = []
        for key in keys:
            for entry in settings.names(key):
                if entry.startswith("re:"):
                    self._patterns.append(settings.pattern(key, entry.removeprefix("re:")))
                elif _PLAIN.fullmatch(entry):
                    self._plain.add(entry)
                else:
                    text = f".{entry}" if entry.startswith("*") else entry
                    self._patterns.append(settings.pattern(key, rf"(?:{text})(?:(?<=\.)|\.|$)"))

    def has(self, names: Iterable[str]) -> bool:
        return any(
            self._plain & _starts_and_ends(name) or any(p.match(name) for p in self._patterns)
            for name in set(names)
        )


class WildcardList:
    """As in ModelOpt: an entry is a whole name, in which * stands for any text."""

    def __init__(self, settings: Settings, *keys: str) -> None:
        entries = [(key, entry) for key in keys for entry in settings.names(key)]
        self._plain = {entry for _, entry in entries}
        self._patterns = [
            settings.pattern(key, re.escape(entry).replace(r"\*", ".*"))
            for key, entry in entries
            if "*" in entry
        ]

    def has(self, names: Iterable[str]) -> bool:
        return any(
            name in self._plain or any(pattern.fullmatch(name) for pattern in self._patterns)
            for name in set(names)
        )


def _starts_and_ends(name: str) -> set[str]:
    dots = [place for place, letter in enumerate(name) if letter == "."]
    starts = {name[: place + kept] for place in dots for kept in (0, 1)}
    return starts | {name[start:] for start in range(len(name))}
