"""Checkpoints that are damaged, or that ask for what the kernels lack, are refused by name."""

import json
import logging
import os
import re
import shutil
import zipfile
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from stored_checkpoints import UP, Q, Stored, V, awq, compressed, fp8, gptq
from tiny_models import Checkpoint, save_model

import linfuse

GROUP = "config_groups.group_0"
EXPERTS = {"intermediate_size": 32, "num_key_value_heads": 2, "num_local_experts": 2}
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


def refused(message, error=ValueError):
    return pytest.raises(error, match=rf"^load_model: .*{re.escape(message)}")


def edit_config(folder, **fields):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | fields))


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama.folder, tmp_path / "model")


@pytest.mark.parametrize(
    ("method", "path", "value"),
    [
        (gptq(), "quant_method", "hqq"),
        (gptq(), "quant_method", None),
        (gptq(), "bits", 3),
        (gptq(), "bits", "4"),
        (gptq(), "group_size", 16),
        (gptq(), "group_size", 0),
        (gptq(), "checkpoint_format", "marlin"),
        (gptq(), "format", "bitblas"),
        (gptq(), "is_marlin_format", True),
        (gptq(), "pack_dtype", "int16"),
        (gptq(), "rotation", "hadamard"),
        (gptq(), "dynamic", ["v_proj"]),
        (awq(), "version", "gemv"),
        (awq(), "bits", 8),
        (awq(), "backend", "llm-awq"),
        (awq(), "modules_to_not_convert", "v_proj"),
        (fp8(), "fmt", "e5m2"),
        (fp8(), "activation_scheme", "tensor"),
        (fp8(), "weight_block_size", [128]),
        (fp8(), "weight_block_size", [0, 128]),
        (compressed(), "format", "marlin-24"),
        (compressed(), "format", "dense"),
        (compressed(), "transform_config", {"config_groups": {}}),
        (compressed(), "sparsity_config.format", "sparse-24-bitmask"),
        (compressed(), "config_groups", {}),
        (compressed(), f"{GROUP}.weights", None),
        (compressed(), f"{GROUP}.weights.num_bits", 2),
        (compressed(), f"{GROUP}.weights.type", "float"),
        (compressed(), f"{GROUP}.weights.strategy", "tensor_group"),
        (compressed(), f"{GROUP}.weights.group_size", 16),
        (compressed(), f"{GROUP}.weights.dynamic", True),
        (compressed(inputs={}), f"{GROUP}.input_activations.num_bits", 4),
        (compressed(), f"{GROUP}.output_activations", {"num_bits": 8}),
    ],
    ids=lambda value: "" if isinstance(value, tuple) else str(value),
)
def test_an_unsupported_setting(stored, method, path, value):
    checkpoint = stored(method, layers="none")
    *sections, key = path.split(".")
    fields = checkpoint.settings
    for section in sections:
        fields = fields.setdefault(section, {})
    fields[key] = value
    with refused(f"quantization_config.{path} is {value!r}, expected"):
        checkpoint.load()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("version", "stated", "actual"), [(1, "gptq_v2", "gptq"), (2, None, "gptq_v2")]
)
def test_gptq_of_the_other_version(stored, bits, version, stated, actual):
    checkpoint = stored(gptq(bits, version=version), layers=re.escape(V))
    checkpoint.settings["checkpoint_format"] = stated
    with refused(f"set checkpoint_format to {actual!r}"):
        checkpoint.load()


def test_every_field_that_gives_gptqs_version_counts(stored):
    checkpoint = stored(gptq(version=2, zeros=True), layers=re.escape(UP))
    checkpoint.settings["format"] = "gptq"
    with refused("checkpoint_format is 'gptq_v2' and quantization_config.format is 'gptq'"):
        checkpoint.load()
    del checkpoint.settings["checkpoint_format"]
    (checkpoint.save() / "quantize_config.json").write_text('{"checkpoint_format": "gptq_v2"}')
    with refused("quantize_config.checkpoint_format is 'gptq_v2' and quantization_config.format"):
        checkpoint.load()
    del checkpoint.settings["format"]
    checkpoint.assert_weights_match(checkpoint.load())


