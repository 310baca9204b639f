"""The tensors in a file from torch.save, at a cost that follows the file's size.

Even with weights_only, torch.load inflates any archive, and lets a pickle of a few bytes ask for
gigabytes or for endless hashing. This reads the opcodes of a dictionary of tensors, and no others.
"""

from __future__ import annotations

import io
import math
import pickle
import pickletools
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from linfuse._files.messages import shown
from linfuse._peft.limits import MOST_AXES, Limits, OverLimitError

PICKLE_FILE = "adapter_model.bin"
_STORAGE_TYPES = {
    "torch BFloat16Storage": torch.bfloat16,
    "torch BoolStorage": torch.bool,
    "torch ByteStorage": torch.uint8,
    "torch CharStorage": torch.int8,
    "torch DoubleStorage": torch.float64,
    "torch FloatStorage": torch.float32,
    "torch HalfStorage": torch.float16,
    "torch IntStorage": torch.int32,
    "torch LongStorage": torch.int64,
    "torch ShortStorage": torch.int16,
}
_PLAIN_TENSOR = "torch._utils _rebuild_tensor_v2"
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = ("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE")
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_OPCODES_A_TENSOR = 64
_LONGEST_KEY = 1024
_COUNT_BYTES = 8


class _ForeignError(ValueError):
    """The file may be whole, but it is not a dictionary of plain tensors."""


@dataclass(frozen=True)
class _Storage:
    key: str
    dtype: torch.dtype


@dataclass(frozen=True)
class _View:
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def parse_pickle(content: bytes, limits: Limits) -> dict[str, torch.Tensor]:
    try:
        read = _read_unzipped if content.startswith(pickle.PROTO) else _read_zipped
        views, bytes_of = read(content, limits)
        limits.check_names(views)
        limits.check_expanded(
            sum(math.prod(view.shape) * view.storage.dtype.itemsize for view in views.values())
        )
        keys = {view.storage.key for view in views.values()}
        storages = {key: bytearray(bytes_of(key)) for key in keys}
        return {name: _tensor(view, storages[view.storage.key]) for name, view in views.items()}
    except (_ForeignError, OverLimitError):
        raise
    except Exception as error:  # a damaged archive or pickle raises nearly anything
        raise ValueError(f"{PICKLE_FILE} is damaged") from error


def _tensor(view: _View, stored: bytearray) -> torch.Tensor:
    dtype = view.storage.dtype
    values = torch.frombuffer(stored, dtype=dtype) if stored else torch.empty(0, dtype=dtype)
    return values.as_strided(view.shape, view.strides, view.offset)


class _Archive(io.BytesIO):
    """zipfile parses its whole directory, which it fetches in one read."""

    limits: Limits | None = None

    def read(self, size: int | None = -1) -> bytes:
        if self.limits and size:
            self.limits.check_index(size)
        return super().read(size)


def _read_zipped(content: bytes, limits: Limits) -> tuple[dict[str, _View], Callable[[str], bytes]]:
    file = _Archive(content)
    file.limits = limits
    archive = zipfile.ZipFile(file)
    file.limits = None
    members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    limits.check_expanded(sum(max(m.file_size, m.compress_size) for m in members.values()))

    def member(name: str) -> bytes:
        info = members[name]
        # zipfile can't stop the other methods at a size.
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise _ForeignError(f"{PICKLE_FILE} is compressed, and not with deflate")
        if not info.CRC:  # torch.save can be told to leave it out.
            del info.CRC
        with archive.open(info) as opened:
            return opened.read(info.file_size)

    if "byteorder" in members and member("byteorder") != b"little":
        raise _ForeignError(f"{PICKLE_FILE} is big-endian, expected little-endian")
    limits.check_index(members["data.pkl"].file_size)
    views = _named_views(_unpickle(_opcodes(io.BytesIO(member("data.pkl")), limits)))
    return views, lambda key: member(f"data/{key}")


def _read_unzipped(
    content: bytes, limits: Limits
) -> tuple[dict[str, _View], Callable[[str], bytes]]:
    """From _use_new_zipfile_serialization=False: pickles, then each storage after its length."""
    file = io.BytesIO(content)
    opcodes = _opcodes(file, limits)
    if _unpickle(opcodes) != torch.serialization.MAGIC_NUMBER:
        raise ValueError("expected PyTorch's signature")
    _version, _system, stored, keys = (_unpickle(opcodes) for _ in range(4))
    views = _named_views(stored)
    dtypes = {view.storage.key: view.storage.dtype for view in views.values()}
    storages = {}
    for key in map(_text, keys):
        count = int.from_bytes(file.read(_COUNT_BYTES), "little")
        storages[key] = file.read(count * dtypes[key].itemsize)
    return views, storages.pop


