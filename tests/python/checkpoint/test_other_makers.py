"""ModelOpt, AutoRound, Transformers' fp8, KV-cache scales, skip lists and published configs."""

import json
import re
from pathlib import Path

import pytest
import torch
from family_models import as_batch, text_rows, tiny_config
from safetensors.torch import load_file
from stored_checkpoints import (
    UP,
    Q,
    V,
    awq,
    compressed,
    fp8,
    gptq,
    quantised_layers,
    random_codes,
    save,
)
from tiny_models import assert_logits_close
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.quantizers.quantizers_utils import should_convert_module

import linfuse
from linfuse._checkpoint.settings import Settings
from linfuse._checkpoint.skip_lists import SkipList

PUBLISHED = Path(__file__).resolve().parents[4] / "shared/reference/published"
needs_published = pytest.mark.skipif(not PUBLISHED.is_dir(), reason="needs the public configs")
CACHE = {"num_bits": 8, "type": "float", "dynamic": False}


def unpacked(format, rows, group=None, scale="weight_scale", shaped=lambda x: x, **more):
    def make(n, k):
        layer = random_codes(n, k, format, rows=rows, group=group, dtype=torch.float32)
        constants = {name: torch.tensor(value) for name, value in more.items()}
        return layer, {"weight": layer.codes, scale: shaped(layer.scales), **constants}

    return make


def modelopt(algorithm, make, **fields):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_*"], **fields}, make


def auto_round(packing, method, **fields):
    settings = {key: method[0][key] for key in ("bits", "group_size", "sym") if key in method[0]}
    settings |= {"quant_method": "auto-round", "packing_format": packing, "iters": 50}
    return settings | {"block_name_to_quantize": "model.layers", **fields}, method[1]


WEIGHT_ONLY = {
    "modelopt blocks": modelopt(
        "fp8_pb_wo", unpacked("fp8", 128, 128, shaped=lambda x: x[:, None, :, None])
    ),
    "modelopt int8": modelopt("W8A16", unpacked("int8", 1, shaped=torch.flatten)),
    "modelopt fp8 without inputs": modelopt("FP8", unpacked("fp8", None, shaped=torch.squeeze)),
    "auto-round gptq": auto_round("auto_round:auto_gptq", gptq()),
    "auto-round own": auto_round("auto_round", gptq(8, version=2, zeros=True)),
    "auto-round awq": auto_round("auto_round:auto_awq", awq(), sym=False),
    "fbgemm": ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, unpacked("fp8", 1)),
}


@pytest.mark.filterwarnings("ignore:.*with a bound")
@pytest.mark.parametrize("method", WEIGHT_ONLY.values(), ids=WEIGHT_ONLY)
def test_weights_are_exact_and_logits_match(stored, method, device):
    checkpoint = stored(method)
    model = checkpoint.load(device=device)
    checkpoint.assert_weights_match(model)
    checkpoint.assert_logits_match(model)


@pytest.mark.parametrize(
    ("method", "scale"),
    [
        (modelopt("FP8", unpacked("fp8", None, shaped=torch.squeeze, input_scale=0.25)), 0.25),
        (modelopt("FP8_PER_CHANNEL_PER_TOKEN", unpacked("fp8", 1, shaped=torch.flatten)), None),
        (
            (
                {"quant_method": "fp8", "activation_scheme": "static"},
                unpacked("fp8", None, scale="weight_scale_inv", activation_scale=0.5),
            ),
            0.5,
        ),
    ],
)
def test_fp8_activations(stored, method, scale):
    checkpoint = stored(method)
    model = checkpoint.load()
    checkpoint.assert_weights_match(model)
    found = {(m.weight.activations, m.weight.activation_scale) for m in quantised_layers(model)}
    assert found == {("fp8", scale)}


