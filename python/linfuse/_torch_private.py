"""Every private name of PyTorch that linfuse uses, but for the methods of Module that it overrides.

Most are looked up when used, so that a PyTorch which lacks one loses only that feature.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad
from torch.nn.modules import module as module_globals

# Every eager call runs these three, so none is a Python function.
# Calling an op only passes the arguments on to this, in half a microsecond.
bare_op: Callable[[Any], Any] = attrgetter("_op")
# Negative outside forward-mode differentiation.
forward_ad_level: Callable[[], int] = partial(getattr, forward_ad, "_current_level")
# Without the detour through Module.__getattr__.
submodules: Callable[[torch.nn.Module], dict[str, Any]] = attrgetter("_modules")
# A fused block asks each of its modules for these at every call.
hook_tables: Callable[[torch.nn.Module], Any] = attrgetter("_forward_pre_hooks", "_forward_hooks")

# As the nodes of Dynamo's graphs spell them.
FUNCTION_MODULES = (
    *("torch._C._nn", "torch._C._linalg", "torch._C._special", "torch._C._fft", "torch._tensor"),
)
PRODUCT_FUNCTIONS = (
    *("_int_mm", "_scaled_mm", "_native_multi_head_attention", "_transformer_encoder_layer_fwd"),
)
# Where recent versions write some of ATen's kernels in Python.
PYTHON_KERNELS = "torch._native.ops."


def count_writes(tensor: torch.Tensor) -> int:
    return tensor._version


def forward_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def global_forward_hooks() -> tuple[Mapping[int, Any], ...]:
    """The live tables of the hooks that run after and before every module."""
    return module_globals._global_forward_hooks, module_globals._global_forward_pre_hooks


def count_function_modes() -> int:
    return torch._C._len_torch_function_stack()


def count_dispatch_modes() -> int:
    return torch._C._len_torch_dispatch_stack()


def begin_allocating_to_pool(device: int, pool: tuple[int, int]) -> None:
    """For this thread alone. Each beginning counts as a user of the pool until it is released."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(device, pool)


def end_allocating_to_pool(device: int, pool: tuple[int, int]) -> None:
    torch._C._cuda_endAllocateToPool(device, pool)


def release_pool(device: int, pool: tuple[int, int]) -> None:
    torch._C._cuda_releasePool(device, pool)


def is_plain_fake(value: object) -> bool:
    """Whether it is what Dynamo traces in the place of a tensor of no subclass."""
    return type(value) is FakeTensor


def is_op(target: object) -> bool:
    """Whether it is from torch.ops, with or without its overload."""
    return isinstance(target, torch._ops.OpOverloadPacket | torch._ops.OpOverload)


def is_higher_order_op(target: object) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def declares_writes(target: object) -> bool | None:
    """Whether an overload of an op writes to an argument. None for anything without a schema."""
    return bool(target._schema.is_mutable) if isinstance(target, torch._ops.OpOverload) else None


def dotted_path(traced_path: str) -> str:
    """Dynamo spells a submodule as the expression that reached it."""
    return traced_path.replace("._modules['", ".").replace("']", "")


def inductor_options(mode: str) -> dict[str, Any]:
    # Inductor takes seconds to import.
    from torch._inductor import list_mode_options

    return list_mode_options(mode)


def compile_with_inductor(
    module: torch.fx.GraphModule, example_inputs: Sequence[Any], options: dict[str, Any]
) -> Any:
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(module, example_inputs, config_patches=options)
