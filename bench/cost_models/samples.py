"""Timed tilings: as they are saved, and as arrays for the models."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Values = Mapping[str, float]

RANK = 16


@dataclass(frozen=True)
class Call:
    """In bf16. 4-bit weights have groups of 128, and 8-bit ones a scale for each row."""

    bits: int
    k: int
    n: int
    gated: bool
    tokens: int
    slices: int
    """0 without adapters."""
    adapters: int
    """How many the tokens use, of a full pool of adapters of rank RANK."""


@dataclass(frozen=True)
class Sample:
    call: Call
    kernel: str
    rank: int
    """Its place among the kernel's tilings by the library's model. The planner takes 1."""
    tiling: str
    """As `explain` gives it."""
    us: float


@dataclass(frozen=True)
class Card:
    name: str
    processors: int
    shared_bytes: int
    """The most that a block may have."""


@dataclass(frozen=True)
class Timings:
    card: Card
    constants: dict[str, dict[str, float]]
    """By model: what the sources held when the library ranked the tilings."""
    samples: list[Sample]

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Timings":
        try:
            saved = json.loads(path.read_text())
            samples = [Sample(**s | {"call": Call(**s["call"])}) for s in saved["samples"]]
            return cls(Card(**saved["card"]), saved["constants"], samples)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} does not hold this script's timings: {error!r}") from None


class Columns:
    """An array for each field of some samples' calls and tilings."""

    def __init__(self, card: Card, samples: Sequence[Sample]) -> None:
        def of_call(name: str) -> Array:
            return np.array([getattr(sample.call, name) for sample in samples], dtype=float)

        def of_tiling(name: str) -> Array:
            return np.array([tiling[name] for tiling in tilings], dtype=float)

        tilings = [dict(field.split("=") for field in s.tiling.split()) for s in samples]
        self.card = card
        self.bits, self.k, self.n, self.tokens = map(of_call, ("bits", "k", "n", "tokens"))
        self.gated, self.slices, self.adapters = map(of_call, ("gated", "slices", "adapters"))
        self.tile_tokens, self.tile_rows = map(of_tiling, ("tile_tokens", "tile_rows"))
        self.k_splits, self.workers, self.stages = map(of_tiling, ("k_splits", "workers", "stages"))
        self.multicast = np.array(["multicast" in tiling for tiling in tilings])
        self.shrink = np.array([tiling.get("shrink", "before") for tiling in tilings])
        self.steps: Array = 16 / self.bits
        self.weight_row_bytes: Array = self.k * self.bits / 8


@dataclass(frozen=True)
class Model:
    name: str
    kernels: tuple[str, ...]
    source: str
    expressions: tuple[str, ...]
    """Those of the source with constants that have no name. See `read_constants`."""
    fixed: tuple[str, ...]
    """Constants that are not fitted."""
    call_us: Callable[[Columns, Values], Array]
    """For the adapters that each call really used."""
    planned_us: Callable[[Columns, Values], Array]
    """The planner's figure, which knows nothing of the ids."""


def ceil_div(dividend: Array | float, divisor: Array | float) -> Array:
    return np.asarray(np.ceil(dividend / divisor))


def round_up(value: Array, step: Array | float) -> Array:
    return ceil_div(value, step) * step