def test_modelopts_own_file_and_mixed_precision(stored):
    checkpoint = stored(WEIGHT_ONLY["modelopt int8"], layers=re.escape(Q))
    checkpoint.put(UP, WEIGHT_ONLY["modelopt blocks"][1])
    del checkpoint.config["quantization_config"]
    layers = {Q: {"quant_algo": "W8A16"}, UP: {"quant_algo": "FP8_PB_WO", "group_size": 128}}
    fields = {
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": layers,
        "kv_cache_quant_algo": None,
    }
    file = checkpoint.save() / "hf_quant_config.json"
    file.write_text(json.dumps({"producer": {"name": "modelopt"}, "quantization": fields}))
    checkpoint.assert_logits_match(checkpoint.load())
    file.write_text(json.dumps({"quantization": {"quant_algo": "NVFP4_SVD"}}))
    with pytest.raises(ValueError, match=r"quant_algo is 'NVFP4_SVD', expected .*weights='int4'"):
        checkpoint.load()


@pytest.mark.parametrize("key", [UP, r".*1\.mlp\.up.*", "1.mlp.up"])
def test_auto_rounds_changes_for_single_layers(stored, key):
    changes = {key: {"bits": 8, "group_size": 32}, V: {"bits": 16, "data_type": "float"}}
    checkpoint = stored(auto_round("auto_round:auto_gptq", gptq(), extra_config=changes))
    checkpoint.put(UP, gptq(8, group=32)[1])
    checkpoint.leave_dense(V)
    checkpoint.assert_logits_match(checkpoint.load())


@pytest.mark.parametrize("method", [compressed(), fp8(64), WEIGHT_ONLY["modelopt int8"]])
def test_the_scales_of_a_kv_cache_are_passed_over(stored, method):
    checkpoint = stored(method)
    checkpoint.settings["kv_cache_scheme"] = CACHE
    if groups := checkpoint.settings.get("config_groups"):
        groups["attention"] = {"targets": ["LlamaAttention"], "input_activations": CACHE}
    for name in "k_scale", "v_zero_point", "q_scale", "k_proj.k_scale", "v_proj.output_scale":
        checkpoint.tensors[f"model.layers.0.self_attn.{name}"] = torch.tensor([0.5])
    checkpoint.assert_logits_match(checkpoint.load())


