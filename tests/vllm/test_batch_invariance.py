"""The plugin under VLLM_BATCH_INVARIANT."""

import pytest
from cases import ALL_DENSE, GRAPHS, Case, account, base_model
from processes import ON_GPU, run_engines

pytestmark = pytest.mark.skipif(not ON_GPU, reason="vLLM refuses batch invariance on a CPU")


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    base = base_model(tmp_path_factory.mktemp("model"), "qwen3")
    return Case(base, base, GRAPHS, {"alone": True})


@pytest.fixture(scope="module")
def result(case, tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    return run_engines(folder, {"only": case.job()}, VLLM_BATCH_INVARIANT="1")["only"]


def test_it_is_fused_and_right(case, result):
    assert account(result) == ALL_DENSE
    case.check(result)
    case.check(result, rows="rows_alone")


def test_a_request_has_the_same_bits_alone(result):
    assert result["rows_alone"] == result["rows"]
