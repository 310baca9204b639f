"""The regular expressions in a file that anyone may have written, in bounded time and memory."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

import regex

from linfuse.model.messages import cut, shown

if sys.version_info >= (3, 11):
    from re import _parser  # type: ignore[attr-defined]
else:
    import sre_parse as _parser

# Compiling can't be interrupted, so its input is limited: for one pattern, and for a file's.
_LONGEST_PATTERN = 1 << 15
_MOST_NODES = 1 << 15
_MOST_NODES_IN_A_FILE = 1 << 17
_MOST_GROUPS = 1000
_REPEATS = ("MAX_REPEAT", "MIN_REPEAT", "POSSESSIVE_REPEAT")
# To `re` these are plain characters. To `regex` they may open a fuzzy match or a POSIX class.
_EXTENSION = re.compile(r"\\N\{|\\.|(?P<plain>\{(?![0-9]*,?[0-9]*\})|(?<=\[):)", re.DOTALL)

_Result = TypeVar("_Result")


class PatternBudget:
    """Compiles the patterns of one file, which share `seconds` for compiling and matching.

    They are seconds of the calling thread's CPU time, so a busy machine doesn't use them up.
    """

    def __init__(self, seconds: float = 0.4) -> None:
        self._seconds = seconds
        self._spent = 0.0
        # The longest piece of work is free: it may have hosted a collection of the whole heap.
        self._forgiven = 0.0
        self._nodes = 0
        self._compiled: dict[str, regex.Pattern[str]] = {}

    def compile(self, field: str, text: str, template: str = "{}") -> Pattern:
        """`text` in `template`, with the meaning that `re` gives it. Errors name `field`."""
        subject, whole = f"{field} has {shown(text)}", template.format(text)
        if whole not in self._compiled:
            self._compiled[whole] = self.spend(subject, lambda _: self._compile(subject, whole))
        return Pattern(self, subject, self._compiled[whole])

    def extend(self, seconds: float) -> None:
        self._seconds += seconds

    def spend(self, subject: str, work: Callable[[float], _Result]) -> _Result:
        """Call `work` with the seconds that are left."""
        while (left := self._seconds + self._forgiven - self._spent) > 0:
            start = time.thread_time()
            try:
                result = work(left)
            except TimeoutError:
                continue  # `regex` counts the time of every thread, so some may be left
            finally:
                seconds = time.thread_time() - start
                self._spent += seconds
            self._forgiven = max(self._forgiven, seconds)
            return result
        raise ValueError(
            f"{subject}, and the file's regular expressions take more than their "
            f"{self._seconds:.1f} s; use fewer or simpler ones"
        )

    def _compile(self, subject: str, text: str) -> regex.Pattern[str]:
        too_large = f"{subject}, a regular expression that is too large"
        if len(text) > _LONGEST_PATTERN:
            raise ValueError(f"{too_large}: expected at most {_LONGEST_PATTERN:,} characters")
        try:
            parsed = _parser.parse(text)
            if parsed.state.groups > _MOST_GROUPS + 1:
                raise ValueError(f"{too_large}: expected at most {_MOST_GROUPS:,} groups")
            nodes = _unrolled_size(parsed)
            self._nodes += nodes
            if nodes > _MOST_NODES or self._nodes > _MOST_NODES_IN_A_FILE:
                raise ValueError(f"{too_large}, with its repeats and the file's other patterns")
            escaped = _EXTENSION.sub(lambda m: f"\\{m[0]}" if m["plain"] else m[0], text)
            return regex.compile(escaped, regex.VERSION0, cache_pattern=False)
        except (re.error, regex.error) as error:
            reason = cut(str(error))
            raise ValueError(f"{subject}, which is not a regular expression: {reason}") from error
        except (OverflowError, RecursionError) as error:
            raise ValueError(f"{too_large}: {error}") from error
        finally:
            regex.purge()  # Cached or not, every pattern's text would be kept for good.


class Pattern:
    """Each method raises ValueError once the file's budget is spent."""

    def __init__(self, budget: PatternBudget, subject: str, compiled: regex.Pattern[str]) -> None:
        self._budget = budget
        self._subject = subject
        self._compiled = compiled

    def match(self, name: str) -> regex.Match[str] | None:
        return self._budget.spend(self._subject, lambda s: self._compiled.match(name, timeout=s))

    def fullmatch(self, name: str) -> regex.Match[str] | None:
        compiled = self._compiled
        return self._budget.spend(self._subject, lambda s: compiled.fullmatch(name, timeout=s))


def _unrolled_size(node: Any) -> int:
    """`regex` copies the body of a repeat for each time that it must match, and once more."""
    if not isinstance(node, _parser.SubPattern | list | tuple):
        return 0
    if isinstance(node, tuple) and node and getattr(node[0], "name", None) in _REPEATS:
        least, _, body = node[1]
        return 1 + (int(least) + 1) * max(1, _unrolled_size(body))
    return isinstance(node, tuple) + sum(map(_unrolled_size, node))
