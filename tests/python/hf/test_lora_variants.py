"""The options of LoraConfig that are plain LoRA at inference, and configs that people published."""

import dataclasses
import json
import re
from pathlib import Path

import pytest
import torch
from family_models import as_batch, text_rows, tiny_model
from family_table import family
from peft import LoraConfig
from peft.tuners.lora.layer import Linear
from peft.tuners.lora.variants import QALoraLinearVariant
from safetensors.torch import load_file, save_file
from tiny_models import base_model
from trained import assert_rows_match, trained

import linfuse

BASE = "__base__"
REFERENCE = Path(__file__).resolve().parents[4] / "shared/reference"
needs_reference = pytest.mark.skipif(not REFERENCE.is_dir(), reason="needs the public configs")
BLOCKS = {"target_modules_bd_a": ["o_proj"], "target_modules_bd_b": ["q_proj"], "nblocks": 4}


def check(folder, adapter, judge, plain, rows=None):
    model, rows = linfuse.load_model(folder, adapters={"a": adapter}), rows or text_rows(None, 2)
    with torch.no_grad():
        assert not torch.allclose(judge(**rows[0])[0], plain(**rows[0])[0], atol=1e-3)
        assert_rows_match(
            model(**as_batch(rows), adapter_names=["a", BASE])[0], [judge, plain], rows
        )


@pytest.mark.parametrize(
    "fields",
    [
        {"use_bdlora": BLOCKS, "target_modules": ["q_proj", "o_proj"]},
        {"monteclora_config": {"num_samples": 2}},
        {"velora_config": {"num_groups": 4}},
        {"use_qalora": True, "qalora_group_size": 4},
        {"target_modules": [], "target_parameters": ["q_proj.weight", "up_proj.weight"]},
        {
            "target_parameters": ["o_proj.weight"],
            "rank_pattern": {"o_proj.weight": 3},
            "target_modules": ["v_proj"],
        },
        *({"init_lora_weights": name} for name in (False, "orthogonal", "mica", "nora")),
    ],
    ids=str,
)
def test_a_variant(llama, tmp_path, fields):
    judge = trained(base_model(llama.folder), tmp_path, **fields)
    check(llama.folder, tmp_path, judge, base_model(llama.folder))


def test_qa_lora_as_on_a_gptq_base(llama, tmp_path, monkeypatch):
    # PEFT chooses it only for GPTQ's layers, which need another library.
    monkeypatch.setattr(Linear, "resolve_lora_variant", lambda *_, **__: QALoraLinearVariant())
    judge = trained(base_model(llama.folder), tmp_path, use_qalora=True, qalora_group_size=4)
    assert judge.model.model.layers[0].self_attn.q_proj.lora_A.default.weight.shape == (8, 12)
    check(llama.folder, tmp_path, judge, base_model(llama.folder))


def check_merged_form(folder, fields):
    """Early PEFT's, on q and v of a fused layer. No later PEFT reads it."""
    plain, merged, rank = tiny_model("gpt_neox"), tiny_model("gpt_neox"), fields["r"]
    plain.save_pretrained(folder / "base")
    tensors = {}
    for name, layer in merged.named_modules():
        if name.endswith("query_key_value"):
            a, b = 0.1 * torch.randn(2 * rank, 32), 0.1 * torch.randn(64, rank, 1)
            tensors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
            q, v = fields["lora_alpha"] / rank * torch.conv1d(a, b, groups=2).view(2, 32, 32)
            layer.weight.data += torch.cat([q, torch.zeros_like(q), v])
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(fields))
    check(folder / "base", folder, merged, plain)


def test_the_merged_form_of_early_peft(tmp_path):
    check_merged_form(tmp_path, {"r": 3, "lora_alpha": 5, "enable_lora": [True, False, True]})


def test_the_weight_of_a_conv1d_as_a_parameter(tiny, tmp_path):
    fields = {"target_modules": [], "target_parameters": ["attn.c_proj.weight"]}
    trained(base_model(tiny["gpt2"].folder), tmp_path, **fields)
    with pytest.raises(ValueError, match="target_parameters has the weight of a Conv1D"):
        tiny["gpt2"].load(adapters={"a": tmp_path})


def segformer():
    sizes = {"hidden_sizes": [8, 8, 8, 8], "depths": [1] * 4, "num_attention_heads": [1] * 4}
    return tiny_model("segformer", "ForSemanticSegmentation", **sizes, decoder_hidden_size=8)


# A tiny model of the family that each was trained on, or of one with the same names.
PUBLISHED = {
    **dict.fromkeys(["01", "09", "16", "17", "26"], lambda: tiny_model("llama")),
    **dict.fromkeys(["04", "05", "07"], lambda: tiny_model("gpt2")),
    "06": segformer,
    "08": lambda: tiny_model("gpt_neox"),
    "10": lambda: tiny_model("distilbert", "ForSequenceClassification", n_layers=6),
    "11": lambda: tiny_model("qwen3_moe"),
    "12": family("qwen3_5").model,
    "../published/a06": family("qwen3_5").model,
}
REFUSED = {"18": "KaSA", "20": "ADALORA", "21": "IA3", "23": "MLX", "24": "MLX", "25": "lora_alpha"}


@needs_reference
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config(tmp_path, name):
    text, make = (REFERENCE / f"adapter_configs/{name}.json").read_text(), PUBLISHED[name]
    known = {field.name for field in dataclasses.fields(LoraConfig) if field.init}
    fields = {key: value for key, value in json.loads(text).items() if key in known}
    if name == "06":  # by the names that Transformers now has
        fields["target_modules"] = ["q_proj", "v_proj"]
    make().save_pretrained(tmp_path / "base")
    judge = trained(make(), tmp_path, LoraConfig(**fields | {"inference_mode": False}))
    rows = None
    if name == "06":
        rows = [{"pixel_values": image} for image in torch.randn(2, 1, 3, 32, 32)]
        file = tmp_path / "adapter_model.safetensors"
        earlier = earlier_segformer_keys(file)
        save_file(earlier, file)
    (tmp_path / "adapter_config.json").write_text(text)
    check(tmp_path / "base", tmp_path, judge, make(), rows)


def earlier_segformer_keys(file):
    def earlier(key):
        key = re.sub(r"stages\.(\d)\.blocks", r"encoder.block.\1", key)
        return key.replace(".q_proj", ".self.query").replace(".v_proj", ".self.value")

    return {earlier(key): tensor.clone() for key, tensor in load_file(file).items()}


@needs_reference
def test_the_other_published_configs(llama, tmp_path):
    folder = REFERENCE / "adapter_configs"
    assert {path.stem for path in folder.glob("*.json")} <= {*PUBLISHED, *REFUSED, "02"}
    check_merged_form(tmp_path, json.loads((folder / "02.json").read_text()))
    for name, reason in REFUSED.items():
        (tmp_path / "adapter_config.json").write_bytes((folder / f"{name}.json").read_bytes())
        with pytest.raises(ValueError, match=reason):
            llama.load(adapters={"a": tmp_path})
