"""MXFP4, NVFP4 and NF4 files hold what their makers' own code reads from them, bit for bit."""

import json
import re

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from expert_models import assert_quantised_weights_are, expert_weights, save_wide
from safetensors.torch import load_file
from stored_checkpoints import Q, assert_weights_equal, dequantised_weights, save
from tiny_models import assert_logits_close, random_tokens
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import linfuse

BF16 = torch.bfloat16


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_wide(tmp_path_factory.mktemp("qwen"), "qwen3_moe", BF16)


class Written:
    """`quantize` gives a matrix's tensors by suffix, and what their maker reads from them."""

    def __init__(self, base, root, settings, quantize, pattern=r".*_proj\.weight"):
        self.root, self.settings = root, settings
        self.config = json.loads((base / "config.json").read_text())
        self.dense = load_file(base / "model.safetensors")
        self.tensors = dict(self.dense)
        for key in [key for key in self.dense if re.fullmatch(pattern, key)]:
            parts, self.dense[key] = quantize(self.tensors.pop(key))
            self.tensors |= {key.removesuffix("weight") + end: t for end, t in parts.items()}

    def load(self, **options):
        config = self.config | {"quantization_config": self.settings}
        return linfuse.load_model(save(self.root / "quantised", config, self.tensors), **options)

    def check(self, device, dtype, experts=4):
        model = self.load(dtype=torch.float32, device=device)
        folder = save(self.root / "dense", self.config, self.dense)
        theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        assert len(expert_weights(model)) == experts
        assert_quantised_weights_are(model, theirs, dtype)
        # The same values before the makers' last rounding.
        theirs, tokens = theirs.float(), random_tokens()
        exact = {f"{name}.weight": rows for name, rows in dequantised_weights(model).items()}
        theirs.load_state_dict(exact | expert_weights(model), strict=False)
        assert_logits_close(model(tokens.to(device)).logits.cpu(), theirs(tokens).logits)


def compressed_tensors(preset):
    scheme = preset_name_to_scheme(preset, ["Linear"])
    layout = f"{preset[:5].lower()}-pack-quantized"
    compressor, weights = BaseCompressor.get_value_from_registry(layout), scheme.weights

    def quantize(matrix):
        low, high = torch.aminmax(matrix.unflatten(1, (-1, weights.group_size)), dim=2)
        whole = generate_gparam(low.min(), high.max()) if preset.startswith("NV") else None
        scales, _ = calculate_qparams(low, high, weights, whole)
        state = {"weight": matrix, "weight_scale": scales}
        state |= {} if whole is None else {"weight_global_scale": whole}
        parts = compressor.compress(state, scheme)
        inputs = {"input_global_scale": torch.ones(1)} if preset == "NVFP4" else {}
        return parts | inputs, compressor.decompress(parts, scheme)["weight"]

    groups = {"group_0": scheme.model_dump(mode="json")}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": groups,
    }, quantize


@pytest.mark.parametrize("preset", ["MXFP4A16", "NVFP4A16"])
def test_compressed_tensors(qwen, tmp_path, preset, device):
    Written(qwen, tmp_path, *compressed_tensors(preset)).check(device, BF16)


@pytest.mark.parametrize("preset", ["MXFP4", "NVFP4"])
def test_four_bit_activations_are_left_out_with_a_warning(qwen, tmp_path, preset):
    with pytest.warns(match=f"quantised activations beside {preset.lower()}"):
        Written(qwen, tmp_path, *compressed_tensors(preset)).check("cpu", BF16)


def by_modelopt(matrix):
    qtensor = pytest.importorskip("modelopt.torch.quantization.qtensor").NVFP4QTensor
    packed, scales, whole = qtensor.quantize(matrix, 16)
    options = {"scale": scales, "double_scale": whole, "block_sizes": {-1: 16}}
    parts = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": whole}
    return parts, packed.dequantize(torch.float32, **options)


