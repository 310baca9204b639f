"""A checkpoint that is written while it is read gives one version, whole, or an error."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from tiny_models import random_tokens, save_model
from transformers import AutoModelForCausalLM

import linfuse
from linfuse._checkpoint.tensor_files import StoredTensor
from linfuse._hf.checkpoint import reader

WEIGHTS = "model.safetensors"


def logits(folder):
    return linfuse.load_model(folder)(random_tokens()).logits


def changed(file):
    return pytest.raises(ValueError, match=rf"{file}\S* changed while it was being read")


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Of 14 MiB, because a small file may be read at once and hide a mixture."""
    sizes = {"hidden_size": 384, "intermediate_size": 1152, "tie_word_embeddings": False}
    return save_model(tmp_path_factory.mktemp("large"), "llama", **sizes)


@pytest.fixture
def versions(large, tmp_path):
    """Two folders with files of the same names and sizes, and other weights."""

    def versions(kind="whole"):
        model = AutoModelForCausalLM.from_pretrained(large).requires_grad_(False)
        folders = tmp_path / "old", tmp_path / "new"
        for folder in folders:
            model.save_pretrained(folder, max_shard_size="5MB" if kind == "shards" else "1GB")
            if kind == "pickle":
                (folder / WEIGHTS).unlink()
                torch.save(model.state_dict(), folder / "pytorch_model.bin")
            for parameter in model.parameters():
                parameter.data = -parameter.data
        return folders

    return versions


@pytest.fixture
def midway(monkeypatch):
    """Runs an action once, when some tensors have been read and others have not."""

    def midway(action):
        slabs, reads = StoredTensor.slabs, []

        def counted(tensor):
            reads.append(tensor.name)
            if len(reads) == 3:
                action()
            return slabs(tensor)

        monkeypatch.setattr(StoredTensor, "slabs", counted)

    return midway


@pytest.mark.parametrize(("kind", "file"), [("whole", WEIGHTS), ("pickle", "pytorch_model.bin")])
def test_a_file_that_is_renamed_over(versions, midway, kind, file):
    old, new = versions(kind)
    expected = logits(old)
    midway(lambda: (new / file).replace(old / file))
    assert torch.equal(logits(old), expected)
    assert not torch.equal(logits(old), expected)


@pytest.mark.parametrize(("kind", "file"), [("whole", WEIGHTS), ("pickle", "pytorch_model.bin")])
@pytest.mark.parametrize("how", ["copied over", "copied with its old time", "truncated"])
def test_a_file_that_is_rewritten_in_place(versions, midway, kind, file, how):
    old, new = versions(kind)
    status = (old / file).stat()

    def rewrite():
        (old / file).write_bytes(b"" if how == "truncated" else (new / file).read_bytes())
        if how == "copied with its old time":
            os.utime(old / file, ns=(status.st_atime_ns, status.st_mtime_ns))

    midway(rewrite)
    with changed(file):
        logits(old)


def test_shards_that_are_all_replaced(versions, midway):
    old, new = versions("shards")
    expected = logits(old)
    midway(lambda: [path.replace(old / path.name) for path in list(new.iterdir())])
    assert torch.equal(logits(old), expected)


@pytest.mark.parametrize("first", ["config.json", "model-00001-*"])
def test_a_writer_that_was_midway_when_the_files_were_opened(versions, midway, first):
    old, new = versions("shards")
    written = next(new.glob(first))
    written.replace(old / written.name)
    midway(lambda: [path.replace(old / path.name) for path in list(new.iterdir())])
    with changed(""):
        logits(old)


@pytest.mark.parametrize(
    "file", ["config.json", "generation_config.json", "quantize_config.json", "model.*.json"]
)
def test_a_file_that_changes_while_the_others_are_opened(versions, monkeypatch, file):
    old, _ = versions("shards")
    open_tensors = reader.open_tensors

    def open_and_write(source):
        tensors = open_tensors(source)
        path = next(old.glob(file), old / file)
        path.write_text(json.dumps(json.loads(path.read_text())) if path.exists() else "{}")
        return tensors

    monkeypatch.setattr(reader, "open_tensors", open_and_write)
    with changed(file.partition("*")[0]):
        logits(old)


def test_a_folder_that_quantize_overwrites(versions, midway, command, tmp_path):
    def quantize(source):
        options = "--format", "int8", "--overwrite", "-o", tmp_path / "out"
        assert command("quantize", source, *options)[0] == 0

    old, new = versions()
    quantize(old)
    expected = logits(tmp_path / "out")
    midway(lambda: quantize(new))
    assert torch.equal(logits(tmp_path / "out"), expected)
    assert not torch.equal(logits(tmp_path / "out"), expected)


def test_quantize_writes_nothing_from_a_file_that_is_rewritten(versions, midway, command, tmp_path):
    old, new = versions()
    midway(lambda: shutil.copyfile(new / WEIGHTS, old / WEIGHTS))
    status, _, errors = command("quantize", old, "--format", "int8", "-o", tmp_path / "out")
    assert (status, sorted(tmp_path.iterdir())) == (1, [new, old])
    assert f"{WEIGHTS} changed while it was being read" in errors


def test_a_loaded_model_keeps_no_file_open(versions):
    old, _ = versions("shards")
    model = linfuse.load_model(old)
    opened = [path.resolve() for path in Path("/proc/self/fd").iterdir()]
    assert [path for path in opened if path.is_relative_to(model.name_or_path)] == []


def test_a_pickle_of_views_into_shared_storages(versions):
    old, _ = versions("pickle")
    expected = logits(old)
    tensors = torch.load(old / "pytorch_model.bin")
    for name, tensor in tensors.items():
        padded = torch.cat([torch.ones_like(tensor), tensor])
        if "mlp" in name and tensor.ndim == 2:
            padded = padded.T.contiguous().T
        tensors[name] = padded[len(tensor) :]
    extras = {"empty": torch.ones(0), "nested": [torch.ones(3)]}
    torch.save(extras | tensors, old / "pytorch_model.bin")
    assert torch.equal(logits(old), expected)
