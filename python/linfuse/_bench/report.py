"""Results as rows of named values, which print as a table and save as JSON."""

from collections.abc import Sequence
from typing import Any

from linfuse._bench.cases import Case
from linfuse._bench.workbench import Measurement

Row = dict[str, Any]
Tables = dict[str, list[Row]]

_ONLY_IN_JSON = {"dtype", "k", "n", "lowest_us", "highest_us", "best_peer_name", "untuned_vllm_us"}


def case_row(case: Case) -> Row:
    return {
        "op": case.op.name,
        "dtype": str(case.op.dtype).removeprefix("torch."),
        "layer": case.layer.name,
        "k": case.layer.k,
        "n": case.layer.n,
        "tokens": case.tokens,
        "adapters": case.adapters,
        "rank": case.rank,
    }


def measurement_row(measurement: Measurement, **figures: Any) -> Row:
    timing = measurement.timing
    return {
        **case_row(measurement.case),
        "us": timing.median_us,
        "lowest_us": timing.lowest_us,
        "highest_us": timing.highest_us,
        **figures,
        "kernel": measurement.kernel,
        "tiling": measurement.tiling,
    }


def format_table(rows: Sequence[Row]) -> str:
    """Leaves out the columns that are empty in every row."""
    columns = []
    for name in rows[0]:
        values = [row[name] for row in rows]
        if name in _ONLY_IN_JSON or all(value in (None, "") for value in values):
            continue
        cells = [name, *map(_cell, values)]
        width = max(map(len, cells))
        align = str.ljust if any(isinstance(value, str) for value in values) else str.rjust
        columns.append([align(cell, width) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def _cell(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.2f}" if isinstance(value, float) else str(value)
