"""linfuse quantize."""

import json
import re
import shutil
import signal
import sys

import family_table
import pytest
import torch
from family_models import as_batch, tiny_model
from safetensors.torch import load_file
from stored_checkpoints import (
    UP,
    Stored,
    assert_weights_equal,
    dequantised_weights,
    gptq,
    quantised_layers,
    save,
)
from tiny_models import assert_logits_close, random_tokens, save_model
from transformers import AutoModelForCausalLM

import linfuse
from linfuse._checkpoint import shard_writer, written_layers

FORMATS = {
    "int8": {},
    "int8 --zero-point": {"zero_point": True},
    "int8 --group-size 32": {"group_size": 32},
    "int8 --activations int8": {"activations": "int8"},
    "int4 --group-size 32": {"group_size": 32},
    "int4 --group-size 32 --zero-point": {"group_size": 32, "zero_point": True},
    "int4 --group-size channel --zero-point": {"group_size": "channel", "zero_point": True},
    "fp8": {},
    "fp8 --activations fp8": {"activations": "fp8"},
}


@pytest.fixture
def quantize(command, grouped, tmp_path):
    def quantize(options="int8", model=grouped.folder, output=tmp_path / "out"):
        return command("quantize", model, "-o", output, "--format", *options.split())

    return quantize


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def assert_transformers_agrees(folder, model):
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    logits = theirs(random_tokens()).logits  # The first call also decompresses the weights.
    assert_weights_equal(
        model, {n: theirs.get_submodule(n).weight for n in dequantised_weights(model)}
    )
    if not quantised_layers(model)[0].weight.activations:
        assert_logits_close(model(random_tokens()).logits, logits)


