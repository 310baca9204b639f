"""Replaces each call of a gathered function by a call of linfuse."""

from tvm import IRModule, ir, relax
from tvm.relax.expr_functor import PyExprMutator, mutator

from linfuse.integrations.tvm._form import FUNCTION, Form
from linfuse.integrations.tvm._product import SCALES, WRAPPED, Product, read_product
from linfuse.integrations.tvm._types import dtype_of


def lower(module: IRModule) -> IRModule:
    gathered = {name: body for name, body in module.functions_items() if _is_ours(body)}
    lowering = _Lowering(gathered)
    functions = {
        name: lowering.visit_expr(body) if isinstance(body, relax.Function) else body
        for name, body in module.functions_items()
        if name not in gathered
    }
    return IRModule(functions, attrs=module.attrs, global_infos=module.global_infos)


def _is_ours(function: ir.BaseFunc) -> bool:
    return bool(function.attrs) and function.attrs.get("Composite") == FUNCTION


@mutator
class _Lowering(PyExprMutator):  # type: ignore[misc]
    def __init__(self, gathered: dict[ir.GlobalVar, relax.Function]) -> None:
        super().__init__()
        self._gathered = gathered

    def visit_call_(self, call: relax.Call) -> relax.Expr:
        call = self.visit_expr_post_order(call)
        if call.op not in self._gathered:
            return call
        function = self._gathered[call.op]
        bindings = (binding for block in function.body.blocks for binding in block.bindings)
        product = read_product({binding.var: binding.value for binding in bindings})
        assert product is not None, "only a group that reads as a product is gathered"
        arguments = dict(zip(function.params, call.args, strict=True))
        # An operand that is no parameter is a constant.
        operands = {name: arguments.get(value, value) for name, value in product.operands.items()}
        return _packed_call(product, operands, call.ty)


def _packed_call(
    product: Product, operands: dict[str, relax.Expr], result: relax.TensorType
) -> relax.Expr:
    form = Form([*operands], product.a_axes, product.b_axes, product.activation, product.saturate)
    arguments = [
        ir.StringImm(form.text()),
        *(_as_fp32(value) if name in SCALES else value for name, value in operands.items()),
    ]
    if str(result.dtype) not in WRAPPED:
        return relax.call_dps_packed(FUNCTION, arguments, result)
    wide = relax.TensorType(result.shape, "int32", result.vdevice)
    return relax.op.astype(relax.call_dps_packed(FUNCTION, arguments, wide), str(result.dtype))


def _as_fp32(scale: relax.Expr) -> relax.Expr:
    if dtype_of(scale) == "float32":
        return scale
    if isinstance(scale, ir.GenericConst):
        return relax.const(scale.value.numpy(), "float32")
    return relax.op.astype(scale, "float32")
