import argparse
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers import LlamaConfig

import linfuse
from linfuse._bench import charts, peer_comparison, sweep
from linfuse._bench import workload as workload_module
from linfuse._bench.cases import OPS, ROUTINGS, Case, Layer, decoder_layers
from linfuse._bench.model_layers import layers_of
from linfuse._bench.operands import MOST_COPIES
from linfuse._bench.recorded import recorded_peers
from linfuse._bench.timing import Timing, time_spaced
from linfuse._bench.workbench import Measurement, Workbench
from linfuse._bench.workload import Rotation, WrongResult
from linfuse._cli import bench as command

TINY_LAYERS = decoder_layers(64, 16, 96)
TINY_CPU = "--device cpu --shape 64x64 --cold-mib 1"


@pytest.fixture
def run_bench(tmp_path):
    def run(arguments):
        parser = argparse.ArgumentParser()
        command.add_arguments(parser)
        path = tmp_path / "results.json"
        status = command.run(parser.parse_args([*arguments.split(), "--json", str(path)]))
        return status, json.loads(path.read_text())

    return run


def tiny_case(op, layer, tokens=13, routing=None):
    adapters = (4, 8, routing) if OPS[op].adapted else ()
    return Case(OPS[op], TINY_LAYERS[layer], tokens, *adapters)


def test_the_cpu_comparison_prints_and_saves_each_case(run_bench, capsys):
    status, results = run_bench(f"{TINY_CPU} --tokens 1 9 --op w8a32 layer_fp32")
    assert status == 0
    cases = [(row["op"], row["tokens"]) for row in results["cases"]]
    assert cases == [("w8a32", 1), ("w8a32", 9), ("layer_fp32", 1), ("layer_fp32", 9)]
    for row in results["cases"]:
        assert 0 < row["lowest_us"] <= row["us"] <= row["highest_us"]
        assert row["vs_fp32_linear"] == pytest.approx(row["fp32_linear_us"] / row["us"])
        assert row["int8pack_us" if row["op"] == "w8a32" else "unfused_us"] > 0
    assert capsys.readouterr().out.count(" 64x64 ") == 4


def test_own_shapes_are_timed_and_drawn(run_bench, device, tmp_path):
    chart = tmp_path / "chart.svg"
    status, results = run_bench(
        f"--device {device} --cold-mib 1 --shape 100x70 96x64+16+16 --tokens 1 40 "
        f"--op layer_w8a16 --routing continuous --chart {chart}"
    )
    assert status == 0
    shapes = [(row["k"], row["n"], row["tokens"]) for row in results["cases"]]
    assert shapes == [(100, 70, 1), (100, 70, 40), (96, 96, 1), (96, 96, 40)]
    assert "layer_w8a16, 96x64+16+16" in chart.read_text()
    for axes, first in zip(charts.time_curves(results["cases"]).axes, (0, 2), strict=True):
        times = [row["us"] for row in results["cases"][first : first + 2]]
        assert axes.lines[0].get_xydata().tolist() == [[1, times[0]], [40, times[1]]]


def test_every_op_has_a_panel_and_all_share_one_scale():
    narrow = [op for op in OPS.values() if op.dtype != torch.float32]
    names = {*OPS, *(op.in_type(torch.float16).name for op in narrow)}
    rows = [{"op": op, "layer": "o", "tokens": 1, "us": 2.0**i} for i, op in enumerate(names)]
    panels = charts.time_curves(rows).axes
    [(lowest, highest)] = {axes.get_ylim() for axes in panels}
    assert len(panels) == len(names)
    assert lowest < rows[0]["us"] < rows[-1]["us"] < highest


def test_each_band_is_drawn_beside_its_best_peer():
    rows = [
        {"op": "lora", "band": "prefill", "raw": 1.5, "best_peer": 2.0},
        {"op": "w8a16", "band": "decode", "raw": 1.25, "best_peer": 1.125},
    ]
    bars = [[bar.get_width() for bar in axes.patches] for axes in charts.band_bars(rows).axes]
    assert bars == [[1.25, 1.125], [1.5, 2.0]]


