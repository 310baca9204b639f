import json

from processes import HERE, run_python


def test_the_serving_benchmark_runs_on_a_tiny_model(tmp_path):
    names = ["bf16-on-linfuse", "int4-load-linfuse"]
    script, output = HERE.parents[1] / "bench" / "serving_speed.py", tmp_path / "results.json"
    done = run_python(tmp_path, script, output, *names, "--model=tiny")
    assert done.returncode == 0, done.stdout
    steps, load = map(json.loads(output.read_text()).get, names)
    assert len(steps["mixed_step_ms"]) == len(steps["base_step_ms"]) == 2
    assert min(steps["activate_ms"], load["tokens_a_second"], load["first_token_p99_ms"]) > 0


def test_it_runs_on_a_tiny_mixture_of_experts(tmp_path):
    script, output = HERE.parents[1] / "bench" / "serving_speed.py", tmp_path / "results.json"
    done = run_python(tmp_path, script, output, "int4-on-linfuse", "--model=tiny-experts")
    assert done.returncode == 0, done.stdout
    result = json.loads(output.read_text())["int4-on-linfuse"]
    assert len(result["mixed_step_ms"]) == 2
    assert all(-20 < each < 0 for row in result["logprobs"] for each in row)
    other = run_python(tmp_path, script, output, "int4-on-stock", "--model=tiny")
    assert other.returncode == 2
    assert "has results of --model tiny-experts" in other.stdout
