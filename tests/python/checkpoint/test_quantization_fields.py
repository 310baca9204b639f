"""Each field of a quantisation config, and each stored tensor, is honoured or refused by name."""

import json
import re

import pytest
import torch
from stored_checkpoints import (
    UP,
    Codes,
    Q,
    V,
    awq,
    compressed,
    dequantised_weights,
    fp8,
    gptq,
    gptq_tensors,
    quantised_layers,
    random_codes,
)

from linfuse._checkpoint import settings

GROUP = "config_groups.group_0"
ONE_LAYER = re.escape(UP)
PER_TOKEN = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}


def inverse_fp8(method="row", block=None):
    """As GPTQModel writes it."""
    rows, group = block or ({"row": 1, "tensor": None}[method], None)

    def make(n, k):
        layer = random_codes(n, k, "fp8", rows=rows, group=group, dtype=torch.float32)
        shape = {"tensor": (), "row": (n,), "block": layer.scales.shape}[method]
        return layer, {"weight": layer.codes, "weight_scale_inv": 1 / layer.scales.view(shape)}

    config = {"quant_method": "fp8", "method": "fp8", "bits": 8, "group_size": -1}
    config |= {"format": "float8_e4m3fn", "checkpoint_format": "float8_e4m3fn"}
    config |= {"desc_act": False, "lm_head": False, "pack_dtype": "int32", "meta": {"uri": "a"}}
    config |= {"weight_scale_method": method, "weight_block_size": block}
    return config | {"weight_scale_semantics": "inverse"}, make


def put(fields, path, value):
    *sections, key = path.split(".")
    for section in sections:
        fields = fields.setdefault(section, {})
    fields[key] = value


def refused(message):
    return pytest.raises(ValueError, match=rf"^load_model: .*{re.escape(message)}")


def beside(checkpoint, file, fields):
    (checkpoint.save() / file).write_text(json.dumps(fields))


@pytest.mark.parametrize(
    "method",
    [inverse_fp8("tensor"), inverse_fp8("row"), inverse_fp8("block", [32, 32])],
    ids=["tensor", "row", "block"],
)
def test_fp8_whose_scales_divide(stored, method, device):
    checkpoint = stored(method)
    checkpoint.leave_dense(V)
    checkpoint.assert_logits_match(checkpoint.load(device=device))


def test_fp8_rules_change_a_layers_scales(stored):
    checkpoint = stored(inverse_fp8("block", [32, 32]))
    checkpoint.settings["dynamic"] = {
        r".*1\.mlp\.up": {"weight_scale_method": "row", "weight_block_size": None},
        r"+:.*0\.self_attn\.q": {"weight_block_size": [64, 96]},
    }
    checkpoint.put(UP, inverse_fp8("row")[1])
    checkpoint.put(Q, inverse_fp8("block", [64, 96])[1])
    checkpoint.assert_logits_match(checkpoint.load())


def test_fp8_that_only_the_second_file_calls_inverse(stored):
    config, make = inverse_fp8("block", [32, 32])
    checkpoint = stored(({"quant_method": "fp8", "weight_block_size": [32, 32]}, make))
    beside(checkpoint, "quantize_config.json", config)
    checkpoint.assert_logits_match(checkpoint.load())
    del checkpoint.config["quantization_config"]
    checkpoint.assert_logits_match(checkpoint.load())


def test_awq_rules_change_a_layers_groups(stored):
    checkpoint = stored(awq(64), layers=re.escape(Q))
    checkpoint.settings["dynamic"] = {r".*\.up_proj": {"group_size": 32}}
    checkpoint.put(UP, awq(32)[1])
    checkpoint.assert_weights_match(checkpoint.load())


def test_rules_apply_in_the_order_of_the_file_that_is_not_sorted(stored):
    """Both sizes split 192 inputs into two groups, so no shape tells them apart."""
    checkpoint = stored(gptq(group=96), layers=ONE_LAYER)
    del checkpoint.tensors[f"{UP}.g_idx"]
    rules = {"model": {"group_size": 96}, ".*up_proj": {"group_size": 128}}
    checkpoint.settings["dynamic"] = dict(sorted(rules.items()))
    beside(checkpoint, "quantize_config.json", {"dynamic": rules})
    checkpoint.assert_weights_match(checkpoint.load())


@pytest.mark.parametrize(
    ("method", "section"),
    [
        (gptq(), ""),
        (gptq(), "dynamic.a."),
        (awq(), ""),
        (awq(), "dynamic.a."),
        (fp8(), ""),
        (inverse_fp8(), ""),
        (inverse_fp8(), "dynamic.a."),
        (compressed(), ""),
        (compressed(), "sparsity_config."),
        (compressed(), f"{GROUP}."),
        (compressed(), f"{GROUP}.weights."),
        (compressed(8, None, inputs=PER_TOKEN), f"{GROUP}.input_activations."),
    ],
)
def test_an_unknown_field_is_refused_unless_it_is_unset(stored, method, section):
    checkpoint = stored(method, layers=".*_proj")
    for index, unset in enumerate([None, False, "", [], {}]):
        put(checkpoint.settings, f"{section}unset_{index}", unset)
    assert dequantised_weights(checkpoint.load()).keys() == checkpoint.codes.keys()
    put(checkpoint.settings, f"{section}code_offset", 0)
    with refused(f"quantization_config.{section}code_offset is 0, expected null"):
        checkpoint.load()


