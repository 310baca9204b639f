"""No adapter's file costs much more than its size, and none is read while it changes."""

import io
import itertools
import json
import os
import pickle
import zipfile
from collections import OrderedDict

import pytest
import torch
from safetensors.torch import save, save_file
from torch.utils import serialization

from linfuse._peft import files as adapter_files
from linfuse._peft.folder import read_adapter

CONFIG, TENSORS, PICKLE = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
PLAIN = {"peft_type": "LORA", "r": 2, "lora_alpha": 4}
MODULE = "model.layers.10.self_attn.q_proj"


def factors(value=1.0, module=MODULE):
    a, b = torch.arange(16.0).view(2, 8) * value, torch.arange(12.0).view(6, 2)
    return {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}


def write(folder, files=(), **fields):
    folder.mkdir(exist_ok=True)
    files = {CONFIG: json.dumps(PLAIN | fields).encode(), **dict(files)}
    if PICKLE not in files:
        files.setdefault(TENSORS, save(factors()))
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def saved(tensors, **options):
    file = io.BytesIO()
    torch.save(tensors, file, **options)
    return file.getvalue()


def zipped(changes, method=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(saved(factors()))) as old,
        zipfile.ZipFile(file, "w", method) as new,
    ):
        members = {name.partition("/")[2]: old.read(name) for name in old.namelist()}
        for name, content in (members | changes).items():
            new.writestr(f"archive/{name}", content)
    return file.getvalue()


def with_header(header, data=b""):
    text = json.dumps(header, separators=(",", ":")).encode()
    return {TENSORS: len(text).to_bytes(8, "little") + text + data}


def entry(shape, size=0, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [0, size]}


def with_opcodes(opcodes):
    return {PICKLE: zipped({"data.pkl": b"\x80\x02" + opcodes + pickle.STOP})}


def config(**fields):
    return {CONFIG: json.dumps(PLAIN | fields).encode()}


def doubling_tuple(depth):
    """2 ** depth leaves for whatever hashes or prints it."""
    steps = (b"q%ch%c\x86" % (level, level) for level in range(depth))
    return pickle.NONE + b"".join(steps)


def views(count, make):
    return {PICKLE: saved({f"m{n}.weight": make() for n in range(count)})}


SHARED = torch.ones(256, 256)
COSTLY = {
    "endless match": (lambda: config(target_modules="(.|.|..)*[XY]"), "take more than their"),
    "endless layers_pattern": (
        lambda: config(layers_to_transform=1, layers_pattern="(.|.|..)*(.|.|..)*[XY]"),
        "layers_pattern has .* take more than their",
    ),
    "unrolled repeat": (lambda: config(rank_pattern={"a{999999999}": 2}), "too large"),
    "many patterns": (
        lambda: config(alpha_pattern={f"(a|b){n}{'c?' * 20}": 2 for n in range(8000)}),
        "too large|take more than their",
    ),
    "many keys": (lambda: config(rank_pattern=dict.fromkeys(range(50_000), 2)), "8,192 keys"),
    "many saved modules": (lambda: config(modules_to_save=["m"] * 100_000), "at most 512"),
    "large config": (lambda: config(auto_mapping=[[]] * 300_000), "expected at most 1,048,576"),
    "long value": (lambda: config(r=[["8" * 999] * 30] * 30), "^r is"),
    "long field": (lambda: config(**{"x" * 500_000: 1}), "unknown fields"),
    "long name": (lambda: {TENSORS: save({**factors(), "a." * 20_000: SHARED})}, "tensor's name"),
    "terminal codes": (lambda: {TENSORS: save(factors(module="\x1b[2J"))}, "printable"),
    "large header": (lambda: with_header({"a": entry([0] * 600_000)}), "lists its tensors in"),
    "many axes": (
        lambda: with_header(
            {
                "a": entry([1] * 400_000, 4),
            },
            bytes(4),
        ),
        "axes|damaged",
    ),
    "vast and empty": (lambda: with_header({"a": entry([0, 2**63])}), "damaged"),
    "long type": (lambda: with_header({"a": entry([0], dtype="F" * 500_000)}), "damaged"),
    "many tensors": (lambda: with_header({n: entry([0]) for n in range(18_000)}), "too many"),
    "deflated": (
        lambda: {PICKLE: zipped({"data/0": bytes(32 << 20)}, zipfile.ZIP_DEFLATED)},
        "more than its file could hold",
    ),
    "deflated opcodes": (
        lambda: {PICKLE: zipped({"data.pkl": b"}" * (4 << 20)}, zipfile.ZIP_DEFLATED)},
        "lists its tensors in",
    ),
    "bzip2": (lambda: {PICKLE: zipped({}, zipfile.ZIP_BZIP2)}, "not with deflate"),
    "many members": (
        lambda: {PICKLE: zipped({f"{n:0999}": b"" for n in range(1200)})},
        "lists its tensors in",
    ),
    "broadcast": (lambda: views(400, lambda: torch.ones(1).expand(200, 200)), "could hold"),
    "one storage": (lambda: views(400, lambda: SHARED[1:]), "could hold"),
    "one tensor": (lambda: views(400, lambda: SHARED), "could hold"),
    "many opcodes": (lambda: with_opcodes(pickle.EMPTY_DICT * 900_000), "too many"),
    "bytearray": (
        lambda: with_opcodes(b"cbuiltins\nbytearray\nJ\0\0\0\x40\x85R"),
        "more than tensors: 'builtins.bytearray'",
    ),
    "far memo": (lambda: with_opcodes(b"}r\xff\xff\xff\x7f"), "more than tensors"),
    "doubling key": (lambda: with_opcodes(b"}" + doubling_tuple(60) + b"Ns"), "tuple for a key"),
    "doubling call": (lambda: with_opcodes(doubling_tuple(60) + b")R"), "damaged"),
    "deep key": (lambda: with_opcodes(b"}N" + b"\x85" * 200_000 + b"Ns"), "tuple for a key"),
    "short storage": (lambda: {PICKLE: zipped({"data/0": bytes(8)})}, "damaged"),
    "big-endian": (lambda: {PICKLE: zipped({"byteorder": b"big"})}, "big-endian"),
    "negated": (lambda: {PICKLE: saved({"a": torch.ones(2)._neg_view()})}, "negated"),
    "config in LFS": (lambda: {CONFIG: b"version https://git-lfs.github.com/spec/v1"}, "LFS"),
}


