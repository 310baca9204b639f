"""Finding an adapter's folder, and reading its tensors without running anything in them."""

from __future__ import annotations

import io
import os
import re
from pathlib import Path

import huggingface_hub
import torch
from safetensors import SafetensorError
from safetensors.torch import load as load_safetensors

from linfuse.model.files import refuse_lfs_pointer

CONFIG_FILE = "adapter_config.json"
_SAFETENSORS_FILE = "adapter_model.safetensors"
_PICKLE_FILE = "adapter_model.bin"
_HUB_NAME = re.compile(r"(?P<owner>\w[\w.-]*)/[\w.-]+")


def find_folder(source: str | os.PathLike[str]) -> Path:
    """A local folder, or else the download of a string like "owner/name"."""
    folder = Path(source).expanduser()
    if not folder.is_dir():
        match = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
        # A mistyped path under a local folder must not fetch a stranger's adapter.
        if match is None or folder.exists() or Path(match["owner"]).exists():
            raise FileNotFoundError(f"{folder} is not a folder, expected one with {CONFIG_FILE}")
        folder = _download(match[0])
    if not (folder / CONFIG_FILE).is_file():
        raise FileNotFoundError(f"{source} has no {CONFIG_FILE}")
    return folder


def read_tensors(folder: Path) -> dict[str, torch.Tensor]:
    for name, parse in (_SAFETENSORS_FILE, _parse_safetensors), (_PICKLE_FILE, _parse_pickle):
        if (folder / name).is_file():
            refuse_lfs_pointer(folder / name)
            _refuse_more_than_memory(folder / name)
            # Read, not mapped: a trainer may rewrite the file while it is being loaded.
            return parse((folder / name).read_bytes())
    raise FileNotFoundError(f"{folder} has no {_SAFETENSORS_FILE} or {_PICKLE_FILE}")


def _download(name: str) -> Path:
    def fetch(tensor_file: str) -> Path:
        return Path(
            huggingface_hub.snapshot_download(name, allow_patterns=[CONFIG_FILE, tensor_file])
        )

    try:
        folder = fetch(_SAFETENSORS_FILE)
        return folder if (folder / _SAFETENSORS_FILE).is_file() else fetch(_PICKLE_FILE)
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"{name} is not a folder, and could not be fetched from the Hugging Face Hub: {reason}"
        ) from error


def _refuse_more_than_memory(path: Path) -> None:
    size, memory = path.stat().st_size, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if 2 * size > memory:  # its bytes, and the tensors made of them
        raise ValueError(f"{path.name} has {size:,} bytes, too many for {memory:,} bytes of memory")


def _parse_safetensors(content: bytes) -> dict[str, torch.Tensor]:
    try:
        return load_safetensors(content)
    except SafetensorError as error:
        raise ValueError(f"{_SAFETENSORS_FILE} is damaged: {error}") from error
    except KeyError as error:  # safetensors knows the type, but not PyTorch's name for it
        raise ValueError(
            f"{_SAFETENSORS_FILE} has a tensor of type {error}, expected floats of 16 bits or more"
        ) from error


def _parse_pickle(content: bytes) -> dict[str, torch.Tensor]:
    try:
        stored = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle raises nearly anything
        raise ValueError(f"{_PICKLE_FILE} is damaged, or holds more than tensors") from error
    if not isinstance(stored, dict):
        raise ValueError(f"{_PICKLE_FILE} holds a {type(stored).__name__}, expected named tensors")
    for key, value in stored.items():
        plain = isinstance(value, torch.Tensor) and value.layout == torch.strided
        if not isinstance(key, str) or not plain or value.is_meta:
            raise ValueError(f"{_PICKLE_FILE} has no plain tensor under {key!r}")
        # A few stored bytes can stand for a huge broadcast tensor.
        if value.numel() > len(content):
            raise ValueError(f"{key} has {value.numel()} elements, more than its file could hold")
    return {key: value.detach() for key, value in stored.items()}
