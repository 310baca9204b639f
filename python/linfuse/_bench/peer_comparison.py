"""The recorded cases on a GPU, beside live baselines, the floor and the best recorded peer."""

from collections.abc import Sequence
from statistics import geometric_mean

import torch

from linfuse._bench.cases import BANDS, OPS, Case
from linfuse._bench.recorded import recorded_peers, targets
from linfuse._bench.report import Row, Tables, measurement_row
from linfuse._bench.workbench import Workbench

LEGEND = """\
unfused: the layer in plain PyTorch, with 16-bit weights. floor, best_peer: recorded on an H100.
raw, best_peer, must, goal: geometric means of time / floor over a band.
factor: cuBLAS's time in this run / its recorded time. adjusted = raw / factor."""


def cases() -> list[Case]:
    return sorted(recorded_peers(), key=lambda case: (case.layer.name, case.layer.k, case.tokens))


def is_recorded_card(device: torch.device) -> bool:
    """The PCIe and NVL versions have other clocks and memory."""
    return device.type == "cuda" and "H100 80GB HBM3" in torch.cuda.get_device_name(device)


def compare(bench: Workbench, chosen: Sequence[Case], kernel: str | None, unfused: bool) -> Tables:
    rows = {}
    for measurement in bench.measure_all(chosen, kernel):
        case, peers = measurement.case, recorded_peers()[measurement.case]
        rows[case] = measurement_row(
            measurement,
            floor_us=peers.floor_us,
            over_floor=measurement.timing.median_us / peers.floor_us,
            best_peer_us=peers.best_us,
            best_peer_name=peers.best_name,
            untuned_vllm_us=peers.untuned_vllm_us,
            cublas_us=bench.base_product_us(case),
            unfused_us=bench.unfused_us(case) if unfused else None,
        )
    return {
        "cases": sorted(rows.values(), key=lambda row: list(OPS).index(row["op"])),
        "bands": summarize(rows, judge=is_recorded_card(bench.device) and not bench.between),
    }


def summarize(rows: dict[Case, Row], judge: bool) -> list[Row]:
    """One row for each op and band that has both a target and measurements."""
    summary = []
    for op, band in ((op, band) for op in OPS for band in BANDS if (op, band) in targets()):
        whole = {c: p for c, p in recorded_peers().items() if (c.op.name, c.band) == (op, band)}
        pairs = [(rows[case], peers) for case, peers in whole.items() if case in rows]
        if not pairs:
            continue
        raw = geometric_mean(row["us"] / peers.floor_us for row, peers in pairs)
        factor = geometric_mean(
            row["cublas_us"] / peers.cublas_us for row, peers in pairs if peers.cublas_us
        )
        best = [peers.best_us / peers.floor_us for _, peers in pairs if peers.best_us]
        adjusted, target = raw / factor, targets()[op, band]
        verdict = (
            "goal" if adjusted <= target.goal else "met" if adjusted <= target.must else "MISSED"
        )
        summary.append(
            {
                "op": op,
                "band": band,
                "cases": f"{len(pairs)}/{len(whole)}",
                "raw": raw,
                "factor": factor,
                "adjusted": adjusted,
                "best_peer": geometric_mean(best) if best else None,
                "must": target.must,
                "goal": target.goal,
                "verdict": (verdict if len(pairs) == len(whole) else "partial") if judge else None,
            }
        )
    return summary