@pytest.mark.parametrize("options", FORMATS)
def test_it_stores_what_quantising_on_load_gives(quantize, grouped, tmp_path, options):
    assert quantize(options)[0] == 0
    model = linfuse.load_model(tmp_path / "out")
    on_load = linfuse.load_model(grouped.folder, options.split()[0], **FORMATS[options])
    assert torch.equal(model(random_tokens()).logits, on_load(random_tokens()).logits)
    assert_transformers_agrees(tmp_path / "out", model)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_fp8_in_groups_keeps_the_groups_of_its_inputs(quantize, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
    folder = save_model(tmp_path / "base", "llama", **sizes)
    assert quantize("fp8 --activations fp8 --group-size 128", folder)[0] == 0
    model = linfuse.load_model(tmp_path / "out")
    on_load = linfuse.load_model(folder, "fp8", activations="fp8", group_size=128)
    assert torch.equal(model(random_tokens()).logits, on_load(random_tokens()).logits)
    assert_transformers_agrees(tmp_path / "out", model)


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_tied_and_renamed_weights_and_odd_widths(quantize, tiny, tmp_path, family):
    assert quantize("int4 --group-size channel --zero-point", tiny[family].folder)[0] == 0
    assert_transformers_agrees(tmp_path / "out", linfuse.load_model(tmp_path / "out"))


@pytest.mark.parametrize(
    ("family", "fields", "obstacle"),
    [
        ("falcon", {}, "in FalconForCausalLM's layers"),
        ("gpt_bigcode", {}, "in GPTBigCodeForCausalLM's layers"),
        ("mixtral", {"intermediate_size": 32, "num_key_value_heads": 2}, "merges or splits"),
    ],
)
def test_it_writes_only_what_transformers_opens(quantize, tmp_path, family, fields, obstacle):
    folder = save_model(tmp_path / "base", family, **fields)
    status, _, errors = quantize("int4 --group-size channel --zero-point", folder)
    assert status == 1
    assert re.search(f"Transformers can't open int4 .*{obstacle}.* pass --format fp8", errors)
    assert quantize("fp8", folder)[0] == 0
    assert_transformers_agrees(tmp_path / "out", linfuse.load_model(tmp_path / "out"))


@pytest.mark.parametrize(
    ("name", "options", "dense"),
    [
        ("granitemoehybrid", "int8", "model.layers.0.mamba.out_proj"),
        ("qwen3_5", "int8", "model.visual.blocks.0.attn.qkv"),
        (
            "mistral3",
            "int4 --group-size 32",
            "model.vision_tower.transformer.layers.0.feed_forward.down_proj",
        ),
        ("roberta", "fp8", "classifier.out_proj"),
    ],
)
def test_what_stays_dense_in_other_classes(quantize, tmp_path, name, options, dense):
    tested = family_table.family(name)
    wider = {"text_config": {"intermediate_size": 64}} if name == "mistral3" else {}
    original = tiny_model(name, tested.task, **tested.fields, **wider)
    original.save_pretrained(tmp_path / "base")
    assert quantize(options, tmp_path / "base")[0] == 0
    model, batch = linfuse.load_model(tmp_path / "out"), as_batch(tested.rows(None, 1))
    assert isinstance(model.get_submodule(dense).weight, torch.Tensor)
    assert quantised_layers(model)
    theirs = type(original).from_pretrained(tmp_path / "out", dtype=torch.float32)
    assert_logits_close(model(**batch).logits, theirs(**batch).logits)


def test_int4_is_in_groups_of_64_by_default(quantize, tmp_path):
    folder = save_model(tmp_path / "base", "llama", hidden_size=128, intermediate_size=192)
    assert "14 layers in int4 in groups of 64" in quantize("int4", folder)[1]
    assert (
        linfuse.load_model(tmp_path / "out").model.layers[0].mlp.down_proj.weight.group_size == 64
    )


def test_a_large_result_is_sharded(quantize, tmp_path, monkeypatch):
    monkeypatch.setattr(shard_writer, "SHARD_BYTES", 200_000)
    assert quantize()[0] == 0
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    shards = [load_file(tmp_path / "out" / file) for file in set(index["weight_map"].values())]
    sizes = [sum(tensor.nbytes for tensor in shard.values()) for shard in shards]
    assert len(sizes) > 2
    assert max(sizes) <= 200_000
    assert sum(sizes) == index["metadata"]["total_size"]
    assert_transformers_agrees(tmp_path / "out", linfuse.load_model(tmp_path / "out"))


def test_the_report_gives_the_size_and_the_error(quantize, grouped, tmp_path):
    output = quantize("int4 --group-size 32")[1]
    before, after = (load_file(f / "model.safetensors") for f in (grouped.folder, tmp_path / "out"))
    sizes = [sum(tensor.nbytes for tensor in file.values()) / 2**20 for file in (after, before)]
    assert "Size: {:.1f} MiB, from {:.1f} MiB".format(*sizes) in output
    rounded = dequantised_weights(linfuse.load_model(tmp_path / "out"))
    ours, original = (
        torch.cat([weight.flatten() for weight in weights]).double()
        for weights in (rounded.values(), [before[f"{name}.weight"] for name in rounded])
    )
    assert f"Error: {(ours - original).norm() / original.norm():.2%} of the" in output


def test_it_shows_progress_only_on_a_terminal(quantize, monkeypatch):
    assert quantize()[2] == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert re.search(r"Quantising: +\d+%", quantize("int8 --overwrite")[2])


def test_the_tokenizer_is_copied_and_all_files_are_alike_in_permissions(
    quantize, grouped, tmp_path
):
    folder = shutil.copytree(grouped.folder, tmp_path / "base")
    assert "No tokenizer was found" in quantize(model=folder)[1]
    (folder / "additional_chat_templates").mkdir()
    copied = ["tokenizer.json", "chat_template.jinja", "additional_chat_templates/tool_use.jinja"]
    copied += ["LICENSE.md", "USE_POLICY.md"]
    for file in *copied, "pytorch_model.bin":
        (folder / file).write_text(file)
    assert "No tokenizer" not in quantize("int8 --overwrite", folder)[1]
    for file in *copied, "generation_config.json":
        assert (tmp_path / "out" / file).read_bytes() == (folder / file).read_bytes()
    assert not (tmp_path / "out/pytorch_model.bin").exists()
    assert len({path.stat().st_mode for path in (tmp_path / "out").rglob("*.*")}) == 1
    assert (tmp_path / "out").stat().st_mode == folder.stat().st_mode


def test_a_checkpoint_is_replaced_only_when_asked(quantize, tmp_path):
    (tmp_path / "out").mkdir()
    assert quantize()[0] == 0
    before = contents(tmp_path)
    status, _, errors = quantize("fp8")
    assert (status, contents(tmp_path)) == (1, before)
    assert "pass --overwrite" in errors
    assert quantize("fp8 --overwrite")[0] == 0
    assert quantised_layers(linfuse.load_model(tmp_path / "out"))[0].weight.format == "fp8"
    assert contents(tmp_path).keys() == before.keys()


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("notes", "is not a checkpoint"),
        ("app", "is not a checkpoint"),
        ("no_weights", "is not a checkpoint"),
        ("linked_to", "holds model.safetensors of the model that is being read"),
        ("notes/a.txt", "is a file"),
        ("base", "holds the model that is being read"),
        ("link", "holds the model that is being read"),
        (".", "holds the model that is being read"),
        ("here", "is in use"),
    ],
)
def test_overwrite_spares_other_things(quantize, grouped, tmp_path, monkeypatch, output, message):
    folder = shutil.copytree(grouped.folder, tmp_path / "base")
    (tmp_path / "link").symlink_to(folder)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/a.txt").write_text("a")
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "here"))
    save(tmp_path / "app", {"port": 80}, {})
    shutil.copytree(folder, tmp_path / "no_weights", ignore=shutil.ignore_patterns("model.*"))
    shutil.copytree(folder, tmp_path / "linked_to")
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors").symlink_to(tmp_path / "linked_to/model.safetensors")
    before = contents(tmp_path)
    status, _, errors = quantize("int8 --overwrite", folder, tmp_path / output)
    assert (status, contents(tmp_path)) == (1, before)
    assert message in errors


