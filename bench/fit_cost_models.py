"""Time the GPU kernels' candidate tilings, and fit the constants of the models that rank them.

It prints the new constants beside the current ones, and changes no source. The exit status is 1 if
a result is wrong, or if the script's copy of a model ranks tilings otherwise than the library does.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from cost_models import measuring, sm90, stream
from cost_models.constants import read_constants
from cost_models.fitting import Dataset
from cost_models.samples import Array, Model, Timings

from linfuse._bench.workbench import Workbench
from linfuse._bench.workload import WrongResult
from linfuse._cli.table import format_table

MODELS = (stream.MODEL, sm90.MODEL)

LEGEND = """\
error: of the modelled time, over all timings. regret: how much longer the chosen tiling takes than
the fastest one timed, over all calls. held out: on layers that the fit did not see."""


def current_values(model: Model) -> dict[str, float]:
    return {name: c.value for name, c in read_constants(model.source, model.expressions).items()}


def measure(path: Path, short: bool) -> Timings:
    """Saves what it has timed even if it is stopped."""
    if path.exists() or not path.parent.is_dir():
        raise ValueError(f"TIMINGS is {path}, expected a new file in an existing folder")
    constants = {model.name: current_values(model) for model in MODELS}
    timings = Timings(measuring.current_card(), constants, [])
    cases = measuring.short_grid() if short else measuring.full_grid()
    ranks = measuring.SHORT_RANKS if short else measuring.FULL_RANKS
    kernels = [kernel for model in MODELS for kernel in model.kernels]
    try:
        for sample in measuring.measure(Workbench("cuda"), cases, kernels, ranks):
            timings.samples.append(sample)
    finally:
        if timings.samples:
            timings.save(path)
    return timings


def check_copy(data: Dataset, timings: Timings) -> None:
    model = data.model
    values = timings.constants[model.name]
    if changed := values.keys() ^ current_values(model).keys():
        raise ValueError(f"{model.source} has gained or lost {sorted(changed)}; time it again")
    if pairs := data.misranked(values):
        first, second = pairs[0]
        raise ValueError(
            f"bench/cost_models/{model.name}.py and the library rank {len(pairs)} pairs of tilings "
            f"differently: for {first.call}, {first.kernel} prefers `{first.tiling}` to "
            f"`{second.tiling}`. Rebuild it, or bring the copy up to date with {model.source}"
        )


def report(data: Dataset) -> None:
    model = data.model
    constants, current = read_constants(model.source, model.expressions), current_values(model)
    # Judged as they are printed.
    fitted = {name: float(f"{value:.4g}") for name, value in data.fit(current).items()}
    rows = [
        {
            "constant": name,
            "current": f"{constant.value:g}",
            "fitted": "fixed" if name in model.fixed else f"{fitted[name]:g}",
            "place": constant.place,
        }
        for name, constant in constants.items()
    ]
    scores = [
        _score("current", data.errors(current), data.regrets(current)),
        _score("fitted", data.errors(fitted), data.regrets(fitted)),
    ]
    if (held_out := data.held_out_regrets(current)) is not None:
        scores.append(_score("fitted, held out", None, held_out))
    print(f"\n{model.name}: {len(data.samples)} timings of {len(data.calls)} calls")
    print(format_table(rows), format_table(scores), sep="\n\n")


def _score(constants: str, errors: Array | None, regrets: Array) -> dict[str, object]:
    return {
        "constants": constants,
        "mean_error_%": None if errors is None else 100 * errors.mean(),
        "mean_regret_%": 100 * regrets.mean(),
        "worst_regret_%": 100 * regrets.max(),
    }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", type=Path, metavar="TIMINGS", help="a JSON file to write")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--short", action="store_true", help="two layers: a check, too few to fit")
    mode.add_argument("--refit", action="store_true", help="read TIMINGS instead; needs no GPU")
    args = parser.parse_args(arguments)
    try:
        timings = Timings.load(args.timings) if args.refit else measure(args.timings, args.short)
        print(timings.card.name)
        for model in MODELS:
            if samples := [s for s in timings.samples if s.kernel in model.kernels]:
                data = Dataset(model, timings.card, samples)
                check_copy(data, timings)
                report(data)
    except (OSError, ValueError, WrongResult) as error:
        sys.exit(f"fit_cost_models: {error}")
    print(f"\n{LEGEND}")


if __name__ == "__main__":
    main()