@pytest.mark.parametrize(
    ("pattern", "reason"),
    [
        ("(v_proj", "which is not a regular expression"),
        ("v{99999999999999999999}", "a regular expression that is too large"),
    ],
)
def test_a_broken_pattern(stored, pattern, reason):
    checkpoint = stored(compressed(), layers="none")
    checkpoint.settings["ignore"] = [f"re:{pattern}"]
    with refused(f"ignore has {pattern!r}, {reason}"):
        checkpoint.load()


@pytest.mark.parametrize(
    ("method", "suffix"),
    [
        (gptq(), "scales"),
        (gptq(), "qzeros"),
        (gptq(shuffle=True), "g_idx"),
        (awq(), "scales"),
        (fp8(), "weight_scale"),
        (fp8(128), "weight_scale_inv"),
        (compressed(), "weight_scale"),
        (compressed(), "weight_packed"),
        (compressed(zeros=True), "weight_zero_point"),
        (compressed(shuffle=True), "weight_g_idx"),
    ],
)
def test_a_missing_or_misshapen_tensor(stored, method, suffix):
    checkpoint = stored(method)
    tensor = checkpoint.tensors.pop(f"{V}.{suffix}")
    with refused(f"{V}.{suffix} is missing"):
        checkpoint.load()
    checkpoint.tensors[f"{V}.{suffix}"] = tensor.flatten().repeat(2)
    with refused(f"{V}.{suffix} has shape [{2 * tensor.numel()}], expected"):
        checkpoint.load()


@pytest.mark.parametrize("method", [compressed(), fp8()])
def test_a_dense_layer_that_is_not_listed_may_have_no_scale(stored, method):
    checkpoint = stored(method)
    checkpoint.leave_dense(V)
    checkpoint.assert_weights_match(checkpoint.load())
    checkpoint.tensors[f"{V}.weight_scale"] = torch.ones(1)
    with refused(V):
        checkpoint.load()


def test_a_static_scale_that_is_missing_or_zero(stored):
    checkpoint = stored(fp8())
    checkpoint.settings["activation_scheme"] = "static"
    checkpoint.tensors |= {f"{name}.input_scale": torch.tensor(1.0) for name in checkpoint.codes}
    checkpoint.tensors[f"{V}.input_scale"].zero_()
    with refused(f"{V}.input_scale is 0.0, expected a positive"):
        checkpoint.load()
    del checkpoint.tensors[f"{V}.input_scale"]
    with refused(f"{V}.input_scale is missing"):
        checkpoint.load()


@pytest.mark.parametrize(
    ("method", "suffix", "tensor", "message"),
    [
        (gptq(), "qweight", torch.zeros(24, 160), "qweight is torch.float32, expected torch.int32"),
        (gptq(), "g_idx", torch.full((192,), 3), "runs from 3 to 3, expected groups from 0 to 2"),
        (gptq(), "g_idx", torch.zeros(192, dtype=torch.int32), "g_idx"),
        (gptq(shuffle=True), "g_idx", torch.full((192,), -1), "runs from -1 to -1"),
        (gptq(), "scales", torch.full((3, 160), torch.nan), UP),
        (gptq(), "bias", torch.ones(160), f"no use for {UP}.bias"),
        (fp8(), "weight", torch.zeros(160, 192).to(torch.float8_e5m2), "is torch.float8_e5m2"),
        (compressed(), "weight_shape", torch.tensor([160, 2**40]), "but the config gives"),
        (compressed(), "weight_zero_point", torch.ones(160, 3), "no use for"),
        (compressed(), "weight_global_scale", torch.ones(1), "no use for"),
    ],
)
def test_a_tensor_with_the_wrong_contents(stored, method, suffix, tensor, message):
    checkpoint = stored(method)
    checkpoint.tensors[f"{UP}.{suffix}"] = tensor
    with refused(message):
        checkpoint.load()


def test_codes_without_a_quantisation_config(stored):
    checkpoint = stored(fp8(), layers=re.escape(Q))
    del checkpoint.config["quantization_config"]
    with refused(f"but the files hold {Q}.weight_scale"):
        checkpoint.load()
    del checkpoint.tensors[f"{Q}.weight_scale"]
    with refused(f"{Q}.weight is torch.float8_e4m3fn and has no scale"):
        checkpoint.load()


def test_a_quantised_embedding(stored):
    with refused("model.embed_tokens is not one"):
        stored(compressed(), layers=".*_proj|.*embed_tokens").load()


def test_an_activation_that_awq_rescaled(stored):
    checkpoint = stored(awq())
    checkpoint.tensors["model.layers.0.mlp.act_fn.scales"] = torch.ones(160)
    with refused("model.layers.0.mlp.act_fn is not one"):
        checkpoint.load()


