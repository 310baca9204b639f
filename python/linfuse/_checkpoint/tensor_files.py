"""The tensors in a checkpoint's files, read on demand and a slab at a time."""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from types import EllipsisType

import torch

from linfuse._checkpoint.file_layouts import Layout, read_layouts
from linfuse._checkpoint.scratch import scratch_matrix
from linfuse._checkpoint.source import GGUF_REFUSAL, Source
from linfuse._files.reading import changed_while_read, read_json

SAFETENSORS_FILE = "model.safetensors"
INDEX_SUFFIX = ".index.json"
_PICKLE_FILE = "pytorch_model.bin"
# Small enough to stay in the caches while it is unpacked.
_SLAB_BYTES = 2**20


@dataclass(frozen=True)
class StoredTensor:
    name: str
    layout: Layout
    file: _OpenFile

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.layout.dtype

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes

    def read(self) -> torch.Tensor:
        out = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.copy_to(out)
        return out

    def part(self, index: int) -> StoredTensor:
        """That entry along the first axis."""
        layout = self.layout
        step, *strides = layout.strides or (math.prod(self.shape[1:]),)
        offset = layout.offset + index * step * self.dtype.itemsize
        own = Layout(self.shape[1:], self.dtype, offset, tuple(strides) or None)
        return StoredTensor(f"{self.name}[{index}]", own, self.file)

    def copy_to(self, out: torch.Tensor) -> None:
        """`out` has this shape, and any type and strides."""
        for rows, slab in self.slabs():
            torch.atleast_1d(out)[rows].copy_(slab)

    def slabs(self) -> Iterator[tuple[slice, torch.Tensor]]:
        """Consecutive rows of the tensor. Each slab is overwritten by the next."""
        if not self.nbytes:
            return
        count, *row = self.shape or (1,)
        if strides := self.layout.strides:
            span = 1 + sum((n - 1) * step for n, step in zip(self.shape, strides, strict=True))
            values = scratch_matrix(1, span, self.dtype)
            self.file.read_into(values, self.layout.offset)
            yield slice(0, count), values.as_strided(self.shape, strides)
            return
        row_bytes = self.nbytes // count
        step = min(count, max(1, _SLAB_BYTES // row_bytes))
        buffer = scratch_matrix(step, math.prod(row), self.dtype).view(step, *row)
        for start in range(0, count, step):
            slab = buffer[: count - start]
            self.file.read_into(slab, self.layout.offset + start * row_bytes)
            yield slice(start, start + len(slab)), slab

    def __getitem__(self, everything: EllipsisType) -> torch.Tensor:
        """How Transformers reads a lazy tensor."""
        return self.read()


def open_tensors(source: Source) -> dict[str, StoredTensor]:
    """Checks every file's header, and reads no values."""
    path = _first_file(source)
    if not path.name.endswith(INDEX_SUFFIX):
        return _OpenFile(path).tensors()

    places = read_json(path).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise ValueError(f"{path.name} has no weight_map")
    files = dict.fromkeys(_inside_folder(file, path.name) for file in places.values())
    shards = {file: _OpenFile(source.require(file)).tensors() for file in files}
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
    usual = [file + end for file in (SAFETENSORS_FILE, _PICKLE_FILE) for end in ("", INDEX_SUFFIX)]
    if path := next(filter(None, map(source.find, usual)), None):
        return path
    # AutoGPTQ names its file after its settings.
    others = source.list_names(["gptq_model-*.safetensors", "*.gguf"])
    if others and all(name.endswith(".gguf") for name in others):
        raise ValueError(GGUF_REFUSAL)
    return source.require(*usual, *(others if len(others) == 1 else []))


def _inside_folder(file: object, where: str) -> str:
    if not isinstance(file, str) or file.startswith("/") or ".." in PurePosixPath(file).parts:
        raise ValueError(f"{where} names {file!r}, expected a file inside the checkpoint's folder")
    return file


class _OpenFile:
    """It keeps the version that it opened, whatever takes the file's name later.

    Its values are read and never mapped: a mapped file that is truncated kills the process.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        self.close = weakref.finalize(self, os.close, self._descriptor)
        self._opened = os.fstat(self._descriptor)

    def tensors(self) -> dict[str, StoredTensor]:
        layouts = read_layouts(self._path)
        return {name: StoredTensor(name, layout, self) for name, layout in layouts.items()}

    def read_into(self, out: torch.Tensor, offset: int) -> None:
        if not self.close.alive:
            raise ValueError(f"{self._path.name} is closed")
        rest = out.view(-1).view(torch.uint8).numpy().data
        while len(rest) and (count := os.preadv(self._descriptor, [rest], offset)):
            rest, offset = rest[count:], offset + count
        if len(rest) or self._is_rewritten():
            raise changed_while_read(self._path)

    def _is_rewritten(self) -> bool:
        then, now = self._opened, os.fstat(self._descriptor)
        # A writer can set mtime back, but not ctime. Losing its name changes that too.
        is_touched = now.st_ctime_ns != then.st_ctime_ns and now.st_nlink == then.st_nlink
        return is_touched or (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns)
