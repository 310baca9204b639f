"""A file's regular expressions mean what they do to `re`, and share one budget."""

import itertools
import re
from types import SimpleNamespace

import pytest

from linfuse._files import patterns
from linfuse._files.patterns import PatternBudget

NAMES = [
    "model.layers.10.self_attn.q_proj",
    "model.layers.3.mlp.experts.7.up_proj",
    "model.language_model.layers.0.mlp.up_proj",
    "model.layers.{i}",
    "a]",
    "lm_head",
]


@pytest.mark.filterwarnings("ignore:Possible nested set")
@pytest.mark.parametrize(
    "text",
    [
        r".*\.(q|up)_proj",
        r"^(model\.language_model(?=\.).*\.(q_proj|up_proj))$",
        r"\bmodel\.layers\.[\d]{1,}(?!.*\.experts\.\d)\..*?(?:attn|mlp).*?\.\w+",
        r".*(?<!mlp)\.[a-z]{,2}_proj",
        r"(?i)LM_HEAD",
        r"(?i:LM_HEA)d",
        r"(?x) model \. layers \. \d{2} .* # the later ones",
        r"model\N{FULL STOP}layers",
        r"model.layers.{i}",
        r"(?:lm_hexd){e<=1}",
        r"[[:alpha:]]+",
        r"[:a]\]",
    ],
)
def test_the_results_are_those_of_re(text):
    ours, theirs = PatternBudget().compile("field", text), re.compile(text)
    for name, method in itertools.product(NAMES, ("match", "fullmatch")):
        found, expected = getattr(ours, method)(name), getattr(theirs, method)(name)
        assert (found and found.span()) == (expected and expected.span()), (name, method)
        assert ours.required in name or not expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(", "not a regular expression"),
        (r"\p{L}", "not a regular expression"),
        ("a{1000000000}", "too large"),
        ("(" * 40 + "a" + ")+" * 40, "too large"),
        ("((a{99}){99}){99}", "too large"),
        ("()" * 5000, "too large"),
        ("a" * 100_000, "too large"),
    ],
    ids=lambda value: value[:20],
)
def test_a_pattern_that_is_refused_before_it_is_compiled(text, message):
    with pytest.raises(ValueError, match=f"^field has .{{1,110}}, .*{message}"):
        PatternBudget().compile("field", text)


def test_a_match_that_would_not_end():
    budget = PatternBudget(0.05)
    endless, plain = (budget.compile("field", text) for text in ("(.|.|..)*[XY]", "lm_head"))
    for pattern in endless, plain:
        with pytest.raises(ValueError, match="take more than their"):
            pattern.fullmatch(NAMES[0])


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(patterns, "time", SimpleNamespace(thread_time=lambda: clock.now))
    return clock


def test_small_costs_add_up_and_one_long_pause_is_free(clock):
    def taking(seconds):
        clock.now += seconds

    budget = PatternBudget(1)
    budget.spend("field", lambda _: taking(60))
    for _ in range(4):
        budget.spend("field", lambda _: taking(0.25))
    with pytest.raises(ValueError, match="take more than their"):
        budget.spend("field", lambda _: taking(0))


def test_a_timeout_that_other_threads_caused_is_not_a_refusal(clock):
    attempts = []

    def interrupted_twice(seconds):
        attempts.append(seconds)
        clock.now += 0.25
        if len(attempts) < 3:
            raise TimeoutError
        return "done"

    assert PatternBudget(1).spend("field", interrupted_twice) == "done"
    assert len(attempts) == 3