@pytest.mark.parametrize(
    ("method", "path", "value"),
    [
        (gptq(), "dynamic.a.rotation", "hadamard"),
        (gptq(), "dynamic.a.pack_dtype", "int16"),
        (gptq(), "dynamic.a.format", "gptq_p"),
        (gptq(), "activation", "w4a_nvfp4"),
        (gptq(), "activation.attention.mode", "w4a_nvfp4"),
        (gptq(), "act_bits", 4),
        (gptq(), "data_type", "mx_fp"),
        (gptq(), "packing_format", "auto_round"),
        (gptq(), "rotation_configs", [{"size": 32}]),
        (awq(), "rotation", "hadamard"),
        (awq(), "adapter", {"name": "lora"}),
        (awq(), "dynamic.a.format", "gemv"),
        (fp8(), "scale_fmt", "log"),
        (fp8(), "meta", {"quantizer": ["gptqmodel:6.0.0"]}),
        (inverse_fp8(), "weight_scale_semantics", "direct"),
        (inverse_fp8(), "weight_scale_method", "column"),
        (inverse_fp8(), "format", "float8_e4m3fnuz"),
        (inverse_fp8(), "activation_scheme", "static"),
        (inverse_fp8(), "rotation", "hadamard"),
        (compressed(), "moe_sparsity_config", {"method": "prune"}),
        (compressed(), f"{GROUP}.weights.sub_block_structure", [8, 8]),
        (compressed(), f"{GROUP}.weights.scale_dtype", "torch.uint8"),
    ],
    ids=lambda value: "" if isinstance(value, tuple) else str(value),
)
def test_a_field_that_asks_for_other_arithmetic(stored, method, path, value):
    checkpoint = stored(method, layers="none")
    put(checkpoint.settings, path, value)
    with refused(f"quantization_config.{path} is {value!r}, expected"):
        checkpoint.load()


@pytest.mark.parametrize(
    ("method", "file", "fields", "message"),
    [
        (gptq(), "quantize_config", {"rotation": "random"}, "quantize_config.rotation is"),
        (gptq(), "quantize_config", {"adapter": {"rank": 8}}, "quantize_config.adapter is"),
        (gptq(), "quantize_config", {"method": "paroquant"}, "quantize_config.method is"),
        (awq(), "quantize_config", {"krot": 8}, "quantize_config.krot is"),
        (awq(), "quant_config", {"version": "gemv"}, "quant_config.version is 'gemv'"),
    ],
)
def test_the_second_file_counts_too(stored, method, file, fields, message):
    checkpoint = stored(method, layers=ONE_LAYER)
    beside(checkpoint, f"{file}.json", fields)
    with refused(message):
        checkpoint.load()


@pytest.mark.parametrize("fields", [{"desc_act": True}, {"group_size": 96}])
def test_files_that_disagree_on_the_groups_need_a_g_idx(stored, fields):
    checkpoint = stored(gptq(group=128), layers=ONE_LAYER)
    beside(checkpoint, "quantize_config.json", fields)
    checkpoint.assert_weights_match(checkpoint.load())
    del checkpoint.tensors[f"{UP}.g_idx"]
    with refused(f"{UP}.g_idx is missing"):
        checkpoint.load()


TRANSFORMERS_GPTQ = {"batch_size": 1, "cache_block_outputs": True, "damp_percent": 0.1}
TRANSFORMERS_GPTQ |= {"dataset": "c4", "exllama_config": {"version": 1}, "use_exllama": True}
TRANSFORMERS_GPTQ |= {"true_sequential": True, "model_seqlen": 2048, "pad_token_id": 0}
AUTO_ROUND = {"autoround_version": "0.5.1", "act_bits": 16, "act_sym": True, "data_type": "int"}
AUTO_ROUND |= {"iters": 200, "lr": 0.005, "scale_dtype": "torch.float16", "provider": "auto-round"}
GPTQMODEL = {"pack_dtype": "int32", "meta": {"quantizer": ["gptqmodel:2.2.0"], "mse": 0.0}}
GPTQMODEL |= {"dynamic": {".*up": {"mse": 2.4, "static_groups": True}}, "lm_head": True}


