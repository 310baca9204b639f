"""What the plugin checks before it serves."""

import pytest
import transformers
from cases import SIZES
from processes import HERE, run_python

REGISTER = "from linfuse.integrations.vllm import register; register()"


@pytest.mark.parametrize("switch", ["", "0"])
def test_without_the_switch_it_does_not_touch_vllm(tmp_path, switch):
    code = f"{REGISTER}; import sys; sys.exit('vllm' in sys.modules)"
    done = run_python(tmp_path, "-c", code, LINFUSE_VLLM=switch)
    assert done.returncode == 0, done.stdout


def test_a_wrong_switch(tmp_path):
    done = run_python(tmp_path, "-c", REGISTER, LINFUSE_VLLM="yes")
    assert "LINFUSE_VLLM is 'yes', expected 0, 1, lora, all" in done.stdout


def test_an_untested_version(tmp_path):
    (tmp_path / "vllm-0.37.1.dist-info").mkdir()
    (tmp_path / "vllm-0.37.1.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.37.1\n")
    done = run_python(tmp_path, "-c", f"import sys; sys.path.insert(0, '{tmp_path}'); {REGISTER}")
    assert "vLLM is 0.37.1, expected 0.36.0" in done.stdout


CHANGED_SEAM = """
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
BaseLinearLayerWithLoRA._apply_sync = lambda self, x, bias: x
"""


def test_a_seam_that_another_plugin_changed(tmp_path):
    done = run_python(tmp_path, "-c", CHANGED_SEAM + REGISTER)
    assert "BaseLinearLayerWithLoRA._apply_sync is missing or changed" in done.stdout


GATES = """
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, RowParallelLinear
from linfuse.integrations.vllm._targets import take_activation

class Mlp(torch.nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.gate_up_proj = MergedColumnParallelLinear(8, [4, 4], disable_tp=True)
        self.down_proj = RowParallelLinear(4, 8, disable_tp=True)
        self.act_fn, self.middle = SiluAndMul(), middle

    def forward(self, x):
        return self.down_proj(self.middle(self.gate_up_proj(x)[0], self.act_fn))[0]

with set_current_vllm_config(VllmConfig()):
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    init_distributed_environment(1, 0, "file://STORE", 0, "gloo")
    initialize_model_parallel(backend="gloo")
    for middle in (
        lambda y, act: act(y),
        lambda y, act: act(2 * y),
        lambda y, act: act(y.clamp(max=7)),
        lambda y, act: act(y) + torch.chunk(y, 2, -1)[0],
        lambda y, act: act(y) if len(y) > 8 else y,
        lambda y, act: y,
        lambda y, act: torch.ops.aten.neg.default(act(y)),
    ):
        mlp = Mlp(middle)
        print("RESULT", take_activation(mlp), *(type(each).__name__[:3] for each in mlp.children()))
"""


def test_the_gate_is_taken_only_from_an_mlp_that_does_nothing_else(tmp_path):
    done = run_python(tmp_path, "-c", GATES.replace("STORE", str(tmp_path / "store")))
    results = [line for line in done.stdout.splitlines() if line.startswith("RESULT")]
    expected = ["RESULT silu Mer Row Alr", *["RESULT None Mer Row Sil"] * 6]
    assert results == expected, done.stdout


def test_fp8_blocks_that_span_two_projections_are_not_fused(tmp_path):
    blocks = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    transformers.Qwen3Config(
        **SIZES | {"num_key_value_heads": 3, "num_attention_heads": 9, "num_hidden_layers": 1},
        quantization_config=blocks | {"weight_block_size": [128, 128]},
        architectures=["Qwen3ForCausalLM"],
    ).save_pretrained(tmp_path)
    log = run_python(tmp_path, HERE / "create_model.py", tmp_path, LINFUSE_VLLM="all").stdout
    assert "with the silu gate; 1 stock (fp8 blocks that span two" in log, log[-6000:]
