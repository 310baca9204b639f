"""linfuse as a back end of Apache TVM. Importing this registers the function that modules call."""

from typing import TYPE_CHECKING

try:
    import tvm_ffi
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"linfuse.integrations.tvm needs Apache TVM ({error}): pip install 'linfuse[tvm]'",
        name=error.name,
    ) from error

from linfuse.integrations.tvm import _form, _runtime

if TYPE_CHECKING:
    from tvm import IRModule

__all__ = ["offload"]

tvm_ffi.register_global_func(_form.FUNCTION, _runtime.run, override=True)


def offload(module: "IRModule") -> "IRModule":
    """Returns a copy of a Relax module whose matrix products, with their epilogues, run on linfuse.

    Call it before the operators are legalised. What linfuse can't compute stays with TVM.
    """
    # An exported module runs without TVM's compiler, so only this call imports it.
    import tvm

    if not isinstance(module, tvm.IRModule):
        raise TypeError(f"offload: module is {type(module).__name__}, expected a tvm.IRModule")

    from linfuse.integrations.tvm._lowering import lower
    from linfuse.integrations.tvm._patterns import partition

    return lower(partition(module))
