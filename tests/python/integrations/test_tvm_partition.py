"""What `offload` takes and leaves. Inputs are small integers, so that most sums are exact."""

import numpy
import pytest
import torch
from tvm_cases import bound

pytest.importorskip("tvm")

import tvm
from relax_modules import check_against_tvm, compiled, module_of, steps
from tvm import relax
from tvm.relax import op
from tvm.relax.backend.cuda.cublas import partition_for_cublas
from tvm.relax.frontend import nn

from linfuse.integrations.tvm import offload

F32, F16, E4M3, E5M2 = "float32", "float16", "float8_e4m3fn", "float8_e5m2"
T, SCALES = {"b_axes"}, {"scale_a", "scale_b"}


def of(dtype, *shapes):
    return [(shape, dtype) for shape in shapes]


X_W = of(F32, ("a", 7), (5, 7))
CODES = of("int8", ("a", 33), (9, 33))


def exact(x, w):
    return op.linear(x, w, out_dtype="int32")


def dequantized(x, w, scale, zero=0, axis=-1, dtype=F32):
    return op.dequantize(exact(x, w), scale, relax.const(zero, "int8"), axis, dtype)


def w8a8(x, w, by_row, by_column, bias):
    scaled = exact(x, w).astype(F32) * by_row * by_column
    return op.nn.relu(scaled.astype(F16) + bias).astype(F32)


def used_twice(x, w, bias):
    product = op.linear(x, w)
    return relax.Tuple([op.nn.relu(product + bias), product])


def shared_transpose(x, w):
    transposed = op.permute_dims(w)
    return relax.Tuple([op.matmul(x, transposed), op.matmul(op.abs(x), transposed)])


def doubled(x, w):
    product = op.linear(x, w)
    return product + product


# A function, its inputs, and the steps that must be left of it.
TAKEN = {
    **{
        name: (lambda x, w, name=name: getattr(op.nn, name)(op.linear(x, w)), X_W, [T | {name}])
        for name in ("relu", "silu", "gelu", "gelu_tanh")
    },
    "bias first": (lambda x, w, b: b + op.linear(x, w), X_W + of(F32, (1, 5)), [T | {"bias"}]),
    "bias of one element": (op.linear, X_W + of(F32, (1,)), [T | {"bias"}]),
    "bias with more axes": (op.linear, X_W + of(F32, (1, 1, 5)), [T | {"bias"}]),
    "matrix for a bias": (op.linear, X_W + of(F32, ("a", 5)), [T | {"residual"}]),
    "residual": (
        lambda x, w, b, r: r + op.nn.silu(op.linear(x, w, b)),
        X_W + of(F32, (5,), ("a", 5)),
        [T | {"bias", "silu", "residual"}],
    ),
    "symbolic K and N": (op.matmul, of(F32, (3, "a"), ("a", "b")), [set()]),
    "axis that is an expression": (
        lambda x, w: op.linear(op.concat([x, x]), w),
        X_W,
        ["concat", T],
    ),
    "broadcast batches": (op.matmul, of(F32, (2, 1, 3, 7), (4, 7, 5)), [set()]),
    "one x for a batch": (op.matmul, of(F32, (3, 7), (4, 7, 5)), [set()]),
    "vector x": (op.linear, of(F32, (7,), (5, 7), (1, 5)), [T | {"bias"}]),
    "two vectors": (lambda x, y, b: op.matmul(x, y) + b, of(F32, (7,), (7,), ()), [{"bias"}]),
    "any permutations": (
        lambda q, k: op.matmul(op.permute_dims(q, [1, 0, 2]), op.permute_dims(k, [1, 2, 0])),
        of(F32, (4, 4, 4), (4, 4, 4)),
        [{"a_axes", "b_axes"}],
    ),
    "one tensor twice": (lambda x: op.linear(x, x), X_W[:1], [T]),
    "constant weight": (
        lambda x: op.linear(x, relax.const(numpy.tri(5, 7), F32), relax.const([1] * 5, F32)),
        X_W[:1],
        [T | {"bias"}],
    ),
    "odd int8": (lambda x, y: op.matmul(x, y, "int32"), of("int8", (3, 33), (33, 9)), [set()]),
    "int8 with a bias": (
        lambda x, w, b: op.nn.relu(exact(x, w) + b),
        CODES + of("int32", (9,)),
        [T | {"bias", "relu"}],
    ),
    "odd untransposed fp8": (lambda x, y: op.matmul(x, y, F32), of(E4M3, (3, 7), (7, 5)), [set()]),
    "two kinds of fp8": (
        lambda x, w: op.linear(x, w, out_dtype=F16),
        of(E4M3, (3, 7)) + of(E5M2, (5, 7)),
        [T],
    ),
    "W8A8": (
        w8a8,
        CODES + of(F32, ("a", 1), (9,)) + of(F16, (9,)),
        [T | SCALES | {"bias", "relu"}],
    ),
    "one scale, then one a row": (
        lambda x, w, s, t: op.linear(x, w) * s * t,
        X_W + of(F32, (), ("a", 1)),
        [T | SCALES],
    ),
    "fp16 scale": (
        lambda x, w, s: s * op.linear(x, w),
        of(F16, (3, 7), (5, 7), (5,)),
        ["astype", T | {"scale_b"}],
    ),
    "dequantized by column": (dequantized, CODES + of(F32, (9,)), [T | {"scale_b"}]),
}

