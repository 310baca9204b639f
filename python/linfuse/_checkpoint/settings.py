"""Checked access to the fields of a quantisation config."""

from __future__ import annotations

import re
from collections.abc import Container, Mapping, Sequence
from typing import Any, NoReturn

from linfuse._files.patterns import Pattern, PatternBudget

OTHER_FORMAT_REMEDY = (
    "open a GPTQ, AWQ, fp8, NF4, MXFP4, NVFP4 or compressed-tensors checkpoint of 4 or 8 bits, or "
    "the original model with weights='int4', 'nf4' or 'int8'"
)
# The kernels' groups are multiples of this.
GROUP_STEP = 32
# Enough to try a pattern for each layer of the deepest models on every layer.
_PATTERN_SECONDS = 5.0


class Settings:
    """A JSON object that knows its place in the config. Null counts as absent."""

    def __init__(self, fields: object, path: str, budget: PatternBudget | None = None) -> None:
        if not isinstance(fields, dict):
            raise ValueError(f"{path} is {fields!r}, expected an object")
        self.fields: dict[str, Any] = {k: v for k, v in fields.items() if v is not None}
        self._path = path
        self._places: dict[str, str] = {}
        self._budget = budget or PatternBudget(_PATTERN_SECONDS)

    def changed_by(self, changes: Settings) -> Settings:
        """Errors still name the place that each field came from."""
        changed = Settings(self.fields | changes.fields, changes._path, self._budget)
        changed._places = {key: each.place(key) for each in (self, changes) for key in each.fields}
        return changed

    def without(self, *keys: str) -> Settings:
        rest = self.changed_by(self)
        rest.fields = {key: value for key, value in self.fields.items() if key not in keys}
        return rest

    def place(self, key: str) -> str:
        return self._places.get(key, f"{self._path}.{key}")

    def refuse(self, key: str, expected: str) -> NoReturn:
        raise ValueError(f"{self._stated(key)}, expected {expected}")

    def refuse_unknown(self, *known: str) -> None:
        for key in sorted(self.fields.keys() - {*known}):
            if self.fields[key] is not False and self.fields[key] not in ("", [], {}):
                self.refuse(key, "null: linfuse does not know this field, or what it would change")

    def require_agreement(self, other: Settings, but: Container[str]) -> None:
        for key in self.fields:
            if key in other.fields and key not in but:
                self._require_equal(key, other, key)

    def spelling(self, *keys: str) -> str:
        """The one that is present, of the names that a field has had. Several must agree."""
        first, *others = [key for key in keys if key in self.fields] or keys[:1]
        for key in others:
            self._require_equal(first, self, key)
        return first

    def choice(
        self, key: str, allowed: Sequence[Any], default: Any = None, remedy: str | None = None
    ) -> Any:
        value = _folded(self.fields.get(key, default))
        if value not in allowed:
            expected = " or ".join(map(repr, allowed))
            self.refuse(key, f"{expected}; {remedy}" if remedy else expected)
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

    def pattern(self, key: str, text: str) -> Pattern:
        return self._budget.compile(self.place(key), text)

    def section(self, key: str) -> Settings:
        return Settings(self.fields.get(key, {}), self.place(key), self._budget)

    def require_unset(self, features: Mapping[str, str]) -> None:
        for key, feature in features.items():
            if self.fields.get(key):
                self.refuse(key, f"null: {feature} is not supported")

    def _require_equal(self, key: str, other: Settings, other_key: str) -> None:
        if _folded(self.fields[key]) != _folded(other.fields[other_key]):
            raise ValueError(
                f"{self._stated(key)} and {other._stated(other_key)}, expected them to agree"
            )

    def _stated(self, key: str) -> str:
        value = repr(self.fields.get(key))
        return f"{self.place(key)} is {value if len(value) <= 80 else f'{value[:80]}...'}"


def _folded(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _is_group_size(size: object) -> bool:
    return isinstance(size, int) and size > 0 and size % GROUP_STEP == 0