def test_a_checkpoint_in_which_only_the_cache_is_quantised(stored):
    settings = {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": CACHE}
    checkpoint = stored((settings, None), layers="none")
    checkpoint.tensors["model.layers.0.self_attn.k_scale"] = torch.tensor([0.5])
    checkpoint.assert_logits_match(checkpoint.load())


@pytest.mark.parametrize(
    "entry",
    [
        *("v_proj", "_proj", "mlp.gate", "model.layers.1", "model.layers.0.", "layers.1", "mlp"),
        *(
            "model.layers.*.mlp",
            "model.layers.*.mlp.gate",
            r"model\.layers\.[01]\.self_attn",
            "lm|model",
        ),
    ],
)
def test_a_skip_list_means_what_it_does_in_transformers(entry):
    skipped = SkipList(Settings({"list": [entry]}, "config"), "list")
    for layer in 0, 1, 11:
        for name in "self_attn.v_proj", "mlp.gate", "mlp.gate_proj":
            name = f"model.layers.{layer}.{name}"
            assert skipped.has([name]) != should_convert_module(name, [entry]), name


@pytest.mark.parametrize(
    ("method", "changes", "message"),
    [
        (gptq(), {"bits": 3}, "bits is 3, expected 4 or 8"),
        (awq(), {"bits": 2}, "bits is 2, expected 4"),
        (WEIGHT_ONLY["auto-round gptq"], {"bits": 2}, "bits is 2, expected 4 or 8"),
        (gptq(), {"quant_method": "torchao"}, "quant_method is 'torchao'"),
    ],
)
def test_another_format_is_refused_with_the_remedy(stored, method, changes, message):
    checkpoint = stored(method, layers="none")
    checkpoint.settings |= changes
    with pytest.raises(ValueError, match=f"{message}.*the original model with weights='int4'"):
        checkpoint.load()


def test_gguf(llama, tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    for has_config, path in (False, tmp_path), (False, tmp_path / "model.gguf"), (True, tmp_path):
        if has_config:
            (tmp_path / "config.json").write_bytes((llama.folder / "config.json").read_bytes())
        with pytest.raises(ValueError, match=r"it is in GGUF.*weights='int4'"):
            linfuse.load_model(path)


@pytest.mark.parametrize(
    "fields", [{"model_type": "own"}, {"model_type": "llama", "architectures": ["OwnRewardModel"]}]
)
def test_custom_code(llama, tmp_path, fields):
    config = json.loads((llama.folder / "config.json").read_text()) | fields
    config["auto_map"] = {"AutoModel": "own.Model"}
    save(tmp_path, config, load_file(llama.folder / "model.safetensors"))
    with pytest.raises(ValueError, match=r"needs custom code.*trust_remote_code=True"):
        linfuse.load_model(tmp_path)


def published(name, **changes):
    """The config, with the sizes of a tiny model in place of its own."""

    def shrunk(fields):
        sizes = tiny_config(fields["model_type"]).to_dict()
        own = {
            k: sizes[k] for k, v in fields.items() if type(v) is int and type(sizes.get(k)) is int
        }
        parts = {key: shrunk(value) for key, value in fields.items() if key.endswith("t_config")}
        return fields | own | parts

    return shrunk(json.loads((PUBLISHED / f"{name}.json").read_text())) | changes


def check_published(folder, config, auto, make, round_inputs=None):
    """Against Transformers on the dequantised weights, with each layer's input rounded so."""
    dense = {key: value for key, value in config.items() if key != "quantization_config"}
    original = auto.from_config(AutoConfig.for_model(**dense), dtype=torch.float32).eval()
    original.save_pretrained(folder / "dense")
    tensors = load_file(folder / "dense/model.safetensors")
    for name, module in original.named_modules():
        if "_proj" in name and "modal" not in name and "vision" not in name:
            [key] = (
                key
                for key, value in tensors.items()
                if key.endswith(f"{name[name.index('layers') :]}.weight") and "vision" not in key
            )
            layer, parts = make(*tensors.pop(key).shape)
            tensors |= {key.removesuffix("weight") + part: value for part, value in parts.items()}
            module.weight.data = layer.weight()
            if name.endswith("k_proj"):
                tensors[key.replace("k_proj.weight", "k_scale")] = torch.ones(1)
            if round_inputs:
                module.register_forward_pre_hook(lambda _, x: round_inputs(*x))
    model, batch = (
        linfuse.load_model(save(folder, config, tensors), dtype="fp32"),
        as_batch(text_rows(None, 2)),
    )
    assert isinstance(model, type(original))
    assert quantised_layers(model)
    assert_logits_close(model(**batch).logits, original(**batch).logits, 1e-3)


def in_fp8(x):
    return (x / 0.25).clamp(-448, 448).to(torch.float8_e4m3fn).float() * 0.25


def in_int8(x):
    scale = x.abs().amax(-1, keepdim=True) / 127
    return (x / scale).round() * scale


@needs_published
def test_nvidias_llama(tmp_path):
    (tmp_path / "hf_quant_config.json").write_bytes(
        (PUBLISHED / "c02.hf_quant_config.json").read_bytes()
    )
    make = unpacked("fp8", None, shaped=torch.squeeze, input_scale=0.25)
    check_published(tmp_path, published("c02"), AutoModelForCausalLM, make, in_fp8)


@needs_published
def test_the_dense_layers_of_deepseek(tmp_path):
    config = published("c03", first_k_dense_replace=2)
    check_published(tmp_path, config, AutoModelForCausalLM, fp8(128)[1])


@needs_published
def test_devstral(tmp_path):
    config = published("c11")
    config["vision_config"] |= {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    make = unpacked("fp8", None, None, "weight_scale_inv", torch.squeeze, activation_scale=0.25)
    check_published(tmp_path, config, AutoModelForImageTextToText, make, in_fp8)


@needs_published
def test_exaone_with_the_scales_of_its_cache(tmp_path):
    config = published("c13", layer_types=["full_attention"] * 2)
    check_published(tmp_path, config, AutoModelForCausalLM, unpacked("int8", 1), in_int8)


@needs_published
def test_a_published_config_that_needs_custom_code(tmp_path):
    (tmp_path / "config.json").write_bytes((PUBLISHED / "c16.json").read_bytes())
    with pytest.raises(ValueError, match="needs custom code"):
        linfuse.load_model(tmp_path)
