"""Checked access to the fields of a quantisation config."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

# The kernels' groups are multiples of this.
GROUP_STEP = 32


class Settings:
    """A JSON object that knows its place in the config. Null counts as absent."""

    def __init__(self, fields: object, path: str) -> None:
        if not isinstance(fields, dict):
            raise ValueError(f"{path} is {fields!r}, expected an object")
        self.fields: dict[str, Any] = {k: v for k, v in fields.items() if v is not None}
        self.path = path

    def refuse(self, key: str, expected: str) -> NoReturn:
        value = repr(self.fields.get(key))
        shown = value if len(value) <= 80 else f"{value[:80]}..."
        raise ValueError(f"{self.path}.{key} is {shown}, expected {expected}")

    def spelling(self, *keys: str) -> str:
        """The one that is present, of the names that a field has had."""
        return next((key for key in keys if key in self.fields), keys[0])

    def choice(self, key: str, allowed: Sequence[Any], default: Any = None) -> Any:
        value = self.fields.get(key, default)
        value = value.lower() if isinstance(value, str) else value
        if value not in allowed:
            self.refuse(key, " or ".join(map(repr, allowed)))
        return allowed[allowed.index(value)]

    def group_size(self, key: str, default: int | None = None) -> int | None:
        """None for one scale per channel."""
        size: Any = self.fields.get(key, default)
        if size != -1 and not _is_group_size(size):
            self.refuse(key, f"a positive multiple of {GROUP_STEP}, or -1")
        return None if size == -1 else int(size)

    def block(self, key: str) -> tuple[int, int]:
        sizes = self.fields.get(key)
        if isinstance(sizes, str) and re.fullmatch(r"[0-9]{1,9}x[0-9]{1,9}", sizes):
            sizes = [int(size) for size in sizes.split("x")]
        rows, columns = sizes if isinstance(sizes, list) and len(sizes) == 2 else (0, 0)
        if not isinstance(rows, int) or rows < 1 or not _is_group_size(columns):
            self.refuse(key, f"[rows, columns], the latter a multiple of {GROUP_STEP}")
        return rows, columns

    def names(self, key: str) -> list[str]:
        names = self.fields.get(key, [])
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            self.refuse(key, "a list of strings")
        return names

    def pattern(self, key: str, text: str) -> re.Pattern[str]:
        try:
            return re.compile(text)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(
                f"{self.path}.{key} has {text!r}, which is not a regular expression: {error}"
            ) from error

    def section(self, key: str) -> Settings:
        return Settings(self.fields.get(key, {}), f"{self.path}.{key}")

    def require_unset(self, features: Mapping[str, str]) -> None:
        for key, feature in features.items():
            if self.fields.get(key):
                self.refuse(key, f"null: {feature} is not supported")


class LayerList:
    """The layers that an AWQ or fp8 config leaves unquantised.

    An entry is a run of a name's dotted parts, where * stands for any text, or re: and a pattern.
    """

    def __init__(self, settings: Settings, *keys: str) -> None:
        self._patterns = [
            settings.pattern(key, entry[3:] if entry.startswith("re:") else _as_pattern(entry))
            for key in keys
            for entry in settings.names(key)
        ]

    def has(self, names: Iterable[str]) -> bool:
        return any(pattern.match(name) for name in names for pattern in self._patterns)


def _as_pattern(entry: str) -> str:
    parts = re.escape(entry.strip(".")).replace(r"\*", ".*")
    return rf"(.*\.)?{parts}(\.|$)"


def _is_group_size(size: object) -> bool:
    return isinstance(size, int) and size > 0 and size % GROUP_STEP == 0
