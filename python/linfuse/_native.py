"""Loads the compiled ops, and tells PyTorch's tracers what they return."""

import operator
import warnings
from collections.abc import Iterable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from linfuse._torch_private import bare_op

_LIBRARY = Path(__file__).with_name("liblinfuse_torch.so")
if not _LIBRARY.exists():
    raise ImportError(f"{_LIBRARY} is missing: build it with `make` or `pip install .`")
torch.ops.load_library(str(_LIBRARY))

ops: Any = torch.ops.linfuse

# The values of the enums in include/linfuse.
GATES = {None: 0, "stacked": 1, "interleaved": 2}
ACTIVATIONS = {None: 0, "relu": 1, "silu": 2, "gelu": 3, "gelu_tanh": 4}

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
DTYPES = (
    *FLOAT_DTYPES,
    *(torch.int8, torch.int32, torch.int64, torch.float8_e4m3fn, torch.float8_e5m2),
)


# How bindings/torch/errors.h starts a message.
_REFUSED = "linfuse refused: "
_OUT_OF_MEMORY = "linfuse is out of memory"


def call(op: Any, *arguments: Any) -> Any:
    return apply(op, arguments)


def apply(op: Any, arguments: tuple[Any, ...]) -> Any:
    """Calls a compiled op, and gives its errors the types that PyTorch's stable ABI drops."""
    try:
        return op(*arguments) if is_dynamo_compiling() else bare_op(op)(*arguments)
    except RuntimeError as error:
        if str(error).startswith(_REFUSED):
            raise ValueError(str(error).removeprefix(_REFUSED)) from None
        if str(error).startswith(_OUT_OF_MEMORY):
            raise torch.OutOfMemoryError(str(error)) from None
        raise


def spec_text(values: Iterable[int]) -> str:
    """Integers as the eager op takes them, since PyTorch is slow to pass on a list."""
    return "".join(f"{value} " for value in values)


def enum_value(operation: str, argument: str, value: object, choices: Mapping[Any, int]) -> int:
    if not (value is None or isinstance(value, str)) or value not in choices:
        expected = ", ".join(map(repr, choices))
        raise ValueError(f"{operation}: {argument} is {value!r}, expected one of {expected}")
    return choices[value]


def check_tensor(operation: str, argument: str, value: object) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{operation}: {argument} is a {type(value).__name__}, expected a tensor")
    return value


def check_integer(operation: str, argument: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{operation}: {argument} is {value!r}, expected an integer") from None
    if number.bit_length() > 63:
        raise ValueError(f"{operation}: {argument} is {number}, expected a 64-bit integer")
    return number


def check_float_dtype(operation: str, argument: str, dtype: torch.dtype) -> torch.dtype:
    if dtype not in FLOAT_DTYPES:
        raise ValueError(
            f"{operation}: {argument} is {dtype!r}, expected float32, float16 or bfloat16"
        )
    return dtype


def resolve_device(operation: str, device: torch.device | str | int) -> torch.device:
    """Returns `device` with its index filled in."""
    expected = "expected a CPU or CUDA device"
    try:
        device = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"{operation}: device is {device!r}, {expected}") from error
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"{operation}: device is {device}, {expected}")
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"{operation}: device is {device}, but PyTorch finds no CUDA device")
    if device.type == "cuda" and device.index and device.index >= torch.cuda.device_count():
        gpus = torch.cuda.device_count()
        raise ValueError(f"{operation}: device is {device}, but PyTorch sees {gpus} GPUs")
    return torch.empty(0, device=device).device


@cache
def gpu_problem() -> str | None:
    """Why this build can't use the GPU that PyTorch finds, such as a driver that is too old."""
    x = torch.empty(0, 0, device="cuda")
    try:
        ops.matmul(x, x, None, 0, None, None, False, False, None, x.dtype)
    except RuntimeError as error:
        return str(error)
    return None


def default_device() -> str:
    """A GPU, if there is one that this build can use."""
    if not torch.cuda.is_available():
        return "cpu"
    if problem := gpu_problem():
        warnings.warn(f"linfuse leaves the GPU alone: {problem}", stacklevel=2)
    return "cpu" if problem else "cuda"


def reachable_from(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    """Returns `tensor` where a copy on `device`'s current stream is ordered after its writers."""
    tensor = tensor.detach()
    return tensor if tensor.device == device else tensor.cpu()


def kernel_names() -> list[str]:
    return list(ops.kernel_names())


def build_info() -> dict[str, str]:
    fields = ops.build_info()
    return dict(zip(fields[::2], fields[1::2], strict=True))


def refuse_some_meta(operation: str, *arguments: Any) -> None:
    """One meta tensor sends an eager call to the fakes, which would leave real memory unwritten."""
    values = [item for value in arguments for item in (value if type(value) is list else [value])]
    if len({value.is_meta for value in values if isinstance(value, torch.Tensor)}) > 1:
        raise ValueError(
            f"{operation}: only some tensors are on the meta device, expected all on one device"
        )


def _empty_output(
    x: torch.Tensor, weight: list[torch.Tensor], gate: int, dtype: torch.dtype | None
) -> torch.Tensor:
    rows = sum(part.shape[0] for part in weight)
    return x.new_empty([*x.shape[:-1], rows if gate == GATES[None] else rows // 2], dtype=dtype)


def empty_linear_output(*operands: Any) -> torch.Tensor:
    """Takes the operands of the `linear` op."""
    refuse_some_meta("linear", *operands)
    x, weight, _scales, _zeros, _places, _global_scales, _format, gate, *_, out_dtype = operands
    return _empty_output(x, weight, gate, out_dtype)


def _fake_eager_linear(x: torch.Tensor, spec: str, weight: torch.Tensor, *rest: Any) -> Any:
    refuse_some_meta("linear", x, weight, *rest)
    _format, gate, *_ = spec.split()
    return _empty_output(x, [weight], int(gate), None)


def _fake_moe(x: torch.Tensor, down: list[torch.Tensor], *rest: Any) -> torch.Tensor:
    refuse_some_meta("moe", x, down, *rest)
    return x.new_empty([*x.shape[:-1], down[0].shape[-2]], dtype=rest[-1])


def _fake_adapted_linear(x: torch.Tensor, weight: list[torch.Tensor], gate: int, *rest: Any) -> Any:
    refuse_some_meta("linear", x, weight, *rest)
    return _empty_output(x, weight, gate, rest[-1])


torch.library.register_fake("linfuse::linear", empty_linear_output)
torch.library.register_fake("linfuse::_eager_linear", _fake_eager_linear)
torch.library.register_fake("linfuse::_eager_linear.lean", _fake_eager_linear)
torch.library.register_fake("linfuse::adapted_linear", _fake_adapted_linear)
torch.library.register_fake("linfuse::moe", _fake_moe)
torch.library.register_fake("linfuse::linear_out", partial(refuse_some_meta, "linear"))
for _name in "add_lora", "add_embedding_lora", "dequantize":
    torch.library.register_fake(f"linfuse::{_name}", partial(refuse_some_meta, _name))
