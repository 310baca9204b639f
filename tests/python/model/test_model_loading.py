"""load_model's options and refusals, and what the model it returns can't do."""

import copy
import json
import pickle
import shutil
import subprocess
import sys
import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import MIXED, assert_logits_close, random_tokens

import linfuse


def test_importing_linfuse_does_not_import_transformers():
    code = "import sys, linfuse, linfuse.nn, linfuse.cli; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_without_adapters_it_is_the_transformers_model(llama):
    model = linfuse.load_model(str(llama.folder))
    original = transformers.AutoModelForCausalLM.from_pretrained(llama.folder)
    assert isinstance(model, transformers.LlamaForCausalLM)
    assert not model.training
    tokens = random_tokens()
    ours, theirs = (m(tokens, labels=tokens, output_hidden_states=True) for m in (model, original))
    assert_logits_close(ours.logits, theirs.logits)
    torch.testing.assert_close(ours.loss, theirs.loss)
    assert len(ours.hidden_states) == len(theirs.hidden_states)


def test_the_default_dtype_is_the_checkpoints(llama, tmp_path):
    original = transformers.AutoModelForCausalLM.from_pretrained(llama.folder, dtype=torch.bfloat16)
    original.save_pretrained(tmp_path)
    assert linfuse.load_model(tmp_path, "int8")(random_tokens()).logits.dtype == torch.bfloat16


@pytest.mark.parametrize("weights", [None, "int8"])
def test_a_tied_head_shares_the_embedding(llama, weights, device):
    model = llama.load(weights=weights, device=device)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert {parameter.device.type for parameter in model.parameters()} == {device}


def test_int8_keeps_no_float_copy_of_a_block(llama):
    model = llama.load(weights="int8")
    assert [name for name, p in model.named_parameters() if p.dim() > 1] == [
        "model.embed_tokens.weight"
    ]


def test_dropping_the_model_frees_it_without_the_garbage_collector(llama):
    model = llama.load(weights="int8")
    model.generate(random_tokens(), adapter_names=MIXED, max_new_tokens=2)
    weight = weakref.ref(model.model.layers[0].self_attn.qkv_proj.weight)
    del model
    assert weight() is None


def test_state_dict_carries_every_weight(llama):
    source, target = llama.load(weights="int8"), llama.load(weights="int8")
    target.load_state_dict({k: torch.ones_like(v) for k, v in source.state_dict().items()})
    tokens = random_tokens()
    assert not torch.equal(target(tokens).logits, source(tokens).logits)
    target.load_state_dict(source.state_dict())
    assert torch.equal(target(tokens).logits, source(tokens).logits)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"weights": "int3"}, ValueError, "int3"),
        ({"dtype": torch.float64}, ValueError, "dtype is torch.float64"),
        ({"dtype": "bf16"}, ValueError, "dtype is 'bf16'"),
        ({"device": "gpu"}, ValueError, "device is 'gpu'"),
        ({"device": "meta"}, ValueError, "device is 'meta'"),
        ({"device": "cuda:99"}, ValueError, "cuda:99"),
        ({"slots": 0}, ValueError, "slots"),
        ({"max_rank": 0}, ValueError, "max_rank"),
        ({"adapters": ["folder"]}, TypeError, "adapters is"),
        ({"adapters": {"a": "absent"}}, FileNotFoundError, "adapter 'a': absent is not a folder"),
        ({}, FileNotFoundError, "does not exist"),
    ],
)
def test_bad_options_are_refused_before_the_checkpoint_is_read(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        linfuse.load_model(tmp_path / "absent", **options)


def test_an_adapter_is_not_a_model(llama):
    with pytest.raises(ValueError, match="holds an adapter"):
        linfuse.load_model(llama.adapters["wide"])


def test_a_quantised_checkpoint_is_refused(llama, tmp_path):
    config = json.loads((llama.folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "hqq"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"already quantised.*hqq"):
        linfuse.load_model(tmp_path)


def test_a_missing_weight_is_not_filled_with_noise(llama, tmp_path):
    shutil.copy(llama.folder / "config.json", tmp_path)
    tensors = load_file(llama.folder / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, tmp_path / "model.safetensors", metadata={"format": "pt"})
    with pytest.raises(ValueError, match=r"no weights for model\.layers\.1\.mlp\.up_proj"):
        linfuse.load_model(tmp_path)


def test_conversions_copies_and_saving_are_refused_and_change_nothing(llama, tmp_path):
    model = llama.load(weights="int8")
    before = model(random_tokens(), adapter_names=MIXED).logits
    for convert in (model.half, lambda: model.to("meta"), lambda: model.to(torch.bfloat16)):
        with pytest.raises(RuntimeError, match=r"pass dtype and device to linfuse\.load_model"):
            convert()
    for duplicate in (copy.copy, copy.deepcopy, pickle.dumps):
        with pytest.raises(TypeError, match="can't be copied or pickled"):
            duplicate(model)
    with pytest.raises(NotImplementedError, match="can't be saved"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    assert torch.equal(model.to("cpu").float()(random_tokens(), adapter_names=MIXED).logits, before)
