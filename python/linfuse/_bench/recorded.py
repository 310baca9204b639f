"""Other libraries' times and linfuse's targets, both for an H100 80GB HBM3."""

import csv
import functools
from dataclasses import dataclass, replace
from pathlib import Path

from linfuse._bench.cases import FOUR_BIT_FLOATS, LLAMA_3_8B, OPS, Case, Layer

# The ops that take the cases of a recorded one. Where only our own call differs, they take its
# peers too.
_SAME_PEERS = ("layer_w8a16_between", "layer_w8a16_invariant")
_SAME_CASES = {
    "layer_w8a16": (*_SAME_PEERS, "layer_w4a16", "layer_w8a8", "layer_w8a8block"),
    "w4a16": FOUR_BIT_FLOATS,
}


@dataclass(frozen=True)
class Peers:
    floor_us: float
    best_us: float | None
    best_name: str | None
    untuned_vllm_us: float | None
    cublas_us: float | None
    """The bf16 base product alone, on the card that made the recording."""


@dataclass(frozen=True)
class Target:
    """Geometric means of time / floor over a band."""

    must: float
    goal: float


@functools.cache
def recorded_peers() -> dict[Case, Peers]:
    recorded = {
        _case(row): Peers(
            float(row["floor_us"]),
            float(row["best_us"]),
            row["best_peer"],
            _optional(row["vllm_default_us"]),
            _optional(row["cublas_bf16_us"]),
        )
        for row in _rows("h100_peers.csv")
    }
    for case, peers in list(recorded.items()):
        for name in _SAME_CASES.get(case.op.name, ()):
            other = replace(case, op=OPS[name])
            if (name, other.band) in targets():
                alone = Peers(other.floor_us, None, None, None, peers.cublas_us)
                recorded[other] = peers if name in _SAME_PEERS else alone
    return recorded


@functools.cache
def targets() -> dict[tuple[str, str], Target]:
    """By op and band."""
    return {
        (row["op"], row["band"]): Target(float(row["must"]), float(row["goal"]))
        for row in _rows("h100_targets.csv")
    }


def _rows(name: str) -> list[dict[str, str]]:
    with (Path(__file__).parent / "data" / name).open(newline="") as file:
        return list(csv.DictReader(file))


def _case(row: dict[str, str]) -> Case:
    layer = LLAMA_3_8B.get(row["layer"]) or Layer(row["layer"], int(row["k"]), (int(row["n"]),))
    return Case(OPS[row["op"]], layer, int(row["tokens"]), int(row["adapters"]), int(row["rank"]))


def _optional(text: str) -> float | None:
    return float(text) if text else None