def by_modelopts_rules(matrix):
    n, k = matrix.shape
    codes, scales = torch.randint(16, (n, k)), torch.rand(n, k // 16).to(torch.float8_e4m3fn)
    whole = (torch.rand(()) + 0.5) / 30
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - 2 * (codes // 8))
    packed = (codes[:, ::2] + 16 * codes[:, 1::2]).byte()
    parts = {"weight": packed, "weight_scale": scales, "weight_scale_2": whole}
    return parts, values * (scales.float() * whole).repeat_interleave(16, 1)


MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}


@pytest.mark.parametrize("quantize", [by_modelopt, by_modelopts_rules])
def test_modelopt(qwen, tmp_path, quantize, device):
    Written(qwen, tmp_path, MODELOPT, quantize).check(device, torch.float32)


def test_modelopt_may_list_a_layers_experts_as_one(qwen, tmp_path):
    layers = {"model.layers.1.mlp.experts": {"quant_algo": "W4A16_NVFP4", "group_size": 16}}
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    written = Written(qwen, tmp_path, settings, by_modelopts_rules, r".*s\.1\.mlp\.experts.*")
    written.check("cpu", torch.float32, experts=2)


def gpt_oss(root):
    def quantize(parameter):
        experts, k, n = parameter.shape
        blocks = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
        scales = torch.randint(118, 123, blocks.shape[:-1], dtype=torch.uint8)
        return {"_blocks": blocks, "_scales": scales}, convert_moe_packed_tensors(blocks, scales)

    # As in GPT-OSS-20B, down_proj is square, so its shape doesn't show a transposition.
    base = save_wide(root / "base", "gpt_oss", BF16, hidden_size=96, intermediate_size=96)
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
    return Written(base, root, settings, quantize, r".*experts\.\w+_proj")


def test_gpt_oss(tmp_path, device):
    gpt_oss(tmp_path).check(device, BF16)


def test_other_codes_of_experts_with_their_inputs_first_are_refused(tmp_path):
    written, name = gpt_oss(tmp_path), "model.layers.0.mlp.experts.down_proj"
    del written.tensors[f"{name}_blocks"]
    written.tensors[name] = torch.ones(4, 96, 96).to(torch.float8_e4m3fn)
    with pytest.raises(ValueError, match="only unquantised or in GPT-OSS's MXFP4"):
        written.load()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": "bfloat16"}),
        ("gpt2", {"bnb_4bit_use_double_quant": True}),
        ("qwen3_moe", {}),
    ],
)
def test_bitsandbytes(tmp_path, family, options, device):
    bnb = pytest.importorskip("bitsandbytes.functional")
    # With 96 inputs, every other block of 64 passes the end of a row.
    base = save_wide(tmp_path / "base", family, intermediate_size=96)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)
    theirs = AutoModelForCausalLM.from_pretrained(
        base, quantization_config=config, device_map="cpu"
    )
    theirs.save_pretrained(tmp_path / "nf4")
    expected = {
        name: bnb.dequantize_4bit(module.weight.data, module.weight.quant_state)
        for name, module in theirs.named_modules()
        if type(module).__name__ == "Linear4bit"
    }
    model, tokens = linfuse.load_model(tmp_path / "nf4", device=device), random_tokens()
    assert_weights_equal(model, expected)
    dense = AutoModelForCausalLM.from_pretrained(base)
    for name, matrix in expected.items():
        dense.get_submodule(name).weight.data = matrix.T if family == "gpt2" else matrix
    assert_logits_close(model(tokens.to(device)).logits.cpu(), dense(tokens).logits)


def bitsandbytes():
    bnb = pytest.importorskip("bitsandbytes.functional")

    def quantize(matrix):
        packed, state = bnb.quantize_4bit(matrix.float(), quant_type="nf4")
        parts = {f"weight.{name}": t for name, t in state.as_dict(packed=True).items()}
        return parts | {"weight": packed}, bnb.dequantize_4bit(packed, state)

    return {"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "nf4"}, quantize


def test_bitsandbytes_from_when_experts_were_linear_layers(qwen, tmp_path, device):
    written = Written(qwen, tmp_path, *bitsandbytes(), r".*(_proj|\.gate)\.weight")
    written.check(device, torch.float32)


def state(**changes):
    fields = {"quant_type": "nf4", "blocksize": 64, "shape": [64, 128]} | changes
    text = torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)
    return {"weight.quant_state.bitsandbytes__nf4": text}


METHODS = {
    "nf4": bitsandbytes,
    "modelopt": lambda: (MODELOPT, by_modelopts_rules),
    "mxfp4": lambda: compressed_tensors("MXFP4A16"),
}


@pytest.mark.parametrize(
    ("method", "fields", "tensors", "message"),
    [
        ("nf4", {"bnb_4bit_quant_type": "fp4"}, {}, "quant_type is 'fp4', expected 'nf4'"),
        ("nf4", {"load_in_8bit": True}, {}, "load_in_8bit is True"),
        ("nf4", {}, {"weight.quant_map": torch.arange(16.0)}, "does not hold the values of NF4"),
        ("nf4", {}, state(shape=[128, 64]), "shape is [128, 64], expected [64, 128]"),
        ("nf4", {}, state(blocksize=0), "blocksize is 0, expected a positive integer"),
        ("nf4", {}, state(blocksize=16), "128 inputs in blocks of 16"),
        ("modelopt", {"group_size": 32}, {}, "group_size is 32, expected 16"),
        ("modelopt", {}, {"pre_quant_scale": torch.ones(128)}, "has no use for"),
        ("modelopt", {}, {"weight_scale_2": torch.zeros(())}, "is 0.0, expected a positive"),
        ("mxfp4", {}, {"weight_scale": torch.full((64, 4), 255).byte()}, "scales is nan"),
        ("mxfp4", {}, {"weight_scale": torch.ones(64, 8).byte()}, "expected [64, 4]"),
    ],
)
def test_what_is_refused(qwen, tmp_path, method, fields, tensors, message):
    settings, quantize = METHODS[method]()
    written = Written(qwen, tmp_path, settings | fields, quantize, r".*attn\.\w_proj\.weight")
    written.tensors |= {f"{Q}.{suffix}": tensor for suffix, tensor in tensors.items()}
    with pytest.raises(ValueError, match=re.escape(message)):
        written.load()