def test_the_output_may_be_inside_the_models_folder(quantize, grouped, tmp_path):
    folder = shutil.copytree(grouped.folder, tmp_path / "base")
    assert [quantize("int8 --overwrite", folder, folder / "out")[0] for _ in range(2)] == [0, 0]


def test_under_nohup_it_outlives_the_terminal(quantize, monkeypatch):
    monkeypatch.setattr(
        shard_writer.ShardWriter, "finish", lambda _: signal.raise_signal(signal.SIGHUP)
    )
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert quantize()[0] == 0
    finally:
        signal.signal(signal.SIGHUP, previous)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_stopping_it_leaves_what_was_there(quantize, tmp_path, monkeypatch, stop):
    assert quantize()[0] == 0
    before = contents(tmp_path)
    monkeypatch.setattr(shard_writer, "SHARD_BYTES", 200_000)
    monkeypatch.setattr(shard_writer.ShardWriter, "finish", lambda _: signal.raise_signal(stop))
    # A shell's background jobs start with SIGINT ignored, and those of nohup with SIGHUP.
    unignored = signal.default_int_handler if stop == signal.SIGINT else lambda *_: None
    previous = signal.signal(stop, unignored)
    try:
        assert quantize("fp8 --overwrite")[0] == 130
    finally:
        signal.signal(stop, previous)
    assert contents(tmp_path) == before


def test_what_it_cannot_quantise_leaves_nothing(quantize, grouped, tiny, tmp_path):
    config = json.loads((grouped.folder / "config.json").read_text())
    tensors = load_file(grouped.folder / "model.safetensors")
    nan = {f"{UP}.weight": torch.full((160, 192), torch.nan)}
    partial = {key: tensor for key, tensor in tensors.items() if key != "model.norm.weight"}
    nan_norm = {"model.norm.weight": torch.full((192,), torch.nan)}
    cases = [
        ("int8", save(tmp_path / "norm", config, tensors | nan_norm), "norm.weight has non-finite"),
        ("int8", save(tmp_path / "nan", config, tensors | nan), UP),
        ("int8", save(tmp_path / "partial", config, partial), "no weights for model.norm.weight"),
        ("int8", Stored(grouped, tmp_path, gptq()).save(), "already quantised"),
        ("int8", tiny["gpt2"].folder, "Conv1D"),
        ("int8", tmp_path / "absent", "does not exist"),
        ("int4", grouped.folder, "160 inputs.* groups of 64; pass --group-size 32 or channel"),
        ("int4 --group-size 48", grouped.folder, "group_size is 48"),
        ("int4 --group-size -1", grouped.folder, "expected a positive integer or `channel`"),
        ("int4 --activations int8", grouped.folder, "activations"),
        ("fp8 --zero-point", grouped.folder, "zero.point"),
        ("dense", grouped.folder, "invalid choice"),
    ]
    before = contents(tmp_path)
    for options, model, message in cases:
        status, output, errors = quantize(options, model)
        assert status != 0
        assert re.fullmatch(rf"linfuse: error: .*{message}.*\n", errors)
        assert (output, contents(tmp_path)) == ("", before)


def test_a_format_that_compressed_tensors_lacks_is_refused_by_name(
    command, llama, tmp_path, monkeypatch
):
    monkeypatch.delitem(written_layers._CODE_TYPES, "int4")
    status, _, error = command("quantize", llama.folder, "--format", "int4", "-o", tmp_path / "out")
    assert status == 1
    assert "int4 can't be written as compressed-tensors, expected one of int8, fp8" in error
    assert not list(tmp_path.iterdir())
