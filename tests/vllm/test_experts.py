"""Expert layers in real engines, against Transformers and PEFT on the dequantised model."""

import shutil

import pytest
import torch
from cases import DTYPE, GRAPHS, INPUT_ROUNDING, account, awq_with_zeros, w8a8, with_strategy
from expert_cases import (
    BFLOAT,
    BFLOAT_ROUNDING,
    EXPERTS,
    ExpertCase,
    edit_tensors,
    expert_model,
    module_adapters,
    of_experts,
    parameter_adapters,
    stacked_adapters,
)
from four_bit_floats import modelopt_nvfp4, mxfp4, nvfp4
from processes import ON_GPU, run_engines
from stored_checkpoints import compressed, fp8, gptq
from tiny_models import Checkpoint

import linfuse

CHOICES = EXPERTS if ON_GPU else 2
FORMATS = {
    "gptq4": (gptq(4, 64), "int4"),
    "gptq8": (gptq(8, None), "int8"),
    "awq": (awq_with_zeros(32), "int4"),
    "packed4-zeros": (with_strategy(compressed(4, 64, zeros=True)), "int4"),
    "int8": (w8a8("int8"), "int8 W8A8"),
    "fp8": (w8a8("fp8"), "fp8 W8A8"),
    "fp8-static": (w8a8("fp8", static=True, by_tensor=True), "fp8 W8A8"),
    "fp8-tensor": (fp8(), "fp8 W8A8"),
    "fp8-blocks": (fp8(128), "block fp8 W8A8"),
    "mxfp4": (mxfp4(), "mxfp4"),
    "mxfp4-w4a4": (mxfp4(has_inputs=True), "mxfp4"),
    "nvfp4": (nvfp4(), "nvfp4"),
    "modelopt": (modelopt_nvfp4(), "nvfp4"),
}
DENSE = ["modules", "parameters", "mixed-forms", "shared"]
DENSE += ["mixtral", "transformers", "glm", "gpt-oss", "gpt-oss-mixed"]


def rounded_to_int8(folder, copy, dtype=DTYPE):
    def rounded(key, weight):
        if key.endswith(("gate_up_proj", "down_proj")):  # GPT-OSS's, with the inputs first
            return rounded("_proj.weight", weight.mT).mT
        if not key.endswith("_proj.weight"):
            return weight
        return linfuse.pack(weight.to(getattr(torch, dtype)), "int8").dequantize(torch.float32)

    def change(tensors):
        return {key: rounded(key, each) for key, each in tensors.items()}

    return edit_tensors(shutil.copytree(folder, copy), change)


def with_a_nan_in_every_expert(folder, copy):
    def change(tensors):
        for key in [key for key in tensors if "experts" in key]:
            tensors[key][0, 0] = torch.nan
        return tensors

    return edit_tensors(shutil.copytree(folder, copy), change, "adapter_model.safetensors")


def with_no_experts(folder, copy):
    def change(tensors):
        return {key: each * ("experts" not in key) for key, each in tensors.items()}

    return edit_tensors(shutil.copytree(folder, copy), change, "adapter_model.safetensors")


def adapter_cases(root):
    qwen = expert_model(root / "qwen", choices=CHOICES)
    modules, parameters = module_adapters(qwen, root / "a"), parameter_adapters(qwen, root / "b")
    routed = module_adapters(qwen, root / "routed", router=True)
    shared = module_adapters(qwen, root / "c", shared=True)
    mixed = {"enable_mixed_moe_lora_format": True}
    cases = {
        "modules": ExpertCase.plain(qwen, routed, max_loras=1, max_num_batched_tokens=16),
        "parameters": ExpertCase.plain(qwen, parameters),
        "mixed-forms": ExpertCase.plain(qwen, modules | {"wide": parameters["wide"]}, **mixed),
        "shared": ExpertCase.plain(qwen, shared, enable_moe_shared_loras=True),
        "lora-off": ExpertCase.plain(qwen, {}, enable_lora=False),
        "unrounded": ExpertCase.plain(qwen, {}, enable_lora=False, quantization="linfuse"),
    }
    # As Qwen3-VL and Gemma 4 say of themselves.
    is_3d = "vllm.model_executor.models.qwen3_moe.Qwen3MoeForCausalLM.is_3d_moe_weight"
    cases["parameters"].extras = {"patch": [is_3d, True]}
    cases["mixed-forms"].extras = {"3d": ["wide"]}
    cases["shared"].served = Checkpoint(qwen, stacked_adapters(shared, root / "d"))
    special = "linfuse.integrations.vllm._policy._SPECIAL_MODELS", "vllm."
    cases["unrounded"].extras = {"patch": special}
    for name, family in ("mixtral", "mixtral"), ("transformers", "qwen2_moe"), ("glm", "glm4_moe"):
        folder = expert_model(root / name, family, CHOICES)
        cases[name] = ExpertCase.plain(
            folder, module_adapters(folder, root / f"{name}-a", router=name == "glm")
        )
    # Its experts' layer also holds the router's bias, which must outlive their packing.
    glm = cases["glm"].served
    int8 = Checkpoint(rounded_to_int8(glm.folder, root / "int8"), glm.adapters)
    cases["rounding"] = ExpertCase(glm, int8, {"quantization": "linfuse"})

    # From NaN logits, vLLM samples past a vocabulary that is smaller than one block of its kernel.
    large = expert_model(root / "large", choices=CHOICES, vocab_size=2048)
    spoiled = modules | {"wide": with_a_nan_in_every_expert(modules["wide"], root / "nan")}
    cases["nan"] = ExpertCase.plain(large, spoiled)
    cases["nan"].spoiled = "wide"
    return cases


