"""linfuse quantize, on experts and in the 4-bit floats. Transformers must open what it writes."""

import json

import pytest
import torch
from expert_models import assert_quantised_weights_are, expert_weights, routed_experts, save_wide
from stored_checkpoints import dequantised_weights
from tiny_models import assert_logits_close, random_tokens
from transformers import AutoModelForCausalLM, Mxfp4Config

import linfuse

BF16 = torch.bfloat16
NOTE = "to quantise them, give load_model the original"


@pytest.fixture
def quantize(command, tmp_path):
    def quantize(family, options, dtype=BF16, **fields):
        base = save_wide(tmp_path / "base", family, dtype, **fields)
        return command("quantize", base, "-o", tmp_path / "out", "--format", *options.split())

    return quantize


def opened_by_transformers(folder, dtype=BF16, **options):
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options)
    theirs(random_tokens())  # The first call decompresses the weights.
    return theirs


def assert_as_on_load(tmp_path, format):
    model, tokens = linfuse.load_model(tmp_path / "out"), random_tokens()
    on_load = linfuse.load_model(tmp_path / "base", format)
    assert torch.equal(model(tokens).logits, on_load(tokens).logits)
    return model


@pytest.mark.parametrize(
    ("family", "format"),
    [
        *(("qwen3_moe", format) for format in ("int4", "int8", "fp8", "mxfp4")),
        ("mixtral", "int4"),
        *(("llama", format) for format in ("mxfp4", "nvfp4")),
    ],
)
def test_it_stores_what_quantising_on_load_gives(quantize, tmp_path, family, format):
    # compressed-tensors expands the 4-bit floats to bf16, whatever the model's type.
    dtype = BF16 if format.endswith("fp4") else torch.float32
    # So that o_proj has several groups: a single one opens as a scale per channel.
    status, output, _ = quantize(family, format, dtype, head_dim=64)
    assert (status, NOTE in output) == (0, False)
    model = assert_as_on_load(tmp_path, format)
    assert len(expert_weights(model)) == (0 if family == "llama" else 4)
    assert_quantised_weights_are(model, opened_by_transformers(tmp_path / "out", dtype), dtype)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_nf4_is_stored_as_bitsandbytes_does(quantize, tmp_path, family):
    bnb = pytest.importorskip("bitsandbytes.functional")
    status, output, _ = quantize(family, "nf4", torch.float32)
    assert (status, NOTE in output) == (0, family == "mixtral")
    out = tmp_path / "out"
    model = assert_as_on_load(tmp_path, "nf4") if family == "llama" else linfuse.load_model(out)
    theirs = AutoModelForCausalLM.from_pretrained(out, device_map="cpu")
    weights = dequantised_weights(model)
    assert len(weights) == {"llama": 14, "mixtral": 8}[family]
    for name, rows in weights.items():
        packed = theirs.get_submodule(name).weight
        assert torch.equal(rows, bnb.dequantize_4bit(packed.data, packed.quant_state))


def test_nf4_names_each_layer_s_dense_experts_once(quantize, tmp_path):
    assert quantize("mixtral", "nf4")[0] == 0
    config = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]
    skipped = [name for name in config["llm_int8_skip_modules"] if "experts" in name]
    assert skipped == [f"model.layers.{layer}.block_sparse_moe.experts" for layer in range(2)]
    with pytest.warns(match="holds unquantised experts") as warned:
        linfuse.load_model(tmp_path / "out", "nf4")
    assert [each.filename for each in warned] == [__file__]


def test_gpt_oss_gets_its_own_mxfp4(quantize, tmp_path):
    assert quantize("gpt_oss", "mxfp4")[0] == 0
    model = linfuse.load_model(tmp_path / "out")
    on_load = expert_weights(linfuse.load_model(tmp_path / "base", "mxfp4"))
    torch.testing.assert_close(expert_weights(model), on_load, rtol=0, atol=0)
    options = {"quantization_config": Mxfp4Config(dequantize=True)}
    assert_quantised_weights_are(model, opened_by_transformers(tmp_path / "out", **options), BF16)


@pytest.mark.parametrize(
    ("family", "options"), [("mixtral", "fp8 --group-size 32"), ("gpt_oss", "int8")]
)
def test_it_says_when_the_experts_stay_dense(quantize, tmp_path, family, options):
    status, output, _ = quantize(family, options, torch.float32)
    assert (status, NOTE in output) == (0, True)
    model, tokens = linfuse.load_model(tmp_path / "out", options.split()[0]), random_tokens()
    assert routed_experts(model)
    assert not expert_weights(model)
    theirs = opened_by_transformers(tmp_path / "out", torch.float32)
    assert_logits_close(model(tokens).logits, theirs(tokens).logits)


def test_routers_are_listed_as_unquantised(quantize, tmp_path):
    assert quantize("qwen3_moe", "fp8")[0] == 0
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert "model.layers.0.mlp.gate" in config["quantization_config"]["ignore"]


@pytest.mark.parametrize(
    ("family", "options", "fields", "message"),
    [
        ("mixtral", "nvfp4", {}, "Transformers can't open nvfp4"),
        ("mixtral", "int4 --zero-point", {}, "Transformers can't open int4"),
        ("mixtral", "int8 --activations int8", {}, "Transformers can't open int8"),
        ("mixtral", "int4", {"intermediate_size": 96}, "experts.down_proj has 96 inputs"),
        ("llama", "mxfp4", {"intermediate_size": 48}, "groups of 32; quantise while loading"),
        ("llama", "nf4 --group-size 96", {}, "takes only a power of two"),
    ],
)
def test_what_transformers_could_not_open_is_refused(
    quantize, tmp_path, family, options, fields, message
):
    status, _, errors = quantize(family, options, **fields)
    assert (status, message in errors) == (1, True)
    assert not (tmp_path / "out").exists()