LEFT = {
    "fp64": (op.matmul, of("float64", (3, 7), (7, 5)), ["matmul"]),
    "int32": (op.matmul, of("int32", (3, 7), (7, 5)), ["matmul"]),
    "two floating types": (
        lambda x, y: op.matmul(x, y, F32),
        of(F16, (3, 7)) + of(F32, (7, 5)),
        ["matmul"],
    ),
    "nine axes": (op.matmul, of(F32, (1,) * 7 + (3, 7), (7, 5)), ["matmul"]),
    "product used twice": (used_twice, X_W + of(F32, (5,)), [T, "add", "relu"]),
    "transpose used twice": (shared_transpose, X_W, ["permute_dims", set(), "abs", set()]),
    "product as its own bias": (doubled, of(F32, (1, 7), (5, 7)), [T, "add"]),
    "bias for each row": (op.linear, of(F32, (5, 7), (5, 7), (5, 1)), [T, "add"]),
    "bias beside a vector y": (
        lambda x, y, b: op.matmul(x, y) + b,
        of(F32, (5, 7), (7,), (5,)),
        [set(), "add"],
    ),
    "bias that widens the result": (op.linear, of(F32, (3, 7), (1, 7), (5,)), [T, "add"]),
    "bias after an activation": (
        lambda x, w, b: op.nn.relu(op.linear(x, w)) + b,
        X_W + of(F32, (5,)),
        [T | {"relu"}, "add"],
    ),
    "activation after a residual": (
        lambda x, w, r: op.nn.relu(op.linear(x, w, r)),
        X_W + of(F32, ("a", 5)),
        [T | {"residual"}, "relu"],
    ),
    "scale after a bias": (
        lambda x, w, b, s: op.linear(x, w, b) * s,
        X_W + of(F32, (5,), ()),
        [T | {"bias"}, "multiply"],
    ),
    "scale for each element": (
        lambda x, w, s: op.linear(x, w) * s,
        X_W + of(F32, ("a", 5)),
        [T, "multiply"],
    ),
    "rounding to fewer bits": (
        lambda x, w: (op.linear(x, w) * relax.const(1.1)).astype(F16).astype(F32),
        X_W,
        [T | {"scale_a"}, "astype"],
    ),
    "zero point": (lambda *x: dequantized(*x, zero=1), CODES + of(F32, ()), [T, "dequantize"]),
    "dequantized by row": (
        lambda *x: dequantized(*x, axis=0),
        of("int8", (9, 33), (9, 33)) + of(F32, (9,)),
        [T, "dequantize"],
    ),
}


def small_integers(shape, dtype):
    values = torch.randint(-3, 4, bound(shape))
    if dtype in (E4M3, E5M2):
        values[values == 0] = 1  # TVM's LLVM build reads an fp8 zero as a small positive number
    return values.to(getattr(torch, dtype))


@pytest.mark.parametrize("name", [*TAKEN, *LEFT])
def test_the_result_is_tvms(name):
    function, types, expected = (TAKEN | LEFT)[name]
    inputs = [small_integers(*each) for each in types]
    check_against_tvm(module_of(function, *types), inputs, expected, 1e-5)


def test_a_sum_of_two_products_goes_to_one_of_them():
    def layers(x, w, v, bias):
        return op.nn.relu(op.linear(x, w, bias) + op.linear(x, v))

    types = of(F32, (1, 7), (5, 7), (5, 7), (5,))  # with one row, the sum is also the second's bias
    inputs = [small_integers(*each) for each in types]
    check_against_tvm(module_of(layers, *types), inputs, [T, T | {"bias", "residual"}, "relu"], 0)


def test_an_int8_result_wraps_as_in_tvm():
    inputs = [torch.randint(-128, 128, bound(shape), dtype=torch.int8) for shape, _ in CODES]
    check_against_tvm(module_of(op.linear, *CODES), inputs, [T, "astype"], 0)


def test_dequantizing_to_fp16_saturates_as_in_tvm():
    module = module_of(lambda x, w: dequantized(x, w, relax.const(8192.0), dtype=F16), *CODES)
    inputs = [small_integers(*each) for each in CODES]
    result = check_against_tvm(module, inputs, [T | {"scale_a", "saturate"}], 0)
    assert (result.min(), result.max()) == (-65504, 65504)


