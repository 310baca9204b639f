"""Token counts on other models' layers, in search of cliffs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from linfuse._bench.cases import Case, decoder_layers
from linfuse._bench.report import Row, Tables, measurement_row
from linfuse._bench.workbench import Workbench

LAYERS = {
    **decoder_layers(3584, 512, 18944, "qwen2.5-7b."),
    **decoder_layers(2048, 512, 8192, "llama-3.2-1b."),
}
_EDGES = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048)
TOKENS = tuple(sorted({1, *_EDGES, *(edge + 1 for edge in _EDGES), 4095, 4096}))

SLOWER_THAN_MORE = 1.15
COST_OF_ONE_MORE = 1.25

LEGEND = f"""\
A cliff is a call that takes over {SLOWER_THAN_MORE} times as long as one with more tokens, or over
{COST_OF_ONE_MORE} times as long as one with a token less. over_floor is against an H100's floor."""


def find_cliffs(times_us: Mapping[int, float]) -> list[Row]:
    """`times_us` is by token count. Each slow count is shown beside the one that shows it up."""
    pairs = []
    for tokens, us in sorted(times_us.items()):
        if tokens - 1 in times_us and us > COST_OF_ONE_MORE * times_us[tokens - 1]:
            pairs.append((tokens, tokens - 1))
        more = [count for count in times_us if count > tokens]
        fastest = min(more, key=times_us.__getitem__, default=tokens)
        if us > SLOWER_THAN_MORE * times_us[fastest]:
            pairs.append((tokens, fastest))
    return [
        {
            "tokens": tokens,
            "us": times_us[tokens],
            "other_tokens": other,
            "other_us": times_us[other],
            "ratio": times_us[tokens] / times_us[other],
        }
        for tokens, other in pairs
    ]


def run(bench: Workbench, chosen: Sequence[Case], kernel: str | None) -> Tables:
    rows = []
    curves: dict[tuple[str, str], dict[int, float]] = defaultdict(dict)
    for measurement in bench.measure_all(chosen, kernel):
        case, us = measurement.case, measurement.timing.median_us
        curves[case.op.name, case.layer.name][case.tokens] = us
        over_floor = us / case.floor_us if bench.device.type == "cuda" else None
        rows.append(measurement_row(measurement, over_floor=over_floor))
    cliffs = [
        {"op": op, "layer": layer, **cliff}
        for (op, layer), times_us in curves.items()
        for cliff in find_cliffs(times_us)
    ]
    return {"cases": rows, "cliffs": cliffs}
