"""load_model's options and refusals, and what the model it returns can't do."""

import copy
import itertools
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
from stored_checkpoints import assert_weights_equal, quantised_layers
from tiny_models import MIXED, assert_logits_close, random_tokens, save_model

import linfuse


def test_importing_linfuse_does_not_import_transformers():
    code = "import sys, linfuse, linfuse.nn, linfuse._cli; sys.exit('transformers' in sys.modules)"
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
        ({"dtype": "int8"}, ValueError, "dtype is 'int8'"),
        ({"device": "gpu"}, ValueError, "device is 'gpu'"),
        ({"device": "meta"}, ValueError, "device is meta"),
        ({"device": "cuda:99"}, ValueError, "cuda:99"),
        ({"slots": 0}, ValueError, "slots"),
        ({"head_slots": -1}, ValueError, "head_slots"),
        ({"weights": "int4", "group_size": 48}, ValueError, "group_size"),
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


@pytest.mark.parametrize(
    "options",
    [
        {"format": "int4", "group_size": 32, "zero_point": True},
        {"format": "int8", "activations": "int8"},
        {"format": "fp8"},
    ],
    ids=str,
)
def test_quantising_on_load_is_pack(llama, options, device):
    others = {name: value for name, value in options.items() if name != "format"}
    model = llama.load(weights=options["format"], device=device, **others)
    expected = {
        key.removesuffix(".weight"): linfuse.pack(weight, **options).dequantize()
        for key, weight in load_file(llama.folder / "model.safetensors").items()
        if "_proj" in key
    }
    assert_weights_equal(model, expected)
    assert {m.weight.activations for m in quantised_layers(model)} == {options.get("activations")}


@pytest.mark.parametrize("shards", [1, 3])
def test_a_pickled_checkpoint(llama, tmp_path, shards):
    original = transformers.AutoModelForCausalLM.from_pretrained(llama.folder)
    shutil.copy(llama.folder / "config.json", tmp_path)
    state = original.state_dict()
    files = [f"part-{i}.bin" for i in range(shards)] if shards > 1 else ["pytorch_model.bin"]
    places = dict(zip(state, itertools.cycle(files)))
    for file in files:
        part = {key: state[key] for key in state if places[key] == file}
        torch.save(part, tmp_path / file)
    if shards > 1:
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    model = linfuse.load_model(tmp_path)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert_logits_close(model(random_tokens()).logits, original(random_tokens()).logits)


def test_experts_that_transformers_merges(tmp_path):
    fields = {"intermediate_size": 32, "num_key_value_heads": 2, "num_local_experts": 4}
    folder = save_model(tmp_path, "mixtral", **fields)
    assert any(".experts.3.w1." in key for key in load_file(folder / "model.safetensors"))
    original = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model = linfuse.load_model(folder)
    assert_logits_close(model(random_tokens()).logits, original(random_tokens()).logits)


def test_keys_may_lack_the_models_prefix(tiny, tmp_path):
    shutil.copy(tiny["gpt2"].folder / "config.json", tmp_path)
    tensors = load_file(tiny["gpt2"].folder / "model.safetensors")
    short = {key.removeprefix("transformer."): tensor for key, tensor in tensors.items()}
    save_file(short, tmp_path / "model.safetensors")
    ours, theirs = linfuse.load_model(tmp_path), tiny["gpt2"].load()
    assert torch.equal(ours(random_tokens()).logits, theirs(random_tokens()).logits)


def test_the_generation_config_is_read(llama, tmp_path):
    folder = shutil.copytree(llama.folder, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"eos_token_id": [5, 6]}')
    assert linfuse.load_model(folder).generation_config.eos_token_id == [5, 6]
    (folder / "generation_config.json").unlink()
    assert linfuse.load_model(folder).generation_config.eos_token_id == 2


def test_the_files_may_change_once_it_is_loaded(llama, tmp_path):
    folder = shutil.copytree(llama.folder, tmp_path / "model")
    model = linfuse.load_model(folder)
    before = model(random_tokens()).logits
    with (folder / "model.safetensors").open("r+b") as file:
        file.write(bytes((folder / "model.safetensors").stat().st_size))
    assert torch.equal(model(random_tokens()).logits, before)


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
