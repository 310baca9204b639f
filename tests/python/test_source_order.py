"""A folder of src includes only itself and the folders on lines above it."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LINES = [
    "linfuse",
    "core",
    "formats adapters strided",
    "cuda/ptx",
    "cuda/common",
    "cuda/formats",
    "cuda/lora cuda/experts",
    "cuda/lora/small_batch cuda/lora/segmented cuda/lora/gather",
    "cuda/stream cuda/sm80 cuda/sm90 cuda/reference cpu",
    "cuda/cublaslt",
    "dispatch",
    "ops",
    "graph",
]
LINE_OF = {folder: number for number, line in enumerate(LINES) for folder in line.split()}
PUBLIC_ONLY = ["src/c_api", "bindings/torch"]


def folder_of(path):
    return next(str(folder) for folder in Path(path).parents if str(folder) in LINE_OF)


def includes(folder):
    for path in sorted((ROOT / folder).rglob("*.*")):
        for name in re.findall(r'^#include "(.*)"', path.read_text(), re.MULTILINE):
            yield path, name


def test_each_folder_includes_only_those_above_it():
    pairs = {
        (path.relative_to(ROOT / "src"), name)
        for path, name in includes("src")
        if path.parent.name != "c_api"
    }
    assert pairs
    upward = [
        f"{path} includes {name}"
        for path, name in pairs
        if folder_of(path) != folder_of(name)
        and LINE_OF[folder_of(name)] >= LINE_OF[folder_of(path)]
    ]
    assert upward == []


@pytest.mark.parametrize("folder", ["include/linfuse", *PUBLIC_ONLY])
def test_the_bindings_use_only_the_public_headers(folder):
    foreign = {
        name.partition("/")[0]
        for path, name in includes(folder)
        if not path.with_name(Path(name).name).exists() or name.startswith("linfuse/")
    }
    assert foreign == {"linfuse"}
