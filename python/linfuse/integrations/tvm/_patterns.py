"""Has TVM gather each product and the most of its epilogue that fits into a function."""

import functools
import itertools
import operator
from collections.abc import Iterator

from tvm import IRModule, ir, relax
from tvm.relax.backend.utils import has_leaking_intermediate_variables
from tvm.relax.dpl import DFPattern, is_op, wildcard
from tvm.relax.transform import FusionPattern, PatternCheckContext

from linfuse.integrations.tvm._form import FUNCTION
from linfuse.integrations.tvm._product import ACTIVATIONS, read_product

_MOST_STEPS = 7  # a cast, two scales, a cast, a bias, an activation and a cast


def partition(module: IRModule) -> IRModule:
    fuse = relax.transform.FuseOpsByPattern(list(_patterns()), bind_constants=True)
    return fuse(_prepared(module))


def _prepared(module: IRModule) -> IRModule:
    """TVM's fusion fails beside a local function, and matches only within dataflow blocks."""
    lifted = relax.transform.LambdaLift()(module)
    converted = relax.transform.ConvertToDataflow(min_size=1)(lifted)
    # Another back end needs its functions as it made them. The fusion skips those.
    functions = {name: body for name, body in converted.functions_items() if not _is_taken(body)}
    functions |= {name: body for name, body in module.functions_items() if _is_taken(body)}
    return IRModule(functions, attrs=module.attrs, global_infos=module.global_infos)


def _is_taken(function: ir.BaseFunc) -> bool:
    return "Codegen" in function.attrs or "Composite" in function.attrs


def _patterns() -> Iterator[FusionPattern]:
    """The longest come first, so what `read_product` refuses is tried again with a step less."""
    for steps in range(_MOST_STEPS, -1, -1):
        for permuted in itertools.product((True, False), repeat=2):
            pattern = is_op("relax.matmul")(*map(_operand, permuted))
            for _ in range(steps):
                pattern = _followed(pattern)
            yield FusionPattern(FUNCTION, pattern, check=_accept)


def _operand(permuted: bool) -> DFPattern:
    return is_op("relax.permute_dims")(wildcard()) if permuted else wildcard()


def _followed(value: DFPattern) -> DFPattern:
    """Any one step of an epilogue. TVM tries both orders of a sum's or a product's operands."""
    two_scales = is_op("relax.multiply")(wildcard(), wildcard())
    steps = [
        *(is_op(name)(value) for name in ("relax.astype", *ACTIVATIONS)),
        is_op("relax.dequantize")(value, wildcard(), wildcard()),
        is_op("relax.multiply")(value, two_scales),
        is_op("relax.multiply")(value, wildcard()),
        is_op("relax.add")(value, wildcard()),
    ]
    return functools.reduce(operator.or_, steps)


def _accept(match: PatternCheckContext) -> bool:
    if has_leaking_intermediate_variables(match):
        return False
    return read_product(dict(match.matched_bindings.items())) is not None
