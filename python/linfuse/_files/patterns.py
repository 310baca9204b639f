"""The regular expressions in a file that anyone may have written, in bounded time and memory."""

from __future__ import annotations

import itertools
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import regex

from linfuse._files.messages import cut, shown

if sys.version_info >= (3, 11):
    from re import _parser  # type: ignore[attr-defined]
else:
    import sre_parse as _parser

# Compiling can't be interrupted, so its input is limited: for one pattern, and for a file's.
_LONGEST_PATTERN = 1 << 15
_MOST_NODES = 1 << 15
_MOST_NODES_IN_A_FILE = 1 << 17
_NODES_A_GROUP = 16  # It keeps everything that it captures.
# A match takes memory for as long as it runs. An ordinary one is a thousand times shorter.
_SECONDS_A_MATCH = 0.02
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
        self._compiled: dict[str, tuple[regex.Pattern[str], str]] = {}

    def compile(self, field: str, text: str, template: str = "{}") -> Pattern:
        """`text` in `template`, with the meaning that `re` gives it. Errors name `field`."""
        subject, whole = f"{field} has {shown(text)}", template.format(text)
        if whole not in self._compiled:
            self._compiled[whole] = self.spend(subject, lambda _: self._compile(subject, whole))
        return Pattern(self, subject, *self._compiled[whole])

    def extend(self, seconds: float) -> None:
        self._seconds += seconds

    def spend(self, subject: str, work: Callable[[float], _Result]) -> _Result:
        """Call `work` with the seconds that it may take, again each time that it times out."""
        while (left := self._seconds + self._forgiven - self._spent) > 0:
            start = time.thread_time()
            try:
                result = work(min(left, _SECONDS_A_MATCH))
            except TimeoutError:
                continue  # `regex` counts the time of every thread
            finally:
                seconds = time.thread_time() - start
                self._spent += seconds
            self._forgiven = max(self._forgiven, seconds)
            return result
        raise ValueError(
            f"{subject}, and the file's regular expressions take more than their "
            f"{self._seconds:.1f} s; use fewer or simpler ones"
        )

    def _compile(self, subject: str, text: str) -> tuple[regex.Pattern[str], str]:
        too_large = f"{subject}, a regular expression that is too large"
        if len(text) > _LONGEST_PATTERN:
            raise ValueError(f"{too_large}: expected at most {_LONGEST_PATTERN:,} characters")
        try:
            parsed = _parser.parse(text)
            nodes = _unrolled_size(parsed)
            self._nodes += nodes
            if nodes > _MOST_NODES or self._nodes > _MOST_NODES_IN_A_FILE:
                raise ValueError(f"{too_large}, with its repeats and the file's other patterns")
            escaped = _EXTENSION.sub(lambda m: f"\\{m[0]}" if m["plain"] else m[0], text)
            compiled = regex.compile(escaped, regex.VERSION0, cache_pattern=False)
            return compiled, _required_text(parsed)
        except (re.error, regex.error) as error:
            reason = cut(str(error))
            raise ValueError(f"{subject}, which is not a regular expression: {reason}") from error
        except (OverflowError, RecursionError) as error:
            raise ValueError(f"{too_large}: {error}") from error
        finally:
            regex.purge()  # Cached or not, every pattern's text would be kept for good.


class Pattern:
    """Each method raises ValueError once the file's budget is spent."""

    def __init__(
        self, budget: PatternBudget, subject: str, compiled: regex.Pattern[str], required: str
    ) -> None:
        # A name that lacks this text can't match.
        self.required = required
        self._budget = budget
        self._subject = subject
        self._compiled = compiled

    def match(self, name: str) -> regex.Match[str] | None:
        return self._run(self._compiled.match, name)

    def fullmatch(self, name: str) -> regex.Match[str] | None:
        return self._run(self._compiled.fullmatch, name)

    def _run(self, method: Callable[..., _Result], name: str) -> _Result:
        # With the GIL given up, each match would wait for a turn behind the other threads.
        return self._budget.spend(
            self._subject, lambda seconds: method(name, concurrent=False, timeout=seconds)
        )


def _unrolled_size(node: Any) -> int:
    """`regex` copies the body of a repeat for each time that it must match, and once more."""
    if not isinstance(node, _parser.SubPattern | list | tuple):
        return 0
    operation = getattr(node[0], "name", None) if isinstance(node, tuple) and node else None
    if operation in _REPEATS:
        least, _, body = node[1]
        return 1 + (int(least) + 1) * max(1, _unrolled_size(body))
    own = _NODES_A_GROUP if operation == "SUBPATTERN" else isinstance(node, tuple)
    return own + sum(map(_unrolled_size, node))


def _required_text(parsed: Any) -> str:
    def letters(sequence: Any) -> Iterator[str]:
        for operation, value in sequence:
            if operation.name == "SUBPATTERN" and not value[1]:  # It turns on no flag.
                yield from letters(value[-1])
            else:
                yield chr(value) if operation.name == "LITERAL" else ""

    if parsed.state.flags & re.IGNORECASE:
        return ""
    runs = ("".join(run) for _, run in itertools.groupby(letters(parsed), bool))
    return max(runs, key=len, default="")
