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
