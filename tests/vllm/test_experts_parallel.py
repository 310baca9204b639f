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


def check(case, folder, format):
    result = run_engines(folder, {"": case.job()})[""]
    assert of_experts(result) == f"1 fused in {format}"
    case.check(result)


def test_halves_of_each_expert(tmp_path):
    base = expert_model(tmp_path / "base")
    adapters = module_adapters(base, tmp_path)
    check(ExpertCase.stored(base, adapters, tmp_path, awq_with_zeros(32), **TWO), tmp_path, "int4")


def test_uneven_shares_of_gpt_oss(tmp_path):
    base = expert_model(tmp_path / "base", "gpt_oss")
    adapters = parameter_adapters(base, tmp_path)
    check(ExpertCase.gpt_oss_in_mxfp4(base, adapters, tmp_path, **TWO), tmp_path, "mxfp4")


def test_half_of_the_experts(tmp_path):
    base = expert_model(tmp_path / "base", choices=2)
    adapters = module_adapters(base, tmp_path / "modules")
    adapters["wide"] = parameter_adapters(base, tmp_path / "parameters")["wide"]
    options = {"enable_expert_parallel": True, "enable_mixed_moe_lora_format": True}
    case = ExpertCase.plain(base, adapters, **TWO, **options)
    case.extras = {"3d": ["wide"]}
    check(case, tmp_path, "dense")
