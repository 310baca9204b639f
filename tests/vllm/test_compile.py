"""vLLM's torch.compile and its cache, and on a GPU its CUDA graphs."""

import re

import transformers
from cases import ALL_DENSE, GRAPHS, SIZES, Case, account, base_model
from expert_cases import ExpertCase, expert_model, module_adapters, of_experts
from processes import HERE, run_engines, run_python


def run(folder, switch, **cases):
    jobs = {name: case.job() for name, case in cases.items()}
    results = run_engines(
        folder, jobs, LINFUSE_VLLM=switch, SHIM_COMPILE="1", VLLM_LOGGING_LEVEL="DEBUG"
    )
    for name, case in cases.items():
        case.check(results[name])
    return results


def is_cached(result):
    return "Directly load" in result["log"]


def taken(result):
    """How many norms and adds went into calls, in the model's two blocks."""
    counts = re.findall(r"linfuse took (\d+) norms and (\d+) adds", result["log"])
    return tuple(sum(int(each[i]) for each in counts) for i in (0, 1))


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
    assert taken(first["adapted"]) == (4, 3)


def test_the_key_reaches_the_language_model_of_a_multimodal_one(tmp_path):
    transformers.LlavaConfig(
        text_config=transformers.Qwen3Config(**SIZES, num_hidden_layers=2, num_attention_heads=4),
        vision_config=transformers.CLIPVisionConfig(num_hidden_layers=2, hidden_act="relu"),
        projector_hidden_act="relu",  # the CPU's shim has no GELU
        architectures=["LlavaForConditionalGeneration"],
    ).save_pretrained(tmp_path)
    log = run_python(tmp_path, HERE / "create_model.py", tmp_path, LINFUSE_VLLM="all").stdout
    assert re.search("KEY language_model.model .*fused in dense", log), log[-6000:]


def test_norms_move_into_the_calls_on_the_transformers_back_end(tmp_path):
    families = "llama", "gemma"  # Gemma's weight is 1 + w, in float32
    cases = {name: Case.dense(base_model(tmp_path / name, name), **GRAPHS) for name in families}
    for name, result in run(tmp_path, "1", **cases).items():
        assert taken(result) == (4, 3), name


def test_adapters_beside_vllms_base_kernel(tmp_path):
    base = base_model(tmp_path)
    result = run(tmp_path, "lora", adapted=Case.dense(base, **GRAPHS))["adapted"]
    assert account(result) == "8 with vLLM's base kernel and add_lora (LINFUSE_VLLM is lora)"


def test_experts_follow_their_adapters_in_a_compiled_model(tmp_path):
    base = expert_model(tmp_path / "base")
    case = ExpertCase.plain(base, module_adapters(base, tmp_path), **GRAPHS)
    # A router's adapters are stock ones, which don't compile on a CPU.
    case.options["lora_target_modules"] = ["q_proj", "experts"]
    results = run(tmp_path, "1", first=case, again=case)
    assert [of_experts(each) for each in results.values()] == ["1 fused in dense"] * 2
    assert [is_cached(each) for each in results.values()] == [False, True]