@pytest.mark.parametrize("kind", COSTLY)
def test_a_costly_file_is_refused_in_few_words(tmp_path, kind):
    files, message = COSTLY[kind]
    with pytest.raises(ValueError, match=message) as refusal:
        read_adapter(write(tmp_path, files()))
    assert len(str(refusal.value)) < 500


@pytest.mark.parametrize(("ending", "scale"), [("k_proj", 2), ("q_proj", 4)])
def test_a_pattern_that_backtracks_in_re(tmp_path, ending, scale):
    adapter = read_adapter(write(tmp_path, alpha_pattern={rf"(.*\.?)*{ending}": 8}))
    assert adapter.factors[MODULE].scale == scale


def test_a_sparse_file(tmp_path):
    size = 256 << 20
    file = write(tmp_path, with_header({"a": entry([size // 4], size)})) / TENSORS
    os.truncate(file, file.stat().st_size + size)
    with file.open("rb") as opened:
        if os.lseek(opened.fileno(), 0, os.SEEK_HOLE) > size:
            pytest.skip("this file system does not tell of holes")
    with pytest.raises(ValueError, match="sparse file"):
        read_adapter(tmp_path)


def test_factors_of_rank_one_on_every_expert_are_within_the_limits(tmp_path):
    shapes = {"gate_proj": (2048, 768), "up_proj": (2048, 768), "down_proj": (768, 2048)}
    tensors = {}
    for layer, expert, name in itertools.product(range(16), range(128), shapes):
        module, (k, n) = f"base_model.model.model.layers.{layer}.mlp.experts.{expert}", shapes[name]
        tensors[f"{module}.{name}.lora_A.weight"] = torch.ones(1, k, dtype=torch.bfloat16)
        tensors[f"{module}.{name}.lora_B.weight"] = torch.ones(n, 1, dtype=torch.bfloat16)
    assert len(read_adapter(write(tmp_path, {TENSORS: save(tensors)}, r=1)).experts) == 16


def test_a_large_file_without_holes(tmp_path):
    a, b = factors()
    write(tmp_path, {TENSORS: save({a: torch.zeros(2, 5 << 19).add_(1), b: torch.ones(6, 2)})})
    assert read_adapter(tmp_path).factors[MODULE].a.sum() == 5 << 20


@pytest.mark.parametrize("name", [CONFIG, TENSORS])
@pytest.mark.parametrize("make", [os.mkfifo, lambda path: path.symlink_to("/dev/zero")])
def test_a_pipe_or_a_device(tmp_path, name, make):
    (write(tmp_path) / name).unlink()
    make(tmp_path / name)
    with pytest.raises(FileNotFoundError, match=f"has no {name}"):
        read_adapter(tmp_path)


def a_state_dict(tensors):
    state = OrderedDict((key, torch.nn.Parameter(tensor)) for key, tensor in tensors.items())
    state._metadata = {"": {"version": 1}}
    return state


def with_attributes(tensors):
    a, b = tensors
    tensors = {a: tensors[a].clone(), b: torch.nn.Parameter(tensors[b])}
    for tensor in tensors.values():
        tensor.partition_dim = [-1]
    return tensors


def in_one_buffer(tensors):
    parts = torch.cat([each.flatten() for each in tensors.values()]).split([16, 12])
    return {key: part.view_as(tensors[key]) for key, part in zip(tensors, parts, strict=True)}


def saved_without_checksums(tensors):
    with serialization.config.patch({"save.compute_crc32": False}):
        return saved(tensors)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize(
    "serialize",
    [
        lambda tensors: saved(a_state_dict(tensors)),
        lambda tensors: saved(with_attributes(tensors)),
        lambda tensors: saved(in_one_buffer(tensors)),
        lambda tensors: saved(in_one_buffer(tensors), _use_new_zipfile_serialization=False),
        lambda tensors: saved(a_state_dict(tensors), _use_new_zipfile_serialization=False),
        lambda tensors: saved(tensors, pickle_protocol=3),
        saved_without_checksums,
    ],
)
def test_the_forms_that_torch_saves(tmp_path, serialize, dtype):
    tensors = {key: tensor.to(dtype) for key, tensor in factors().items()}
    read = read_adapter(write(tmp_path, {PICKLE: serialize(tensors)})).factors[MODULE]
    torch.testing.assert_close([read.a, read.b], list(tensors.values()), rtol=0, atol=0)


def test_an_archive_that_was_deflated(tmp_path):
    read = read_adapter(write(tmp_path, {PICKLE: zipped({}, zipfile.ZIP_DEFLATED)})).factors[MODULE]
    torch.testing.assert_close([read.a, read.b], list(factors().values()), rtol=0, atol=0)


def second_version(folder):
    return write(folder, {TENSORS: save(factors(3.0))}, lora_alpha=6)


def rewrite(folder):
    second_version(folder)


def rename_files_over(folder):
    for file in second_version(folder.with_name("next")).iterdir():
        file.replace(folder / file.name)


def rename_folder_over(folder):
    folder.rename(folder.with_name("last"))
    second_version(folder)


@pytest.mark.parametrize("change", [rewrite, rename_files_over, rename_folder_over])
def test_a_new_version_between_the_config_and_the_tensors(tmp_path, monkeypatch, change):
    folder, loads = write(tmp_path / "adapter"), json.loads

    def change_then_parse(content):
        change(folder)
        return loads(content)

    with monkeypatch.context() as patch:
        patch.setattr(json, "loads", change_then_parse)
        with pytest.raises(ValueError, match="changed while it was being read"):
            read_adapter(folder)
    read = read_adapter(folder).factors[MODULE]
    assert (read.scale, read.a[0, 1]) == (3, 3)


def test_a_config_that_is_written_just_after_its_tensors(tmp_path, monkeypatch):
    folder, waits = write(tmp_path / "adapter"), []
    save_file(factors(3.0), folder / TENSORS)

    def wait(seconds):
        waits.append(seconds)
        if len(waits) == 2:
            (folder / CONFIG).write_bytes(config(lora_alpha=16)[CONFIG])

    monkeypatch.setattr(adapter_files.time, "sleep", wait)
    with pytest.raises(ValueError, match=f"{CONFIG} changed while"):
        read_adapter(folder)


@pytest.mark.parametrize(("name", "serialize"), [(TENSORS, save), (PICKLE, saved)])
def test_nothing_stays_mapped(tmp_path, name, serialize):
    content = serialize(factors())
    read = read_adapter(write(tmp_path, {name: content})).factors[MODULE]
    with (tmp_path / name).open("r+b") as file:
        file.write(bytes(len(content)))
    torch.testing.assert_close([read.a, read.b], list(factors().values()), rtol=0, atol=0)
