"""The tensors in a checkpoint's files, read on demand and a slab at a time."""

from __future__ import annotations

import threading
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from types import EllipsisType

import torch
from safetensors import SafetensorError, safe_open

from linfuse.model.checkpoint.source import Source
from linfuse.model.files import read_json

SAFETENSORS_FILE = "model.safetensors"
INDEX_SUFFIX = ".index.json"
_PICKLE_FILE = "pytorch_model.bin"
# Small enough to stay in the caches while it is unpacked.
_SLAB_BYTES = 2**20
# Pages that were read count as the process's memory until their file is unmapped.
_BYTES_PER_MAPPING = 2**23


@dataclass(frozen=True)
class StoredTensor:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    file: _MappedFile

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize

    def read(self) -> torch.Tensor:
        out = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.copy_to(out)
        return out

    def copy_to(self, out: torch.Tensor) -> None:
        """`out` has this shape, and any type and strides."""
        for rows, slab in self.slabs():
            torch.atleast_1d(out)[rows].copy_(slab)

    def slabs(self) -> Iterator[tuple[slice, torch.Tensor]]:
        """Views of consecutive rows of the file, which are not to be kept or changed."""
        count = self.shape[0] if self.shape else 1
        step = max(1, _SLAB_BYTES * count // max(1, self.nbytes))
        for start in range(0, count, step):
            rows = slice(start, min(start + step, count))
            yield rows, self.file.view(self.name, rows)

    def __getitem__(self, everything: EllipsisType) -> torch.Tensor:
        """How Transformers reads a lazy tensor."""
        return self.read()


def open_tensors(source: Source) -> dict[str, StoredTensor]:
    """Checks every file's header, and reads no values."""
    path = _first_file(source)
    if not path.name.endswith(INDEX_SUFFIX):
        return _MappedFile(path).tensors()

    places = read_json(path).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise ValueError(f"{path.name} has no weight_map")
    files = dict.fromkeys(_inside_folder(file, path.name) for file in places.values())
    shards = {file: _MappedFile(source.require(file)).tensors() for file in files}
    # Transformers also reads the tensors that a shard holds and the index leaves out.
    tensors = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
    for name, file in places.items():
        if name not in shards[file]:
            raise ValueError(f"{path.name} places {name} in {file}, which does not hold it")
        tensors[name] = shards[file][name]
    return tensors


def _first_file(source: Source) -> Path:
    if named := source.fields.get("transformers_weights"):
        return source.require(_inside_folder(named, "transformers_weights"))
    for file in SAFETENSORS_FILE, _PICKLE_FILE:
        if path := source.find(file) or source.find(file + INDEX_SUFFIX):
            return path
    # AutoGPTQ names its file after its settings.
    if len(others := list(source.folder.glob("gptq_model-*.safetensors"))) == 1:
        return source.require(others[0].name)
    raise FileNotFoundError(f"it has no {SAFETENSORS_FILE} or {_PICKLE_FILE}, whole or in shards")


def _inside_folder(file: object, where: str) -> str:
    if not isinstance(file, str) or file.startswith("/") or ".." in PurePosixPath(file).parts:
        raise ValueError(f"{where} names {file!r}, expected a file inside the checkpoint's folder")
    return file


class _MappedFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_safetensors = path.suffix == ".safetensors"
        self._lock = threading.Lock()  # Transformers may read from several threads.
        self._lookup: Callable[[str], torch.Tensor] | None = None
        self._bytes_read = 0

    def tensors(self) -> dict[str, StoredTensor]:
        names, lookup = self._open()
        size = self._path.stat().st_size
        tensors = {}
        for name in names:
            try:
                view = lookup(name)
            except SafetensorError as error:  # a type that PyTorch lacks
                raise ValueError(f"{name} in {self._path.name} can't be read: {error}") from error
            # In a pickle, a few stored bytes can stand for a huge broadcast tensor.
            if view.nbytes > size:
                raise ValueError(f"{name} has {view.nbytes} bytes, more than all {self._path.name}")
            tensors[name] = StoredTensor(name, tuple(view.shape), view.dtype, self)
        return tensors

    def view(self, name: str, rows: slice) -> torch.Tensor:
        with self._lock:
            if self._lookup is None:
                _, self._lookup = self._open()
            view: torch.Tensor = torch.atleast_1d(self._lookup(name))[rows]
            self._bytes_read += view.nbytes
            if self._bytes_read >= _BYTES_PER_MAPPING:
                self._lookup, self._bytes_read = None, 0
            return view

    def _open(self) -> tuple[list[str], Callable[[str], torch.Tensor]]:
        if self._is_safetensors:
            try:
                file = safe_open(self._path, "pt")
            except SafetensorError as error:
                raise ValueError(f"{self._path.name} is damaged: {error}") from error
            return file.keys(), file.get_tensor
        if not zipfile.is_zipfile(self._path):
            raise ValueError(
                f"{self._path.name} is damaged, or in the format from before PyTorch 1.6, which "
                "can't be read safely; if you trust it, convert it to safetensors"
            )
        try:
            stored = torch.load(self._path, "cpu", weights_only=True, mmap=True)
        except Exception as error:  # a damaged pickle raises nearly anything
            raise ValueError(f"{self._path.name} is damaged, or holds more than tensors") from error
        if not isinstance(stored, dict) or not all(isinstance(name, str) for name in stored):
            raise ValueError(f"{self._path.name} does not hold named tensors")
        tensors = {k: v.detach() for k, v in stored.items() if isinstance(v, torch.Tensor)}
        return list(tensors), tensors.__getitem__