def _named_views(stored: Any) -> dict[str, _View]:
    if not isinstance(stored, dict):
        kind = "tensor" if isinstance(stored, _View) else type(stored).__name__
        raise _ForeignError(f"{PICKLE_FILE} holds a {kind}, expected named tensors")
    for key, value in stored.items():
        if not isinstance(value, _View):
            raise _ForeignError(f"{PICKLE_FILE} has no plain tensor under {shown(key)}")
    return stored


def _opcodes(file: io.BytesIO, limits: Limits) -> Iterator[tuple[str, Any]]:
    """Of one pickle after another."""
    left = _OPCODES_A_TENSOR * limits.tensors
    while True:
        for opcode, argument, _ in pickletools.genops(file):
            limits.check_index(file.tell())
            if (left := left - 1) < 0:
                raise limits.too_many_tensors()
            yield opcode.name, argument


def _unpickle(opcodes: Iterator[tuple[str, Any]]) -> Any:
    """No step copies, hashes or prints a container, whose size the memo can multiply."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: list[Any] = []

    def take(start: int) -> list[Any]:
        items = stack[start:]
        del stack[start:]
        return items

    for opcode, argument in opcodes:
        if opcode in _LITERALS or opcode in _CONSTANTS:
            stack.append(_CONSTANTS.get(opcode, argument))
        elif opcode in ("BINPUT", "LONG_BINPUT") and argument == len(memo):
            memo.append(stack[-1])
        elif opcode in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif opcode == "MARK":
            marks.append(len(stack))
        elif opcode == "TUPLE" or opcode in _TUPLES:
            stack.append(tuple(take(marks.pop() if opcode == "TUPLE" else -_TUPLES[opcode])))
        elif opcode in ("EMPTY_LIST", "EMPTY_DICT"):
            stack.append([] if opcode == "EMPTY_LIST" else {})
        elif opcode in ("APPEND", "APPENDS"):
            items = take(marks.pop() if opcode == "APPENDS" else -1)
            stack[-1].extend(items)
        elif opcode in ("SETITEM", "SETITEMS"):
            items = take(marks.pop() if opcode == "SETITEMS" else -2)
            stack[-1].update(zip(map(_text, items[::2]), items[1::2], strict=True))
        elif opcode == "GLOBAL" and argument in _GLOBALS:
            stack.append(_GLOBALS[argument])
        elif opcode == "BINPERSID":
            _, dtype, key, _, _, *part = _short(stack.pop())
            stack.append(_storage(key, dtype, part))
        elif opcode == "REDUCE":
            function, arguments = take(-2)
            stack.append(function(*_short(arguments)))
        elif opcode == "BUILD":  # a state dict's attributes
            stack.pop()
        elif opcode == "STOP":
            break
        elif opcode != "PROTO":
            found = argument.replace(" ", ".") if opcode == "GLOBAL" else opcode
            raise _ForeignError(f"{PICKLE_FILE} holds more than tensors: {shown(found)}")
    return stack.pop()


def _text(key: Any) -> str:
    if not isinstance(key, str) or len(key) > _LONGEST_KEY:
        found = shown(key) if isinstance(key, str) else f"a {type(key).__name__}"
        raise _ForeignError(f"{PICKLE_FILE} has {found} for a key, expected a short name")
    return key


def _short(items: Any) -> tuple[Any, ...]:
    if not isinstance(items, tuple) or len(items) > MOST_AXES:
        raise ValueError("expected a short tuple")
    return items


def _storage(key: Any, dtype: Any, part: list[Any]) -> _Storage:
    if not isinstance(dtype, torch.dtype) or any(part):
        raise ValueError("expected a whole storage")
    return _Storage(_text(key), dtype)


def _view(storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> _View:
    numbers = offset, *_short(shape), *_short(strides)
    if not all(type(n) is int and 0 <= n < 1 << 63 for n in numbers):
        raise ValueError("expected sizes")
    if any(rest[2:]):  # After requires_grad and the hooks.
        raise _ForeignError(f"{PICKLE_FILE} has a tensor that is marked as negated or conjugated")
    return _View(storage, offset, shape, strides)


def _without_attributes(function: Any, _: Any, arguments: Any, __: Any) -> _View:
    if function is not _GLOBALS[_PLAIN_TENSOR]:
        raise ValueError("expected a plain tensor")
    return _view(*_short(arguments))


_GLOBALS: dict[str, Any] = {
    **_STORAGE_TYPES,
    "collections OrderedDict": lambda: {},
    "torch Tensor": None,
    "torch._tensor _rebuild_from_type_v2": _without_attributes,
    "torch._utils _rebuild_parameter": lambda view, *_: view,
    "torch._utils _rebuild_parameter_with_state": lambda view, *_: view,
    _PLAIN_TENSOR: _view,
}
