"""Where each tensor lies in a safetensors file or in one of torch.save. No value is read."""

from __future__ import annotations

import math
import struct
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

_SAFETENSORS_TYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{"U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E4M3FNUZ": torch.float8_e4m3fnuz},
    **{"F8_E5M2": torch.float8_e5m2, "F8_E5M2FNUZ": torch.float8_e5m2fnuz},
    **{"F8_E8M0": torch.float8_e8m0fnu, "C64": torch.complex64, "BOOL": torch.bool},
}
# It ends with the lengths of the two fields that lie between it and the record's bytes.
_ZIP_HEADER = struct.Struct("<26xHH")


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    dtype: torch.dtype
    # In bytes, of its first value.
    offset: int
    # In values. None is row-major.
    strides: tuple[int, ...] | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_layouts(path: Path) -> dict[str, Layout]:
    return _in_safetensors(path) if path.suffix == ".safetensors" else _in_pickle(path)


def _in_safetensors(path: Path) -> dict[str, Layout]:
    try:
        with safe_open(path, "pt", backend="pread") as file:
            entries = {name: file.get_slice(name) for name in file.offset_keys()}
            described = {name: (tuple(e.get_shape()), e.get_dtype()) for name, e in entries.items()}
    except SafetensorError as error:
        raise ValueError(f"{path.name} is damaged: {error}") from error
    # safetensors has checked that the tensors leave no gap, up to the end of the file.
    layouts, end = {}, path.stat().st_size
    for name, (shape, kind) in reversed(described.items()):
        if kind not in _SAFETENSORS_TYPES:
            raise ValueError(f"{name} in {path.name} can't be read: its type is {kind}")
        end -= math.prod(shape) * _SAFETENSORS_TYPES[kind].itemsize
        layouts[name] = Layout(shape, _SAFETENSORS_TYPES[kind], end)
    return dict(sorted(layouts.items()))


def _in_pickle(path: Path) -> dict[str, Layout]:
    if not zipfile.is_zipfile(path):
        raise ValueError(
            f"{path.name} is damaged, or in the format from before PyTorch 1.6, which "
            "can't be read safely; if you trust it, convert it to safetensors"
        )
    records = _storage_records(path)
    addresses = []

    def note_address(storage: Any, _: str) -> Any:
        if storage.nbytes():
            addresses.append(storage.data_ptr())
        return storage

    try:
        stored = torch.load(path, note_address, weights_only=True, mmap=True)
    except Exception as error:  # a damaged pickle raises nearly anything
        raise ValueError(f"{path.name} is damaged, or holds more than tensors") from error
    if not isinstance(stored, dict) or not all(isinstance(name, str) for name in stored):
        raise ValueError(f"{path.name} does not hold named tensors")

    # The file is mapped as a whole, so its storages lie as far apart as their records do.
    start = min(addresses, default=0) - min(records, default=0)
    layouts, size = {}, path.stat().st_size
    for name, tensor in stored.items():
        if not isinstance(tensor, torch.Tensor):
            continue
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_neg():
            raise ValueError(f"{name} in {path.name} can't be read: it is not a plain tensor")
        # A few stored bytes can stand for a huge broadcast tensor.
        if tensor.nbytes > size:
            raise ValueError(f"{name} has {tensor.nbytes} bytes, more than all {path.name}")
        storage = tensor.untyped_storage()
        if tensor.numel() and records.get(storage.data_ptr() - start) != storage.nbytes():
            raise ValueError(f"{path.name} is damaged: it does not hold the values of {name}")
        strides = None if tensor.is_contiguous() else tensor.stride()
        layouts[name] = Layout(
            tuple(tensor.shape), tensor.dtype, tensor.data_ptr() - start, strides
        )
    return layouts


def _storage_records(path: Path) -> dict[int, int]:
    """The size of each storage that is not empty, by its offset in the file."""
    records = {}
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            for entry in archive.infolist():
                name = entry.filename.partition("/")[2]
                if entry.compress_type != zipfile.ZIP_STORED:
                    raise ValueError(f"{path.name} is compressed, expected it as torch.save wrote")
                if name == "byteorder" and archive.read(entry) != b"little":
                    raise ValueError(f"{path.name} is big-endian; convert it to safetensors")
                if name.startswith("data/") and entry.file_size:
                    file.seek(entry.header_offset)
                    skipped = sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size)))
                    records[file.tell() + skipped] = entry.file_size
    except (zipfile.BadZipFile, struct.error) as error:
        raise ValueError(f"{path.name} is damaged: {error}") from error
    return records
