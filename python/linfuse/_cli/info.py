"""Show how linfuse was built, the devices it sees and its kernels."""

from __future__ import annotations

import argparse
import platform
from collections.abc import Mapping
from importlib import metadata

import torch

from linfuse import __version__, _native


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command has none."""


def run(args: argparse.Namespace) -> int:
    versions = {
        "linfuse": __version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "transformers": _installed_version("transformers"),
    }
    _print_section("Versions", versions)
    _print_section("Build", _native.build_info())
    _print_section("Devices", _devices())
    print("Kernels")
    for name in _native.kernel_names():
        print(f"  {name}")
    return 0


def _installed_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _devices() -> dict[str, str]:
    devices = {"cpu": f"{platform.machine()}, {torch.get_num_threads()} threads"}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        memory = f"{gpu.total_memory / 2**30:.0f} GiB"
        devices[f"cuda:{index}"] = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {memory}"
    if torch.cuda.is_available() and (problem := _native.gpu_problem()):
        devices["problem"] = problem
    return devices


def _print_section(title: str, fields: Mapping[str, str]) -> None:
    print(title)
    width = max(map(len, fields), default=0)
    for name, value in fields.items():
        print(f"  {name:{width}}  {value}")
