"""Two ranks on tiny models, since SmolLM2's nine heads don't halve."""

import pytest
from cases import Case, account, awq_with_zeros, base_model
from processes import ON_GPU, run_engines

pytestmark = pytest.mark.skipif(ON_GPU, reason="would need two GPUs")


def test_sharded_weights_and_adapters(tmp_path):
    base = base_model(tmp_path / "qwen2", "qwen2", num_key_value_heads=1)
    case = Case.quantised(
        base, tmp_path, awq_with_zeros(32), dtype="float16", tensor_parallel_size=2
    )
    result = run_engines(tmp_path, {"": case.job()})[""]
    assert account(result) == "6 fused in int4; 2 fused in int4 with the silu gate"
    case.check(result, 0.03)