@pytest.mark.parametrize("method", [gptq(), fp8(128), compressed()])
def test_quantised_experts_with_an_activation_that_moe_lacks(tmp_path, method):
    base = Checkpoint(save_model(tmp_path / "base", "mixtral", **EXPERTS, hidden_act="relu2"), {})
    with refused("experts.0.w1 is not one"):
        Stored(base, tmp_path, method, layers=r".*_proj|.*\.w\d").load()


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("vocab_size", 10**12, "embed_tokens.weight has shape [101, 48], but config.json gives"),
        ("intermediate_size", 71, "has shape [48, 70], but config.json gives [48, 71]"),
        ("num_hidden_layers", 10**9, "num_hidden_layers in config.json is 1000000000"),
        ("num_hidden_layers", 2000, "gives 2000 layers, and the files hold 20 tensors"),
        ("num_hidden_layers", -1, "gives -1 layers"),
        ("num_labels", 10**9, "num_labels in config.json is 1000000000"),
        ("num_hidden_layers", 20, "parameters, but the files hold only"),
        ("num_hidden_layers", 3, "no weights for model.layers.2"),
        ("hidden_size", -48, "can't use its config.json"),
        ("hidden_size", 2**70, "can't use its config.json"),
        ("hidden_size", "48", "can't use its config.json"),
        ("num_attention_heads", 0, "can't use its config.json"),
        ("text_config", 3, "can't use its config.json"),
        ("model_type", "unheard_of", "unheard_of"),
        ("dtype", "float64", "its type is torch.float64"),
        ("quantization_config", "gptq", "quantization_config is 'gptq', expected an object"),
        ("transformers_weights", "../model.safetensors", "inside the checkpoint's folder"),
    ],
)
def test_a_config_that_does_not_describe_the_files(folder, field, value, message):
    edit_config(folder, **{field: value})
    with refused(message):
        linfuse.load_model(folder)


def test_an_absurd_size_that_no_stored_tensor_shows(tmp_path):
    folder = save_model(tmp_path, "gptj", rotary_dim=4)
    edit_config(folder, n_positions=10**12)
    with refused("embed_positions take 16,000,000,000,000 bytes"):
        linfuse.load_model(folder)


@pytest.mark.parametrize(
    ("pattern", "rows", "message"),
    [
        (r"0\..*experts\.1\.w1", None, "no gate_proj of expert 1 in model.layers.0.mlp.experts"),
        (r"0\..*experts\.1\.w2", 5, "experts.1.w2.weight has shape [5, 32], expected [48, 32]"),
        (r"0\..*experts", None, "no weights for model.layers.0.mlp.experts"),
    ],
)
def test_missing_or_misshapen_experts(command, tmp_path, pattern, rows, message):
    folder = save_model(tmp_path / "base", "mixtral", **EXPERTS)
    tensors = load_file(folder / "model.safetensors")
    damaged = {key: tensors.pop(key) for key in list(tensors) if re.search(pattern, key)}
    tensors |= {key: tensor[:rows] for key, tensor in damaged.items() if rows}
    save_file({key: t.clone() for key, t in tensors.items()}, folder / "model.safetensors")
    with refused(message):
        linfuse.load_model(folder)
    assert message in command("quantize", folder, "--format", "fp8", "-o", tmp_path / "out")[2]


def test_a_missing_expert_that_transformers_would_merge(tmp_path):
    folder = save_model(tmp_path, "mixtral", **EXPERTS, hidden_act="relu2")
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.layers.0.block_sparse_moe.experts.1.w1.weight"]
    save_file({key: t.clone() for key, t in tensors.items()}, folder / "model.safetensors")
    with refused("gate_up_proj hold 4,608 values, but config.json gives"):
        linfuse.load_model(folder)


def test_a_generation_config_of_the_wrong_types(folder):
    (folder / "generation_config.json").write_text('{"max_new_tokens": "a"}')
    with refused("can't use its generation_config.json"):
        linfuse.load_model(folder)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}, "is damaged"),
        ({"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}, "can't be read: "),
    ],
)
def test_a_header_that_cannot_be_followed(folder, entry, message):
    header = json.dumps({"a": entry}).encode()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"123")
    with refused(f"model.safetensors {message}"):
        linfuse.load_model(folder)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "model.safetensors"])