@pytest.mark.parametrize(
    ("method", "fields"),
    [
        (gptq(), TRANSFORMERS_GPTQ),
        (gptq(), {"model_name_or_path": "a", "model_file_base_name": "model"}),
        (gptq(), GPTQMODEL | {"method": "gptq", "format": "gptq", "checkpoint_format": "gptq"}),
        (gptq(), AUTO_ROUND),
        (awq(), {"backend": "autoawq", "do_fuse": True, "zero_point": True} | TRANSFORMERS_GPTQ),
        (awq(), GPTQMODEL | {"method": "awq", "format": "gemm", "zero_point": False}),
        (awq(), AUTO_ROUND | {"sym": True}),
        (fp8(128), {"fmt": "e4m3", "scale_fmt": "ue8m0", "expert_dtype": "fp8"}),
        (
            compressed(),
            {
                "version": "0.13.0",
                "global_compression_ratio": 1.4,
                "sparsity_config": {"format": "dense", "global_sparsity": 0.1},
            },
        ),
    ],
)
def test_fields_that_change_nothing(stored, method, fields):
    checkpoint = stored(method)
    checkpoint.settings |= fields
    beside(checkpoint, "quantize_config.json", checkpoint.settings)
    checkpoint.assert_weights_match(checkpoint.load())


@pytest.mark.parametrize(
    ("method", "key", "value"),
    [
        (gptq(), "dynamic", {"-:(.|.|..)*[XY]": {}}),
        (awq(), "modules_to_not_convert", ["re:(.|.|..)*[XY]"]),
        (compressed(), "ignore", ["lm_head", "re:(.|.|..)*[XY]"]),
    ],
)
def test_a_pattern_that_backtracks_without_end(stored, monkeypatch, method, key, value):
    monkeypatch.setattr(settings, "_PATTERN_SECONDS", 0.05)
    checkpoint = stored(method)
    checkpoint.settings[key] = value
    with pytest.raises(ValueError, match=rf"quantization_config\.{key} has .* fewer or simpler"):
        checkpoint.load()


def test_plain_names_are_not_patterns(stored, monkeypatch):
    monkeypatch.setattr(settings, "_PATTERN_SECONDS", 0)
    checkpoint = stored(fp8(128))
    checkpoint.settings["modules_to_not_convert"] = [f"visual.{i}.attn" for i in range(5000)]
    checkpoint.assert_weights_match(checkpoint.load())


@pytest.mark.parametrize(
    ("version", "stated", "actual"), [(1, "gptq_v2", "gptq"), (2, None, "gptq_v2")]
)
def test_asymmetric_gptq_of_the_other_version(stored, version, stated, actual):
    def rounded(n, k):
        groups = torch.randn(n, k // 32, 32) * 0.05
        low, high = groups.aminmax(dim=2, keepdim=True)
        scales = (high - low) / 15
        zeros = (-low / scales).round() - 8
        codes = ((groups / scales).round() + zeros).clamp(-8, 7).view(n, k).to(torch.int8)
        layer = Codes(codes, scales[..., 0].half(), zeros[..., 0], 1, torch.arange(k) // 32)
        return layer, gptq_tensors(layer, 4, version)

    checkpoint = stored((gptq(group=32, version=version, zeros=True)[0], rounded))
    checkpoint.assert_weights_match(checkpoint.load())
    checkpoint.settings["checkpoint_format"] = stated
    with refused(f"set checkpoint_format to {actual!r}"):
        checkpoint.load()


@pytest.mark.parametrize(
    "name",
    [
        f"{UP}.lora_A.weight",
        f"{V}.smooth_factor",
        "model.layers.0.mlp.down_proj.bias",
        "model.layers.0.input_layernorm.bias",
        "model.layers.0.self_attn.q_norm.weight",
        "lm_head.bias",
    ],
)
def test_a_tensor_that_belongs_to_a_layer_is_not_left_out(stored, name):
    checkpoint = stored(gptq(), layers=ONE_LAYER)
    checkpoint.tensors[name] = torch.ones(192)
    with refused(f"the files hold {name}, which the LlamaForCausalLM of config.json has no place"):
        checkpoint.load()


def test_tensors_that_change_nothing_are_left_out(stored):
    checkpoint = stored(gptq(), layers=ONE_LAYER)
    names = ["visual.blocks.0.qkv.weight", "model.layers.2.mlp.up_proj.weight", "v_head.weight"]
    names += [f"model.layers.0.self_attn.{x}" for x in ("rotary_emb.inv_freq", "bias", "k_scale")]
    checkpoint.tensors |= {name: torch.ones(4) for name in [*names, f"{V}._extra_state"]}
    checkpoint.tensors["model.layers.0.mlp.down_proj.bias"] = torch.zeros(192)
    checkpoint.assert_logits_match(checkpoint.load())


def test_activations_that_auto_round_quantises_are_reported(stored):
    checkpoint = stored(awq())
    checkpoint.settings["act_bits"] = 8
    with pytest.warns(UserWarning, match="activations beside AWQ"):
        model = checkpoint.load()
    assert {layer.weight.activations for layer in quantised_layers(model)} == {None}
