"""Fits a model's constants to timings, and judges the tilings that they choose."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from cost_models.samples import Array, Call, Card, Columns, Model, Sample, Values

# A model only has to rank, so an error that all tilings of a call share counts for less.
_SHARED_ERROR_WEIGHT = 0.3
# Holds a constant that the timings say little about. Doubling it costs as much as 7% on one timing.
PULL = 0.1
_MOST_STEPS = 60
_DIFFERENCE = 1e-6
_TIE = 1e-9


class Dataset:
    """One model's samples."""

    def __init__(self, model: Model, card: Card, samples: Sequence[Sample]) -> None:
        self.model = model
        self.samples = samples
        self.columns = Columns(card, samples)
        self._us = np.array([sample.us for sample in samples])
        by_call: dict[Call, list[int]] = defaultdict(list)
        for index, sample in enumerate(samples):
            by_call[sample.call].append(index)
        self.calls = [np.array(members) for members in by_call.values()]
        numbers = {call: number for number, call in enumerate(by_call)}
        self._call_of = np.array([numbers[sample.call] for sample in samples])

    def misranked(self, values: Values) -> list[tuple[Sample, Sample]]:
        """Pairs of a kernel's tilings that the library ranked one way, and this model the other."""
        planned, samples = self.model.planned_us(self.columns, values), self.samples
        return [
            (samples[a], samples[b])
            for members in self.calls
            for a, b in itertools.permutations(members, 2)
            if samples[a].kernel == samples[b].kernel
            and samples[a].rank < samples[b].rank
            and planned[a] > planned[b] * (1 + _TIE)
        ]

    def errors(self, values: Values) -> Array:
        """Relative, after adding one best time for the launch, which the models leave out."""
        return np.abs(self._ratios(values) - 1)

    def regrets(self, values: Values) -> Array:
        """For each call, how much longer the model's choice took than the fastest tiling timed."""
        planned, us = self.model.planned_us(self.columns, values), self._us
        return np.array([us[m[planned[m].argmin()]] / us[m].min() - 1 for m in self.calls])

    def fit(self, start: Values, pull: float = PULL) -> dict[str, float]:
        """Works on the constants' logarithms, so each stays positive and all have one scale."""
        names = [name for name in start if name not in self.model.fixed]

        def values_at(logs: Array) -> dict[str, float]:
            factors = zip(names, np.exp(logs), strict=True)
            return {**start, **{name: start[name] * float(factor) for name, factor in factors}}

        def residuals(logs: Array) -> Array:
            errors = np.log(np.maximum(self._ratios(values_at(logs)), _TIE))
            shared = np.bincount(self._call_of, errors) / np.bincount(self._call_of)
            weighted = errors - (1 - _SHARED_ERROR_WEIGHT) * shared[self._call_of]
            return np.concatenate([weighted, pull * logs])

        return values_at(_least_squares(residuals, len(names)))

    def held_out_regrets(self, start: Values) -> Array | None:
        """Of each half of the layers, under constants that were fitted to the other half."""
        layers = sorted({(sample.call.k, sample.call.n) for sample in self.samples})
        if len(layers) < 2:
            return None
        first, second = (
            Dataset(
                self.model,
                self.columns.card,
                [s for s in self.samples if (s.call.k, s.call.n) in layers[half::2]],
            )
            for half in (0, 1)
        )
        return np.concatenate([first.regrets(second.fit(start)), second.regrets(first.fit(start))])

    def _ratios(self, values: Values) -> Array:
        modelled = self.model.call_us(self.columns, values)
        launch_us = float(np.average(self._us - modelled, weights=self._us**-2))
        return np.asarray((modelled + launch_us) / self._us)


def _least_squares(residuals: Callable[[Array], Array], size: int) -> Array:
    """Levenberg-Marquardt, from the origin."""
    point, damping, identity = np.zeros(size), 1.0, np.eye(size)
    current = residuals(point)
    for _ in range(_MOST_STEPS):
        moved = np.array([residuals(point + _DIFFERENCE * axis) for axis in identity])
        slopes = (moved - current) / _DIFFERENCE
        while True:
            step = np.linalg.solve(slopes @ slopes.T + damping * identity, -slopes @ current)
            step = step.clip(-1, 1)
            if not np.abs(step).max() >= 1e-5:
                return point
            trial = residuals(point + step)
            if trial @ trial < current @ current:
                break
            damping *= 4
        point, current, damping = point + step, trial, damping / 4
    return point