def test_a_models_layers_come_from_its_config(run_bench, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 8}
    LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2).save_pretrained(tmp_path)
    assert layers_of(str(tmp_path)) == [
        Layer("qkv", 64, (32, 16, 16)),
        Layer("o", 32, (64,)),
        Layer("gate_up", 64, (96, 96), has_gate=True),
        Layer("down", 96, (64,)),
    ]
    _, results = run_bench(f"--device cpu --cold-mib 1 --model {tmp_path} --op w8a32 --tokens 2")
    assert [row["layer"] for row in results["cases"]] == ["qkv", "o", "gate_up", "down"]


@pytest.mark.parametrize("shape", ["64", "64x", "64x0", "64x8+", "8x8x8", "999999x999999"])
def test_a_bad_shape_is_refused(run_bench, shape, capsys):
    with pytest.raises(SystemExit):
        run_bench(f"--shape {shape}")
    assert "argument --shape" in capsys.readouterr().err


def test_a_chart_of_an_unknown_kind_is_refused_before_timing(run_bench, tmp_path):
    with pytest.raises(ValueError, match="expected a name ending in"):
        run_bench(f"{TINY_CPU} --chart {tmp_path}/chart.txt")
    assert not list(tmp_path.iterdir())


def test_a_forced_kernel_is_the_one_timed(run_bench):
    _, results = run_bench(
        f"{TINY_CPU} --tokens 2 --op layer_fp32 --kernel cpu_reference --no-unfused"
    )
    assert [(row["kernel"], row["unfused_us"]) for row in results["cases"]] == [
        ("cpu_reference", None)
    ]


def test_a_wrong_result_is_reported_and_not_timed(run_bench, monkeypatch, capsys):
    def off_in_one_place(*arguments, **options):
        y = linfuse.linear(*arguments, **options)
        y[1, 63] += 0.01
        return y

    monkeypatch.setattr(workload_module, "linear", off_in_one_place)
    status, results = run_bench(f"{TINY_CPU} --tokens 2 --op w8a32")
    assert (status, results["cases"]) == (1, [])
    assert "1 of 128 elements are wrong; [1, 63]" in capsys.readouterr().out


def test_filters_that_leave_nothing_are_refused(run_bench):
    with pytest.raises(ValueError, match="no case passes the filters"):
        run_bench(f"{TINY_CPU} --band prefill")


def test_a_folder_given_for_the_results_is_refused_before_timing(run_bench, tmp_path):
    (tmp_path / "results.json").mkdir()
    with pytest.raises(ValueError, match="expected a file in an existing folder"):
        run_bench(TINY_CPU)


def test_the_sweep_runs_on_another_models_layer(run_bench):
    status, results = run_bench(
        "--device cpu --cold-mib 1 --sweep --layer llama-3.2-1b.o --tokens 1 2"
    )
    assert (status, [row["tokens"] for row in results["cases"]]) == (0, [1, 2])
    times = {row["tokens"]: row["us"] for row in results["cases"]}
    assert len(results["cliffs"]) == len(sweep.find_cliffs(times))


def test_the_gpu_comparison(run_bench, gpu):
    status, results = run_bench(f"--device {gpu} --layer o --tokens 16 --op layer_w8a16 lora")
    assert (status, len(results["cases"])) == (0, 4)
    assert [(row["op"], row["cases"]) for row in results["bands"]] == [
        ("layer_w8a16", "2/24"),
        ("lora", "2/25"),
    ]


def test_between_is_refused_on_the_cpu(run_bench):
    with pytest.raises(ValueError, match="--between is for a GPU, but the device is cpu"):
        run_bench(f"{TINY_CPU} --between")


