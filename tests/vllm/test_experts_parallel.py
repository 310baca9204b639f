"""Two ranks, with half of each expert or with half of the experts."""

import pytest
from cases import awq_with_zeros
from expert_cases import (
    ExpertCase,
    expert_model,
    module_adapters,
    of_experts,
    parameter_adapters,
)
from processes import ON_GPU, run_engines

pytestmark = pytest.mark.skipif(ON_GPU, reason="would need two GPUs")
TWO = {"tensor_parallel_size": 2}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    root = tmp_path_factory.mktemp("parallel")
    qwen, sparse = expert_model(root / "qwen"), expert_model(root / "sparse", choices=2)
    gpt_oss = expert_model(root / "gpt-oss", "gpt_oss")
    modules = module_adapters(qwen, root / "a")
    mixed = modules | {"wide": parameter_adapters(sparse, root / "b")["wide"]}
    split = {"enable_expert_parallel": True, "enable_mixed_moe_lora_format": True}
    cases = {
        "halves": ExpertCase.stored(qwen, modules, root / "awq", awq_with_zeros(32), **TWO),
        "uneven-shares": ExpertCase.gpt_oss_in_mxfp4(
            gpt_oss, parameter_adapters(gpt_oss, root / "c"), root / "mxfp4", **TWO
        ),
        "whole-experts": ExpertCase.plain(sparse, mixed, **TWO, **split),
    }
    cases["whole-experts"].extras = {"3d": ["wide"]}
    return cases


@pytest.fixture(scope="module")
def results(cases, tmp_path_factory):
    jobs = {name: case.job() for name, case in cases.items()}
    return run_engines(tmp_path_factory.mktemp("engines"), jobs)


@pytest.mark.parametrize(
    ("name", "format"), [("halves", "int4"), ("uneven-shares", "mxfp4"), ("whole-experts", "dense")]
)
def test_two_ranks(cases, results, name, format):
    assert of_experts(results[name]) == f"1 fused in {format}"
    cases[name].check(results[name])