def gpt_oss_cases(root):
    folder = expert_model(root / "base", "gpt_oss")
    adapters = parameter_adapters(folder, root)
    cases = {
        "gpt-oss": ExpertCase.plain(folder, adapters),
        "gpt-oss-mixed": ExpertCase.plain(folder, adapters, enable_mixed_moe_lora_format=True),
        "gpt-oss-rounding": ExpertCase.plain(folder, adapters, quantization="linfuse"),
        "gpt-oss-mxfp4": ExpertCase.gpt_oss_in_mxfp4(folder, adapters, root),
    }
    if ON_GPU:  # FlashAttention takes its sinks only in bf16
        for case in cases.values():
            case.options, case.tolerance = case.options | BFLOAT, BFLOAT_ROUNDING
    cases["gpt-oss-mixed"].extras = {"3d": list(adapters)}
    dtype = cases["gpt-oss-rounding"].job()["options"]["dtype"]
    int8 = rounded_to_int8(folder, root / "int8", dtype)
    cases["gpt-oss-rounding"].exact = Checkpoint(int8, adapters)
    return cases


def format_cases(root):
    folder = expert_model(root / "base")
    padded = expert_model(root / "padded", moe_intermediate_size=160)
    bases = [(each, module_adapters(each, root / f"{each.name}-a")) for each in (folder, padded)]
    cases = {}
    for name, (method, format) in (FORMATS | {"reloaded": FORMATS["gptq4"]}).items():
        cases[name] = ExpertCase.stored(*bases[format == "mxfp4"], root / name, method)
        if format.endswith("W8A8"):
            cases[name].tolerance = INPUT_ROUNDING[format.removesuffix(" W8A8")]
    cases["gptq4"].extras = {"reload": cases["reloaded"].served.folder, "save": root / "saved"}
    if ON_GPU:
        cases["gptq4"].options |= GRAPHS
    return cases


def stock_cases(root):
    folder = expert_model(root / "base", moe_intermediate_size=192)
    cases = {
        "sharded": ExpertCase.plain(folder, {}, fully_sharded_loras=True),
        "split-blocks": ExpertCase.stored(folder, {}, root / "fp8", fp8(128)),
        "split-groups": ExpertCase.stored(folder, {}, root / "gptq", gptq(4, 128)),
    }
    for case in cases.values():
        case.extras = {"only_build": True}
    return cases


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    makers = adapter_cases, gpt_oss_cases, format_cases, stock_cases
    made = (make(tmp_path_factory.mktemp(make.__name__)) for make in makers)
    return {name: case for each in made for name, case in each.items()}


@pytest.fixture(scope="module")
def results(cases, tmp_path_factory):
    jobs = {name: case.job() for name, case in cases.items() if name != "reloaded"}
    return run_engines(tmp_path_factory.mktemp("engines"), jobs)


@pytest.mark.parametrize("name", DENSE)
def test_each_family_and_form_of_adapter(cases, results, name):
    assert of_experts(results[name]) == "1 fused in dense"
    cases[name].check(results[name])


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_in_experts_and_in_attention(cases, results, name):
    format = FORMATS[name][1]
    assert account(results[name]).startswith(f"2 fused in {format}; 1 stock (no plain")
    assert of_experts(results[name]) == f"1 fused in {format}"
    cases[name].check(results[name])


def test_gpt_oss_in_mxfp4(cases, results):
    assert of_experts(results["gpt-oss-mxfp4"]) == "1 fused in mxfp4"
    cases["gpt-oss-mxfp4"].check(results["gpt-oss-mxfp4"])


@pytest.mark.parametrize("name", ["rounding", "gpt-oss-rounding"])
def test_quantization_linfuse_rounds_experts_to_int8(cases, results, name):
    assert of_experts(results[name]) == "1 fused in int8"
    cases[name].check(results[name])


@pytest.mark.parametrize("name", ["fp8", "gpt-oss-mxfp4"])
def test_the_widest_tolerances_would_show_a_lost_adapter(cases, results, name, tmp_path):
    case = cases[name]
    lost = {key: with_no_experts(each, tmp_path / key) for key, each in case.exact.adapters.items()}
    errors = case.errors(results[name]["rows"], Checkpoint(case.exact.folder, lost))
    assert [error > case.tolerance for error in errors] == [each in lost for each in case.names]


def test_a_reload_reaches_packed_experts(cases, results):
    cases["gptq4"].check(results["gptq4"], "later_rows", cases["reloaded"].exact)


def test_packed_experts_are_not_saved(results):
    assert "a layout that is never stored" in results["gptq4"]["refusal"]


def test_a_nan_in_an_adapters_experts_harms_no_other_row(cases, results):
    cases["nan"].check(results["nan"])
    assert torch.tensor(results["nan"]["rows"][0]["logprobs"][0]).isnan().all()


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("lora-off", "dense, with no adapters to fuse"),
        ("unrounded", "a model that may read their weights itself"),
    ],
)
def test_they_stay_on_stock_layers(cases, results, name, reason):
    assert of_experts(results[name]) == f"1 stock ({reason})"
    cases[name].check(results[name])


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("sharded", "fully sharded adapters"),
        ("split-blocks", "fp8 blocks that span two ranks or projections"),
        ("split-groups", "a format that linfuse lacks, MoeWNA16Method"),
    ],
)
def test_what_linfuse_cannot_take_is_named(results, name, reason):
    assert of_experts(results[name]) == f"1 stock ({reason})"
