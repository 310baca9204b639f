"""Which modules the names and patterns in an adapter's config mean, as PEFT reads them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from linfuse._files.messages import bad_value
from linfuse._files.patterns import Pattern, PatternBudget

# A key in which only the dots are special: each stands for any character, unless it is escaped.
_PLAIN_KEY = re.compile(r"(?P<anchor>\^?)(?P<name>(?:[\w.-]|\\\.){1,512})\$?")
_FIRST_NUMBER = re.compile(r".*?\.[^.]*\.(?P<idx>\d+)\.")

# Whether a plain key is a whole name, its length, and where it has a dot for any character.
_Outline = tuple[bool, int, tuple[int, ...]]


class PerModule:
    """A number with exceptions, whose keys match the end of a name. The first match wins.

    Tools write a plain key for each module, so these are looked up by outline, not tried in turn.
    """

    def __init__(
        self, field: str, default: float, exceptions: Mapping[str, float], budget: PatternBudget
    ) -> None:
        self._subject = f"{field} has {len(exceptions):,} keys"
        self._budget = budget
        self._values = [*exceptions.values(), default]
        self._plain: dict[_Outline, dict[str, int]] = {}
        self._patterns: list[tuple[int, Pattern]] = []
        for index, key in enumerate(exceptions):
            if plain := _PLAIN_KEY.fullmatch(key):
                marked = plain["name"].replace(r"\.", "/")
                dots = tuple(place for place, letter in enumerate(marked) if letter == ".")
                outline = bool(plain["anchor"]), len(marked), dots
                self._plain.setdefault(outline, {}).setdefault(marked.replace("/", "."), index)
            else:
                self._patterns.append((index, budget.compile(field, key, r"(.*\.)?({})$")))

    def of(self, module: str) -> float:
        default = len(self._values) - 1
        if not default:
            return self._values[default]

        def narrow(_: float) -> tuple[int, list[tuple[int, Pattern]]]:
            first = min(self._plain_matches(module), default=default)
            return first, [(i, p) for i, p in self._patterns if i < first and p.required in module]

        first, earlier = self._budget.spend(self._subject, narrow)
        return self._values[next((i for i, pattern in earlier if pattern.match(module)), first)]

    def _plain_matches(self, module: str) -> Iterator[int]:
        for (whole, length, dots), keys in self._plain.items():
            start = len(module) - length
            if start == 0 or (start > 0 and not whole and module[start - 1] == "."):
                letters = list(module[start:])
                for place in dots:
                    letters[place] = "."
                if (index := keys.get("".join(letters))) is not None:
                    yield index


class ModuleFilter:
    """A regular expression for a whole name, or a list of endings."""

    def __init__(self, field: str, value: Any, budget: PatternBudget) -> None:
        if not isinstance(value, str) and not is_list_of_strings(value):
            raise bad_value(field, value, "a regular expression or a list of names")
        self.pattern = budget.compile(field, value) if isinstance(value, str) else None
        self.names = frozenset(() if self.pattern else value)

    def selects(self, module: str) -> bool:
        if self.pattern:
            return self.pattern.fullmatch(module) is not None
        return not self.names.isdisjoint(endings(module))


class LayerFilter:
    """layers_to_transform, which counts along the lists of layers that layers_pattern names."""

    def __init__(self, numbers: Sequence[int], lists: Any, budget: PatternBudget) -> None:
        lists = [lists] if lists and isinstance(lists, str) else lists or []
        if not is_list_of_strings(lists):
            raise bad_value("layers_pattern", lists, "a name or a list of names")
        self._numbers = frozenset(map(str, numbers))  # Integers can be chosen to share one hash.
        self._patterns: Sequence[Pattern | re.Pattern[str]] = [
            budget.compile("layers_pattern", name, r"(?:^|.*?\.){}\.(?P<idx>\d+)\.")
            for name in dict.fromkeys(lists)
        ] or [_FIRST_NUMBER]

    def selects(self, module: str) -> bool:
        numbers = (match["idx"] for pattern in self._patterns if (match := pattern.match(module)))
        return next(numbers, None) in self._numbers


def endings(module: str) -> list[str]:
    """The name, and what follows each of its dots."""
    parts = module.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


def with_parents(module: str) -> list[str]:
    """The name, and what precedes each of its dots."""
    parts = module.split(".")
    return [".".join(parts[: end + 1]) for end in range(len(parts))]


def is_list_of_strings(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(entry, str) for entry in value)