def test_a_damaged_file(folder, file):
    content = (folder / file).read_bytes()
    for length in 0, 5, len(content) - 3:
        (folder / file).write_bytes(content[:length])
        with refused(f"{file} is {'not valid JSON' if 'json' in file else 'damaged'}"):
            linfuse.load_model(folder)
    (folder / file).write_text(LFS_POINTER)
    with refused(f"{file} is a Git LFS pointer"):
        linfuse.load_model(folder)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_a_missing_file(folder, file):
    with refused("it is a file, expected the folder", FileNotFoundError):
        linfuse.load_model(folder / file)
    (folder / file).unlink()
    with refused(f"it has no {file}", FileNotFoundError):
        linfuse.load_model(folder)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"a": print}, "holds more than tensors"),
        ([torch.ones(1)], "does not hold named tensors"),
        ({"a": torch.ones(1).expand(2**40)}, "bytes, more than all pytorch_model.bin"),
    ],
)
def test_a_pickle_of_something_else(folder, content, message):
    (folder / "model.safetensors").unlink()
    torch.save(content, folder / "pytorch_model.bin")
    with refused(message):
        linfuse.load_model(folder)


def test_a_pickle_that_is_truncated_or_too_old(folder):
    (folder / "model.safetensors").unlink()
    path = folder / "pytorch_model.bin"
    torch.save({"a": torch.ones(1000)}, path)
    path.write_bytes(path.read_bytes()[:2000])
    with refused("pytorch_model.bin is damaged"):
        linfuse.load_model(folder)
    torch.save({"a": torch.ones(1000)}, path, _use_new_zipfile_serialization=False)
    with refused("from before PyTorch 1.6"):
        linfuse.load_model(folder)


def test_a_pickle_that_was_compressed(folder):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    torch.save(tensors, folder / "plain.bin")
    with (
        zipfile.ZipFile(folder / "plain.bin") as plain,
        zipfile.ZipFile(folder / "pytorch_model.bin", "w", zipfile.ZIP_DEFLATED) as compressed,
    ):
        for name in plain.namelist():
            compressed.writestr(name, plain.read(name))
    with refused("pytorch_model.bin is compressed"):
        linfuse.load_model(folder)


@pytest.mark.parametrize(
    ("places", "error", "message"),
    [
        ({"a": "../outside.safetensors"}, ValueError, "inside the checkpoint's folder"),
        ({"a": "{outside}"}, ValueError, "inside the checkpoint's folder"),
        ({"a": 1}, ValueError, "names 1"),
        ({"a": "absent.safetensors"}, FileNotFoundError, "it has no absent.safetensors"),
        ({"a": "shard.safetensors"}, ValueError, "places a in shard.safetensors"),
        ([], ValueError, "has no weight_map"),
    ],
)
def test_a_bad_shard_index(folder, places, error, message):
    outside = shutil.copy(folder / "model.safetensors", folder.parent / "outside.safetensors")
    (folder / "model.safetensors").rename(folder / "shard.safetensors")
    index = json.dumps({"weight_map": places}).replace("{outside}", str(outside))
    (folder / "model.safetensors.index.json").write_text(index)
    with refused(message, error):
        linfuse.load_model(folder)


def truncate_weights(folder):
    os.truncate(folder / "model.safetensors", 10_000)


def point_outside(folder):
    (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    index = {"weight_map": {"lm_head.weight": "../outside.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize("words", ["generate -p w5", "quantize --format int8 -o out"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (truncate_weights, "model.safetensors is damaged"),
        (partial(edit_config, intermediate_size=71), "has shape"),
        (partial(edit_config, vocab_size=10**12), "has shape"),
        (partial(edit_config, num_hidden_layers=3), "no weights for"),
        (point_outside, "inside the checkpoint's folder"),
    ],
)
def test_a_command_prints_one_line(command, folder, monkeypatch, caplog, words, damage, message):
    monkeypatch.chdir(folder.parent)
    # Transformers logs to the stderr of the time it was imported, which `command` does not see.
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    damage(folder)
    before = set(folder.parent.iterdir())
    name, *options = words.split()
    status, output, errors = command(name, folder, *options)
    assert (status, output, caplog.messages) == (1, "", [])
    assert re.fullmatch(rf"linfuse: error: .*{message}.*\n", errors)
    assert set(folder.parent.iterdir()) == before
