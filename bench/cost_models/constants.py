"""The cost models' constants, read from the C++ so that there is no second copy of their values."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

_NUMBER = r"[0-9][0-9']*(?:\.[0-9]+)?(?:e[0-9]+)?"


@dataclass(frozen=True)
class Constant:
    value: float
    place: str
    """As file:line."""


def read_constants(source: str, expressions: Sequence[str] = ()) -> dict[str, Constant]:
    """Every `constexpr double` of a file, and the numbers inside `expressions`.

    Each expression is a piece of the file, with `{a_name}` in place of each number.
    """
    text = (ROOT / source).read_text(encoding="utf-8")

    def constant(match: re.Match[str], group: int | str) -> Constant:
        line = text.count("\n", 0, match.start(group)) + 1
        return Constant(float(match[group].replace("'", "")), f"{source}:{line}")

    named = re.finditer(rf"constexpr double (k\w+) = ({_NUMBER});", text)
    constants = {match[1]: constant(match, 2) for match in named}
    for expression in expressions:
        matches = list(re.finditer(_pattern(expression), text))
        if len(matches) != 1:
            raise ValueError(
                f"{source} has `{expression}` {len(matches)} times, expected once; "
                "bring bench/cost_models up to date with it"
            )
        constants |= {name: constant(matches[0], name) for name in matches[0].groupdict()}
    return constants


def _pattern(expression: str) -> str:
    spaced = r"\s+".join(map(re.escape, expression.split()))
    return re.sub(r"\\\{(\w+)\\\}", rf"(?P<\1>{_NUMBER})", spaced)