def test_an_fp8_result_saturates():
    module = offload(module_of(op.linear, *of(E4M3, (2, 1), (1, 1))))
    assert steps(module) == [T]
    x, w = (torch.tensor(rows).to(torch.float8_e4m3fn) for rows in ([[0.5], [256.0]], [[4.0]]))
    assert compiled(module)(x, w).float().tolist() == [[2], [448]]


def test_unknown_shapes_stay_with_tvm():
    builder = relax.BlockBuilder()
    x = relax.Var("x", relax.TensorType(dtype=F32, ndim=2))
    with builder.function("main", [x]):
        builder.emit_func_output(op.matmul(x, x))
    assert steps(offload(builder.get())) == ["matmul"]


def test_products_in_branches_and_outside_dataflow_blocks_are_taken():
    builder = relax.BlockBuilder()
    x, flag = (
        relax.Var("x", relax.TensorType([4, 4], F32)),
        relax.Var("flag", relax.TensorType([], "bool")),
    )
    with builder.function("main", [x, flag]):
        builder.emit_func_output(relax.If(flag, op.matmul(x, x), op.nn.relu(op.linear(x, x))))
    for choice in True, False:
        inputs = small_integers((4, 4), F32), torch.tensor(choice)
        check_against_tvm(builder.get(), inputs, [set(), T | {"relu"}], 0)


WITH_A_LOCAL_FUNCTION = """
@I.ir_module
class Module:
    @R.function
    def main(given: R.Tensor(dtype="float32", ndim=2)):
        n = T.int64()
        x = R.match_cast(given, R.Tensor((n, n), "float32"))

        @R.function
        def square(y: R.Tensor((4, 4), "float32")):
            return R.matmul(y, y)

        z = R.nn.relu(R.matmul(x, x))
        fixed = R.match_cast(z, R.Tensor((4, 4), "float32"))
        return square(fixed)
"""


def test_local_functions_and_shapes_learnt_at_run_time():
    module = offload(tvm.script.from_source(WITH_A_LOCAL_FUNCTION))
    assert (steps(module), steps(module, "main_square")) == ([{"relu"}], [set()])
    x = small_integers((4, 4), F32)
    assert torch.equal(compiled(module)(x), (x @ x).relu().matrix_power(2))


def test_another_back_end_keeps_what_it_took():
    def products(x, w, codes, weights):
        return relax.Tuple([op.linear(x, w), exact(codes, weights)])

    module = partition_for_cublas(module_of(products, *X_W, *CODES))
    (taken,) = (name.name_hint for name in module.get_global_vars() if name.name_hint != "main")
    offloaded = offload(module)
    assert (steps(offloaded), len(offloaded.functions)) == ([T], 2)
    tvm.ir.assert_structural_equal(offloaded[taken], module[taken])


def test_a_tensor_on_another_kind_of_device_stays_with_tvm():
    device = relax.VDevice("vulkan")
    x = relax.Var("x", relax.TensorType([4, 4], F32, device))
    builder = relax.BlockBuilder(tvm.IRModule(global_infos={"vdevice": [device]}))
    with builder.function("main", [x]):
        builder.emit_func_output(op.matmul(x, x))
    assert steps(offload(builder.get())) == ["matmul"]


def test_a_model_of_tvms_own_front_end():
    class Block(nn.Module):
        def __init__(self):
            self.norm = nn.RMSNorm(12, -1, bias=False)
            self.up, self.down = nn.Linear(12, 30), nn.Linear(30, 12, bias=False)

        def forward(self, x):
            return x + self.down(nn.silu(self.up(self.norm(x))))

    module, parameters = Block().export_tvm({"forward": {"x": nn.spec.Tensor([2, "n", 12], F32)}})
    offloaded = offload(module)
    assert steps(offloaded, "forward") == ["rms_norm", T | {"bias", "silu"}, T | {"residual"}]
    inputs = [torch.randn(2, 3, 12), *(torch.randn(*value.shape) for _, value in parameters)]
    actual, expected = (compiled(each, "forward")(*inputs) for each in (offloaded, module))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_the_given_module_is_unchanged_and_a_second_offload_changes_nothing():
    module = module_of(op.linear, *X_W).with_attr("owner", "someone")
    before = module.script()
    once = offload(module)
    assert module.script() == before
    assert once.attrs["owner"] == "someone"
    assert [name.name_hint for name in once.get_global_vars()] == ["main"]
    tvm.ir.assert_structural_equal(offload(once), once)


def test_anything_but_a_module_is_refused():
    with pytest.raises(TypeError, match=r"offload: module is Function, expected a tvm\.IRModule"):
        offload(module_of(op.linear, *X_W)["main"])