def test_a_spacer_goes_before_each_call_and_its_time_is_taken_off():
    timed, times = [], iter([Timing(1.5, 1, 9), Timing(10, 8, 13)])

    def stand_in(rotation, large):
        timed.append((rotation.copies, large, [rotation.call(index) for index in range(3)]))
        return next(times)

    spacers = []
    spacer = Rotation(spacers.append, copies=200)
    rotation = Rotation(lambda index: (index, len(spacers)), copies=7)
    assert time_spaced(stand_in, rotation, spacer, True) == Timing(8.5, 6.5, 11.5)
    assert timed[1] == (7, True, [(0, 4), (1, 5), (2, 6)])


@pytest.mark.parametrize(("between", "verdict"), [(False, "goal"), (True, None)])
def test_only_calls_that_ran_back_to_back_are_judged(between, verdict, monkeypatch):
    monkeypatch.setattr(peer_comparison, "is_recorded_card", lambda device: True)
    peers = {c: p for c, p in recorded_peers().items() if (c.op.name, c.band) == ("lora", "decode")}
    bench = SimpleNamespace(
        device=None,
        between=between,
        measure_all=lambda cases, kernel: (
            Measurement(case, "", "", Timing.of([case.floor_us])) for case in cases
        ),
        base_product_us=lambda case: peers[case].cublas_us,
    )
    [band] = peer_comparison.compare(bench, list(peers), None, unfused=False)["bands"]
    assert band["verdict"] == verdict


def test_the_gpu_comparison_with_a_kernel_between_calls(run_bench, gpu, capsys):
    status, results = run_bench(f"--device {gpu} --layer o --tokens 16 --op layer_w8a16 --between")
    assert (status, results["between"], len(results["cases"])) == (0, True, 2)
    assert all(row["cublas_us"] and row["unfused_us"] for row in results["cases"])
    assert [row["verdict"] for row in results["bands"]] == [None]
    assert "back to back" in capsys.readouterr().out


def test_dtype_changes_the_type_and_the_names_that_state_it(run_bench, device, monkeypatch):
    seen = set()

    def noting_linear(x, w, **options):
        seen.add(x.dtype)
        return linfuse.linear(x, w, **options)

    monkeypatch.setattr(workload_module, "linear", noting_linear)
    status, results = run_bench(
        f"--device {device} --shape 64x64 --cold-mib 1 --tokens 2 --dtype float16 "
        "--op w4a16 layer_bf16 dense_bf16 dense_fp16"
    )
    assert (status, seen) == (0, {torch.float16})
    assert [row["op"] for row in results["cases"]] == ["w4a16", "layer_fp16", "dense_fp16"]
    assert {row["dtype"] for row in results["cases"]} == {"float16"}


def test_dtype_leaves_out_the_default_fp32_ops_and_refuses_named_ones(run_bench):
    _, results = run_bench(f"{TINY_CPU} --tokens 2 --dtype fp16")
    assert [row["op"] for row in results["cases"]] == ["w8a16", "w4a16", "w8a8", "dense_fp16"]
    with pytest.raises(ValueError, match="--op has w8a32, which is fp32"):
        run_bench(f"{TINY_CPU} --dtype fp16 --op w8a16 w8a32")


@pytest.mark.parametrize("option", ["--dtype fp16", "--routing runs"])
def test_the_recorded_cases_cannot_be_changed(run_bench, option, monkeypatch):
    monkeypatch.setattr(command._native, "resolve_device", lambda *_: torch.device("cuda"))
    with pytest.raises(ValueError, match="needs --sweep, --shape or --model on a GPU"):
        run_bench(option)


@pytest.mark.parametrize("op", [op for op in OPS if OPS[op].dtype == torch.bfloat16])
def test_every_bf16_op_is_right_in_fp16(device, op):
    case = replace(tiny_case(op, "gate_up"), op=OPS[op].in_type(torch.float16))
    workload = Workbench(device, cold_bytes=2**16).workload(case)
    result = workload.fused().call(0)
    workload.check(result)
    assert result.dtype == torch.float16


