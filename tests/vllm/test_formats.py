"""Each format and family in a real engine, against PEFT on the dequantised model."""

import pytest
import torch
from cases import INPUT_ROUNDING, Case, account, awq_with_zeros, base_model, w8a8, with_strategy
from four_bit_floats import modelopt_nvfp4, mxfp4, nvfp4
from processes import run_engines
from stored_checkpoints import compressed, fp8, gptq

HALF = {"dtype": "float16"}  # vLLM allows these formats nothing wider
WEIGHT_ONLY = {
    "gptq4": (gptq(4, 64), "int4"),
    "gptq8": (gptq(8, None), "int8"),
    "awq": (awq_with_zeros(32), "int4"),
    "packed4": (with_strategy(compressed(4, 128)), "int4"),
    "packed4-zeros": (with_strategy(compressed(4, 64, zeros=True)), "int4"),
    "packed8": (with_strategy(compressed(8, None)), "int8"),
    "packed8-zeros": (with_strategy(compressed(8, 128, zeros=True)), "int8"),
    "mxfp4": (mxfp4(), "mxfp4"),
    "nvfp4": (nvfp4(), "nvfp4"),
    "modelopt-nvfp4": (modelopt_nvfp4(), "nvfp4"),
}
W8A8 = {
    "int8": (w8a8("int8"), "int8"),
    "fp8": (w8a8("fp8"), "fp8"),
    "fp8-static": (w8a8("fp8", static=True), "fp8"),
    "fp8-tensor": (fp8(), "fp8"),
    "fp8-blocks": (fp8(128), "block fp8"),
}
# Llama, Qwen2 and Gemma run on vLLM's Transformers back end.
FAMILIES = {
    "llama": ({}, "silu"),
    "qwen2": ({}, "silu"),
    "gemma": ({}, "gelu_tanh"),
    "qwen3": ({}, "silu"),
    "mistral": ({"sliding_window": None}, "silu"),
}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    torch.manual_seed(0)
    root = tmp_path_factory.mktemp("formats")
    bases = {name: base_model(root / name, name, **each[0]) for name, each in FAMILIES.items()}
    cases = {name: Case.dense(base) for name, base in bases.items()}
    for name, (method, _) in (WEIGHT_ONLY | W8A8).items():
        cases[name] = Case.quantised(bases["qwen3"], root / name, method, **HALF)
    return cases


@pytest.fixture(scope="module")
def results(cases, tmp_path_factory):
    jobs = {name: case.job() for name, case in cases.items()}
    return run_engines(tmp_path_factory.mktemp("engines"), jobs, LINFUSE_VLLM="all")


def fused(format, gate="silu"):
    return f"6 fused in {format}; 2 fused in {format} with the {gate} gate"


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family(cases, results, name):
    assert account(results[name]) == fused("dense", FAMILIES[name][1])
    cases[name].check(results[name])


@pytest.mark.parametrize("name", WEIGHT_ONLY)
def test_quantised_weights(cases, results, name):
    assert account(results[name]) == fused(WEIGHT_ONLY[name][1])
    cases[name].check(results[name], 0.03)


@pytest.mark.parametrize("name", W8A8)
def test_quantised_weights_and_inputs(cases, results, name):
    format = W8A8[name][1]
    assert account(results[name]) == fused(f"{format} W8A8")
    cases[name].check(results[name], INPUT_ROUNDING[format])
