"""Reading one version of an adapter's files, without running anything in them."""

from __future__ import annotations

import errno
import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load as load_safetensors

from linfuse._files.hub import HubOptions, Snapshot
from linfuse._files.messages import cut, prefixing
from linfuse._files.reading import ADAPTER_CONFIG_FILE, changed_while_read
from linfuse._peft.limits import LARGEST_CONFIG_BYTES, MOST_AXES, Limits
from linfuse._peft.pickled_tensors import PICKLE_FILE, parse_pickle

_SAFETENSORS_FILE = "adapter_model.safetensors"
_HUB_NAME = re.compile(r"(?P<owner>\w[\w.-]*)/[\w.-]+")
_LENGTH_BYTES = 8
_SMALL_FILE_BYTES = 16 << 20
_SETTLING_SECONDS = 0.05


@contextmanager
def open_adapter(source: str | os.PathLike[str], hub: HubOptions) -> Iterator[AdapterFiles]:
    """A local folder, or else the download of a string like "owner/name"."""
    folder = Path(source).expanduser()
    if not folder.is_dir():
        match = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
        # A mistyped path under a local folder must not fetch a stranger's adapter.
        if match is None or folder.exists() or Path(match["owner"]).exists():
            raise FileNotFoundError(
                f"{folder} is not a folder, expected one with {ADAPTER_CONFIG_FILE}"
            )
    with prefixing(os.fspath(source)):
        snapshot = Snapshot(source, ADAPTER_CONFIG_FILE, options=hub)
    # Both files then come from one folder, whatever is renamed or linked in its place.
    descriptor = os.open(snapshot.folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield AdapterFiles(snapshot, descriptor)
    finally:
        os.close(descriptor)


class AdapterFiles:
    """They are read, not mapped: a trainer may rewrite them at any time."""

    def __init__(self, snapshot: Snapshot, descriptor: int) -> None:
        self.folder = snapshot.folder
        self.bytes_read = 0
        self._snapshot = snapshot
        self._descriptor = descriptor
        self._versions: dict[str, tuple[int, ...]] = {}

    def read_config(self) -> bytes:
        return self._read(self._require(ADAPTER_CONFIG_FILE))

    def read_tensors(self) -> dict[str, torch.Tensor]:
        """Raises unless they and the config that was read were both there, unchanged."""
        name = self._require(_SAFETENSORS_FILE, PICKLE_FILE)
        content = self._read(name)
        parse = parse_pickle if name == PICKLE_FILE else _parse_safetensors
        return parse(content, Limits(name, len(content)))

    def _require(self, *names: str) -> str:
        with prefixing(self._snapshot.name):
            return self._snapshot.require(*names).name

    def _read(self, name: str) -> bytes:
        def opener(path: str, flags: int) -> int:
            return os.open(path, flags | os.O_NONBLOCK, dir_fd=self._descriptor)

        with open(name, "rb", opener=opener) as file:
            status = os.fstat(file.fileno())
            _refuse_a_costly_file(name, file.fileno(), status)
            self._versions[name] = _version(status)
            # Times are coarse, so a write just after another would leave them as they are. And
            # PEFT writes its config a moment after its tensors.
            age = time.time() - status.st_ctime
            time.sleep(_SETTLING_SECONDS - age if 0 <= age < _SETTLING_SECONDS else 0)
            content = file.read(status.st_size)
        self._check_unchanged()
        self.bytes_read += len(content)
        return content

    def _check_unchanged(self) -> None:
        self._snapshot.check_unchanged()
        for name, version in self._versions.items():
            if _version(os.stat(name, dir_fd=self._descriptor)) != version:
                raise changed_while_read(Path(name))


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _refuse_a_costly_file(name: str, descriptor: int, status: os.stat_result) -> None:
    size, memory = status.st_size, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"{name} is not a regular file")
    if name == ADAPTER_CONFIG_FILE and size > LARGEST_CONFIG_BYTES:
        raise ValueError(f"{name} has {size:,} bytes, expected at most {LARGEST_CONFIG_BYTES:,}")
    if 2 * size > memory:  # its bytes, and the tensors made of them
        raise ValueError(f"{name} has {size:,} bytes, too many for {memory:,} bytes of memory")
    if size > _SMALL_FILE_BYTES and 8 * (stored := _stored_bytes(descriptor)) < size:
        raise ValueError(f"{name} is a sparse file, which stores {stored:,} of its {size:,} bytes")


def _stored_bytes(descriptor: int) -> int:
    """Not st_blocks, which is also small where a file system compresses or is remote."""
    total = end = 0
    try:
        while True:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
            end = os.lseek(descriptor, start, os.SEEK_HOLE)
            total += end - start
    except OSError as error:
        # ENXIO is the end of the data. Any other error is from a system that can't tell.
        return total if error.errno == errno.ENXIO else os.fstat(descriptor).st_size
    finally:
        os.lseek(descriptor, 0, os.SEEK_SET)


def _parse_safetensors(content: bytes, limits: Limits) -> dict[str, torch.Tensor]:
    if (header := int.from_bytes(content[:_LENGTH_BYTES], "little")) < len(content):
        limits.check_index(header)
    try:
        tensors = load_safetensors(content)
    except KeyError as error:  # safetensors knows the type, but not PyTorch's name for it
        raise ValueError(
            f"{_SAFETENSORS_FILE} has a tensor of type {error}, expected floats of 16 bits or more"
        ) from error
    except (SafetensorError, RuntimeError, TypeError) as error:  # PyTorch's are about a shape
        raise ValueError(f"{_SAFETENSORS_FILE} is damaged: {cut(str(error))}") from None
    limits.check_names(tensors)
    for name, tensor in tensors.items():
        if tensor.dim() > MOST_AXES:
            raise ValueError(f"{name} has {tensor.dim():,} axes, expected at most {MOST_AXES}")
    return tensors