def test_a_kernel_that_refuses_a_case_skips_it(gpu):
    bench, case = Workbench(gpu, cold_bytes=2**16), tiny_case("w8a16", "o")
    assert list(bench.measure_all([case], "cpu_reference")) == []
    assert "runs on the CPU" in bench.refusals[case]


@pytest.mark.parametrize("op", OPS)
def test_the_check_passes_linfuse_and_rejects_a_nan_or_one_wrong_element(device, op):
    workload = Workbench(device, cold_bytes=2**16).workload(tiny_case(op, "gate_up"))
    result = workload.fused().call(0)
    workload.check(result)
    for error in 1.0, torch.nan:
        wrong = result.clone()
        wrong[12, 5] += error
        with pytest.raises(WrongResult, match=r"^1 of .* \[12, 5\]"):
            workload.check(wrong)


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("layer", ["qkv", "gate_up"])
def test_the_unfused_baseline_computes_the_same_layer_from_every_copy(layer, routing):
    case = tiny_case("layer_fp32", layer, routing=routing)
    workload = Workbench("cpu", cold_bytes=2**19).workload(case)
    fused, unfused = workload.fused(), workload.unfused()
    workload.check(unfused.call(0))
    for index in range(20):
        torch.testing.assert_close(unfused.call(index), fused.call(index), rtol=1e-4, atol=1e-4)


def test_a_rotation_reads_enough_distinct_adapters(monkeypatch):
    used = set()
    monkeypatch.setattr(
        workload_module,
        "add_lora",
        lambda y, x, pool, ids, kernel: used.update((id(pool), slot) for slot in ids.tolist()),
    )
    case = tiny_case("lora", "qkv")
    rotation = Workbench("cpu", cold_bytes=2**19).workload(case).fused()
    for index in range(rotation.copies):
        rotation.call(index)
    assert len(used) == rotation.copies * case.adapters
    assert len(used) * case.adapter_parameters * 2 >= 2**19


def test_a_toy_layer_is_not_copied_millions_of_times():
    case = Case(OPS["dense_bf16"], Layer("toy", 3, (5,)), tokens=1)
    assert Workbench("cpu").workload(case).base_product().copies == MOST_COPIES


def test_the_floor_formula_gives_the_recorded_floors():
    assert len(recorded_peers()) == 696 + 3 * sum(
        case.op.name == "w4a16" for case in recorded_peers()
    )
    for case, peers in recorded_peers().items():
        assert case.floor_us == pytest.approx(peers.floor_us, abs=0.1), case


def test_a_band_is_judged_after_dividing_by_the_cublas_factor():
    rows = {
        case: {"us": 1.3 * peers.floor_us, "cublas_us": 1.1 * peers.cublas_us}
        for case, peers in recorded_peers().items()
        if case.op.name == "layer_w8a16" and case.tokens < 4096
    }
    decode, batch, prefill = peer_comparison.summarize(rows, judge=True)
    figures = [decode[name] for name in ("raw", "factor", "adjusted", "best_peer", "must")]
    assert figures == pytest.approx([1.3, 1.1, 1.3 / 1.1, 1.79, 1.29], abs=0.005)
    assert [band["verdict"] for band in (decode, batch, prefill)] == ["met", "goal", "partial"]
    for row in rows.values():
        row["us"] *= 1.1
    assert peer_comparison.summarize(rows, judge=True)[0]["verdict"] == "MISSED"
    assert peer_comparison.summarize(rows, judge=False)[0]["verdict"] is None


@pytest.mark.parametrize(
    ("times", "cliffs"),
    [
        ({1: 10, 2: 12.4, 64: 11, 128: 40}, []),
        ({32: 10, 33: 12.6}, [(33, 32)]),
        ({8: 11.6, 16: 11, 32: 10}, [(8, 32)]),
    ],
)
def test_cliffs(times, cliffs):
    assert [(row["tokens"], row["other_tokens"]) for row in sweep.find_cliffs(times)] == cliffs
