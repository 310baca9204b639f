"""What linfuse quantize leaves: who may read it, when it is on disk, and what opens it."""

import os
import shutil
import stat
import struct
from pathlib import Path

import pytest
import torch
import transformers
from stored_checkpoints import dequantised_weights
from tiny_models import assert_logits_close, random_tokens, save_model
from transformers import AutoConfig, AutoModelForImageTextToText

import linfuse
from linfuse._checkpoint import shard_writer

TEXT = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
VISION |= {"image_size": 28, "patch_size": 14}
TOWERS = {
    "gemma3": {
        "text_config": TEXT | {"head_dim": 16},
        "vision_config": VISION | {"num_attention_heads": 2},
        "mm_tokens_per_image": 4,
        "image_token_index": 127,
    },
    "mllama": {
        "text_config": TEXT | {"cross_attention_layers": [1]},
        "vision_config": VISION
        | {"attention_heads": 2, "num_global_layers": 1, "vision_output_dim": 64}
        | {"intermediate_layers_indices": [0]},
    },
}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def quantize(command, llama, out):
    def quantize(options="int8", model=llama.folder, output=out):
        arguments = model, "--overwrite", "-o", output, "--format", *options.split()
        status, _, errors = command("quantize", *arguments)
        return errors if status else None

    return quantize


@pytest.fixture
def umask():
    before = os.umask(0o022)
    yield os.umask
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def modes(folder):
    return {mode(path) for path in folder.iterdir()}


def test_a_new_folder_follows_the_umask(quantize, out, umask):
    umask(0o027)
    assert quantize() is None
    assert (mode(out), modes(out)) == (0o750, {0o640})


@pytest.mark.parametrize("wanted", [0o700, 0o2775])
def test_a_folder_keeps_its_mode(quantize, out, umask, wanted):
    out.mkdir()
    out.chmod(wanted)
    for _ in "empty", "a checkpoint":
        assert quantize() is None
        assert (mode(out), modes(out)) == (wanted, {0o644})


def test_files_keep_their_modes_and_new_shards_take_the_weights(quantize, out, umask, monkeypatch):
    assert quantize() is None
    (out / "model.safetensors").chmod(0o600)
    (out / "config.json").chmod(0o664)
    monkeypatch.setattr(shard_writer, "SHARD_BYTES", 20_000)
    assert quantize() is None
    assert {mode(path) for path in out.glob("model-*")} == {0o600}
    assert (mode(out / "config.json"), mode(out / "generation_config.json")) == (0o664, 0o644)


def test_a_shared_folder_keeps_its_group_and_gives_it_to_the_files(quantize, out):
    others = [4321] if os.geteuid() == 0 else sorted({*os.getgroups()} - {os.getegid()})
    if not others:
        pytest.skip("needs a second group")
    out.mkdir()
    os.chown(out, -1, others[0])
    out.chmod(0o2770)
    assert quantize() is None
    assert {path.stat().st_gid for path in (out, *out.iterdir())} == {others[0]}


def test_a_folder_keeps_its_access_list(quantize, out):
    # Linux's encoding of user::rwx, user:4321:r-x, group::---, mask::r-x and other::---.
    entries = [(1, 7, -1), (2, 5, 4321), (4, 0, -1), (16, 5, -1), (32, 0, -1)]
    wanted = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    out.mkdir()
    try:
        os.setxattr(out, "system.posix_acl_access", wanted)
    except OSError:
        pytest.skip("the file system has no access lists")
    assert quantize() is None
    assert os.getxattr(out, "system.posix_acl_access") == wanted


def test_a_link_to_the_folder_stays_a_link(quantize, out, tmp_path):
    out.mkdir(mode=0o700)
    link = tmp_path / "link"
    link.symlink_to(out)
    assert [quantize(format, output=link) for format in ("int8", "fp8")] == [None, None]
    assert (link.readlink(), mode(out)) == (out, 0o700)
    assert linfuse.load_model(link).model.layers[0].mlp.down_proj.weight.format == "fp8"


def test_the_new_checkpoint_is_on_disk_before_the_old_one_goes(quantize, out, monkeypatch):
    assert quantize() is None
    events = []

    def record(owner, name, describe):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a: (events.append(describe(*a)), original(*a))[1])

    record(os, "fsync", lambda descriptor: os.fstat(descriptor).st_ino)
    record(Path, "rename", lambda path, target: "moved" if out in (path, target) else None)
    record(shutil, "rmtree", lambda path: "removed")
    assert quantize("fp8") is None
    first_move = events.index("moved")
    assert {path.stat().st_ino for path in (out, *out.iterdir())} <= {*events[:first_move]}
    assert events[first_move:] == ["moved", "moved", out.parent.stat().st_ino, "removed"]


def test_a_disk_that_fails_leaves_the_old_checkpoint(quantize, out, monkeypatch):
    assert quantize() is None
    before = {path: path.read_bytes() for path in out.iterdir()}

    def fail(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    assert "No space left" in quantize("fp8")
    assert {path: path.read_bytes() for path in out.iterdir()} == before
    assert list(out.parent.iterdir()) == [out]


def with_tower(folder, family):
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **TOWERS[family]))
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("format", ["int8", "fp8"])
@pytest.mark.parametrize("family", TOWERS)
def test_transformers_opens_a_model_with_a_tower(quantize, out, tmp_path, family, format):
    pytest.importorskip("compressed_tensors")
    original = with_tower(tmp_path / "base", family).state_dict()
    assert quantize(format, tmp_path / "base") is None
    ours = linfuse.load_model(out)
    theirs = AutoModelForImageTextToText.from_pretrained(out)
    # The first call also decompresses the weights.
    assert_logits_close(ours(random_tokens()).logits, theirs(random_tokens()).logits)
    rounded, weights = dequantised_weights(ours).values(), theirs.state_dict()
    changed = [weights[name] for name in original if not torch.equal(weights[name], original[name])]
    assert len(changed) >= len(rounded) >= 7
    assert all(any(torch.equal(weight, each) for each in changed) for weight in rounded)
    for name, weight in original.items():
        assert (weights[name] - weight).norm() <= 0.05 * weight.norm(), name


def test_the_processors_files_are_copied(quantize, out, tmp_path):
    with_tower(tmp_path / "base", "gemma3")
    utils = transformers.utils
    files = utils.PROCESSOR_NAME, utils.IMAGE_PROCESSOR_NAME, utils.VIDEO_PROCESSOR_NAME
    for file in files:
        (tmp_path / "base" / file).write_text(file)
    assert quantize(model=tmp_path / "base") is None
    assert tuple((out / file).read_text() for file in files) == files


@pytest.mark.parametrize(
    ("family", "fields", "format", "message"),
    [
        ("nanochat", {"intermediate_size": 64}, "int8", "layers; pass --format fp8, or"),
        (
            "llama4_text",
            {"intermediate_size": 32, "intermediate_size_mlp": 32, "num_local_experts": 2},
            "fp8",
            "beside the unquantised Llama4TextExperts; quantise while loading",
        ),
    ],
)
def test_what_transformers_would_misread_is_refused(
    quantize, out, tmp_path, family, fields, format, message
):
    folder = save_model(tmp_path / "base", family, num_key_value_heads=2, **fields)
    assert message in quantize(format, folder)
    assert not out.exists()
