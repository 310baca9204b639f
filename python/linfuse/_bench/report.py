"""Results as rows of named values, which print as a table and save as JSON."""

from typing import Any

from linfuse._bench.cases import Case
from linfuse._bench.workbench import Measurement

Row = dict[str, Any]
Tables = dict[str, list[Row]]

ONLY_IN_JSON = {"dtype", "k", "n", "lowest_us", "highest_us", "best_peer_name", "untuned_vllm_us"}
# The CPU's table has more baselines. It shows ratios under short headings, to fit 100 columns.
_NOT_PRINTED_FOR_THE_CPU = {"adapters", "rank", "fp32_linear_us", "int8pack_us", "tiling"}
_HEADINGS = {"vs_fp32_linear": "vs_fp32", "vs_int8pack": "vs_int8"}


def printed_row(row: Row) -> Row:
    hidden = ONLY_IN_JSON | (_NOT_PRINTED_FOR_THE_CPU if "fp32_linear_us" in row else set())
    return {_HEADINGS.get(name, name): value for name, value in row.items() if name not in hidden}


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
