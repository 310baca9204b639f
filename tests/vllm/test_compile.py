"""vLLM's torch.compile and its cache, and on a GPU its CUDA graphs."""

from cases import ALL_DENSE, GRAPHS, Case, account, base_model
from processes import run_engines


def run(folder, switch, **cases):
    jobs = {name: case.job() for name, case in cases.items()}
    results = run_engines(folder, jobs, LINFUSE_VLLM=switch, SHIM_COMPILE="1")
    for name, case in cases.items():
        case.check(results[name])
    return results


def is_cached(result):
    return "Directly load" in result["log"]


def test_the_cache_follows_the_switch(tmp_path):
    base = base_model(tmp_path, "qwen3")  # the Transformers back end loads no whole graph
    # Stock adapters don't compile on a CPU.
    plain, adapted = Case.dense(base, enable_lora=False, **GRAPHS), Case.dense(base, **GRAPHS)
    first = run(tmp_path, "all", plain=plain, adapted=adapted)
    stock = run(tmp_path, "0", plain=plain)["plain"]
    again = run(tmp_path, "all", adapted=adapted)
    assert {account(each) for each in (*first.values(), *again.values())} == {ALL_DENSE}
    assert "linfuse, on the" not in stock["log"]
    assert not any(map(is_cached, [*first.values(), stock]))
    assert all(map(is_cached, again.values()))


def test_adapters_beside_vllms_base_kernel(tmp_path):
    base = base_model(tmp_path)
    result = run(tmp_path, "lora", adapted=Case.dense(base, **GRAPHS))["adapted"]
    assert account(result) == "8 with vLLM's base kernel and add_lora (LINFUSE_VLLM is lora)"
