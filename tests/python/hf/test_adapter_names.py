"""An adapter's keys find their modules whichever class and version saved them."""

import json
import re
import warnings

import pytest
import torch
from family_models import as_batch, text_rows, tiny_model
from family_table import family
from safetensors.torch import load_file, save_file
from tiny_models import base_model
from trained import assert_rows_match, trained
from transformers import AutoModel, AutoModelForCausalLM

import linfuse

pytestmark = pytest.mark.filterwarnings("error:.*the config selects")
TARGETS = {"target_modules": ["q_proj", "down_proj"], "modules_to_save": ["input_layernorm"]}


def check(base, adapter, judge, rows, **options):
    model = linfuse.load_model(base, adapters={"a": adapter}, **options)
    assert_rows_match(model(**as_batch(rows), adapter_names="a")[0], [judge] * len(rows), rows)


def edit(folder, rename=lambda key: key, added=None, **fields):
    file, config = folder / "adapter_model.safetensors", folder / "adapter_config.json"
    before = load_file(file)
    after = {rename(key): tensor.clone() for key, tensor in before.items()} | (added or {})
    assert after.keys() != before.keys() or fields
    save_file(after, file)
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))


@pytest.mark.parametrize("name", ["qwen3_5", "llama4"])
def test_between_a_language_model_and_the_class_with_its_towers(tmp_path, name):
    base, whole = tmp_path / "base", family(name).model()
    whole.save_pretrained(base)
    judge = trained(AutoModelForCausalLM.from_pretrained(base), tmp_path / "text", **TARGETS)
    check(base, tmp_path / "text", judge, text_rows(None, 2))
    judge = trained(whole, tmp_path / "whole", target_modules=r".*language_model.*(q|down)_proj")
    check(base, tmp_path / "whole", judge, text_rows(None, 2), model_class=AutoModelForCausalLM)


def test_a_tower_that_the_chosen_class_lacks(tmp_path):
    """Its factors are left out if Transformers knows that the class has no use for the tower."""
    for name in "qwen3_5", "llama4":
        family(name).model().save_pretrained(tmp_path / name)
    options = {"model_class": AutoModelForCausalLM}
    judge = trained(family("qwen3_5").model(), tmp_path, target_modules="all-linear")
    check(tmp_path / "qwen3_5", tmp_path, judge, text_rows(None, 2), **options)
    trained(family("llama4").model(), tmp_path, target_modules=["q_proj"])
    with pytest.raises(
        ValueError, match=r"no module named vision_model.*Llama4ForCond.*model_class"
    ):
        linfuse.load_model(tmp_path / "llama4", adapters={"a": tmp_path}, **options)


@pytest.mark.parametrize(
    ("name", "paths"),
    [
        (
            "gemma3",
            {
                "model.language_model": "language_model.model",
                "model.vision_tower": "vision_tower.vision_model",
            },
        ),
        ("gemma3", {"model.vision_tower": "model.vision_tower.vision_model"}),
        ("qwen2_5_vl", {"model.language_model": "model", "model.visual": "visual"}),
    ],
    ids=str,
)
def test_the_paths_of_earlier_versions(tmp_path, name, paths):
    def earlier(key):
        for new, old in paths.items():
            key = key.replace(f"base_model.model.{new}.", f"base_model.model.{old}.")
        return key

    whole = family(name).model()
    whole.save_pretrained(tmp_path / "base")
    judge = trained(whole, tmp_path, **TARGETS)
    edit(tmp_path, earlier)
    check(tmp_path / "base", tmp_path, judge, family(name).rows(None, 1))


def test_between_a_backbone_and_the_model_around_it(llama, tmp_path):
    backbone, whole = AutoModel.from_pretrained(llama.folder), base_model(llama.folder)
    whole.model = backbone  # which PEFT changes in place
    trained(backbone, tmp_path / "backbone", task_type="FEATURE_EXTRACTION", **TARGETS)
    check(llama.folder, tmp_path / "backbone", whole, text_rows(None, 2))
    whole = base_model(llama.folder)
    trained(whole, tmp_path / "whole", **TARGETS)
    check(llama.folder, tmp_path / "whole", whole.model, text_rows(None, 2), model_class=AutoModel)


def test_tinkers_name_for_the_head(llama, tmp_path):
    judge = trained(
        base_model(llama.folder), tmp_path, save=False, target_modules=r".*_proj|lm_head"
    )
    edit(
        tmp_path,
        lambda key: key.replace("lm_head", "model.unembed_tokens"),
        target_modules="all-linear",
    )
    check(llama.folder, tmp_path, judge, text_rows(None, 2))


def test_projections_that_gemma4_no_longer_builds(tmp_path):
    base = family("gemma4_text").model()
    base.save_pretrained(tmp_path / "base")
    judge = trained(base, tmp_path, target_modules=["k_proj"])

    def add(layer):
        name = f"base_model.model.model.layers.{layer}.self_attn.k_proj"
        shapes = {"lora_A": (8, 32), "lora_B": (32, 8)}
        edit(tmp_path, added={f"{name}.{k}.weight": torch.ones(v) for k, v in shapes.items()})

    add(3)
    check(tmp_path / "base", tmp_path, judge, text_rows(None, 2))
    add(4)
    with pytest.raises(ValueError, match=r"no module named model\.layers\.4"):
        check(tmp_path / "base", tmp_path, judge, text_rows(None, 2))


@pytest.mark.parametrize(
    ("base", "warns"),
    [
        ("team/Tiny-1B-Instruct", False),
        ("mirror/tiny-1b-instruct-bnb-4bit", False),
        ("C:\\models\\Tiny-1B-Instruct\\", False),
        ("/cache/models--team--Tiny-1B-Instruct/snapshots/0123abc", False),
        (None, False),
        ("team/Tiny-1B", True),
        ("/cache/models--team--Tiny-1B/snapshots/0123abc", True),
    ],
)
def test_another_base_gets_a_warning(tmp_path, base, warns):
    folder, original = tmp_path / "Tiny-1B-Instruct-AWQ", tiny_model("llama")
    original.save_pretrained(folder)
    trained(original, tmp_path)
    edit(tmp_path, base_model_name_or_path=base)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        linfuse.load_model(folder).load_adapter("a", tmp_path)
    found = [
        w for w in caught if re.match(f"adapter 'a' was trained on .*{folder}", str(w.message))
    ]
    assert [w.filename for w in found] == [__file__] * warns


@pytest.mark.filterwarnings("error:.*was trained on")
def test_a_quantised_copy_knows_its_original(command, llama, tmp_path):
    assert command("quantize", llama.folder, "--format", "int8", "-o", tmp_path / "small")[0] == 0
    assert list(linfuse.load_model(tmp_path / "small", adapters=llama.adapters).peft_config)
    assert str(llama.folder.parent) not in (tmp_path / "small/config.json").read_text()
