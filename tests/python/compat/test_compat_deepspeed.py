import pytest
import torch
from torch.nn import functional

from linfuse import Weight
from linfuse.compat.deepspeed import (
    ActivationType,
    ConfigBundle,
    DSLinearBase,
    DSLinearConfig,
    DSLinearRegistry,
    DtypeEnum,
    is_gated,
)

DENSE, INT8 = "blas_fp_linear", "quantized_w8a16_linear"
FUNCTIONS = {
    ActivationType.IDENTITY: lambda z: z,
    ActivationType.RELU: functional.relu,
    ActivationType.ReGLU: functional.relu,
    ActivationType.SILU: functional.silu,
    ActivationType.SiGLU: functional.silu,
    ActivationType.GELU: lambda z: functional.gelu(z, approximate="tanh"),
    ActivationType.GEGLU: lambda z: functional.gelu(z, approximate="tanh"),
}
ACTIVATED = [activation for activation in FUNCTIONS if activation != ActivationType.IDENTITY]


def module_of(k, n, name=DENSE, options=None, **fields):
    config = DSLinearConfig(**{"max_tokens": 2048, "in_channels": k, "out_channels": n, **fields})
    bundle = ConfigBundle(name=name, config=config, implementation_config=options or {})
    return DSLinearRegistry.instantiate_config(bundle)


def reference(x, w, b, activation):
    z = functional.linear(x.float(), w.float(), None if b is None else b.float())
    if is_gated(activation):
        return FUNCTIONS[activation](z[..., 0::2]) * z[..., 1::2]
    return FUNCTIONS[activation](z)


def check(device, shape, activation, has_bias, name=DENSE, unit_sums=False):
    """At DeepSpeed's tolerance for fp16. On its own small inputs, zeros pass with a gate."""
    m, k, n = shape
    rows = 2 * n if is_gated(activation) else n
    x_size, w_size = (1, k**-0.5) if unit_sums else (0.01, 0.01)
    x = (torch.randn(m, k, device=device) * x_size).half()
    w = (torch.randn(rows, k, device=device) * w_size).half()
    b = (torch.randn(rows, device=device) * x_size).half() if has_bias else None
    module = module_of(k, n, name, activation=activation)
    weight = module.transform_param(w)
    y = module(x, weight, module.transform_param(b) if has_bias else None)
    exact = weight.dequantize(torch.float32) if name == INT8 else w
    assert y.dtype == torch.float16
    torch.testing.assert_close(y.float(), reference(x, exact, b, activation), rtol=3e-2, atol=2e-3)


@pytest.mark.parametrize("shape", [(1, 4608, 1728), (37, 8192, 4096), (1280, 3072, 6144)])
def test_upstream_shapes(device, shape):
    check(device, shape, ActivationType.IDENTITY, True)


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("activation", ACTIVATED)
def test_upstream_activations(device, activation, has_bias):
    check(device, (283, 512, 4096), activation, has_bias)


@pytest.mark.parametrize("name", [DENSE, INT8])
@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("activation", ACTIVATED)
def test_activations_of_sums_near_one(device, activation, has_bias, name):
    check(device, (283, 512, 4096), activation, has_bias, name, unit_sums=True)


@pytest.mark.parametrize("shape", [(5, 7, 3), (2, 16, 30001)])
def test_widths_that_upstream_refuses(device, shape):
    check(device, shape, ActivationType.SiGLU, True, unit_sums=True)


def test_gelu_is_the_tanh_form(device):
    module = module_of(
        1, 1, activation=ActivationType.GELU, input_dtype="fp32", output_dtype="fp32"
    )
    y = module(torch.full((1, 1), -2.7, device=device), torch.ones(1, 1, device=device))
    assert y.item() == pytest.approx(-0.008888, abs=1e-6)


@pytest.mark.parametrize("zero_point", [False, True])
def test_int8_quantises_weights_and_leaves_biases(device, zero_point):
    module = module_of(256, 8, INT8, {"zero_point": zero_point}, activation=ActivationType.ReGLU)
    w = torch.randn(16, 256, device=device)
    weight = module.transform_param(w)
    assert isinstance(weight, Weight)
    assert (weight.format, weight.gate) == ("int8", "interleaved")
    assert (weight.unpack()[2] is not None) == zero_point
    assert (weight.dequantize() - w).abs().max() <= w.abs().max() / 250
    assert module.transform_param(w[:, 0]).equal(w[:, 0].half())


def test_the_result_is_a_view_of_output_and_can_be_the_next_input(device):
    module = module_of(8, 8, max_tokens=6, input_dtype="fp32", output_dtype="fp32")
    x, w = torch.randn(2, 3, 8, device=device), torch.randn(8, 8, device=device)
    with torch.inference_mode():
        first = module(x, w)
    assert first.data_ptr() == module.output.data_ptr()
    assert module.output.shape == (6, 8)
    torch.testing.assert_close(module(first, w), x @ w.T @ w.T, rtol=1e-4, atol=1e-4)
    assert module(x[0, :0], w).shape == (0, 8)


@pytest.mark.parametrize(
    ("x_shape", "x_dtype", "w_shape", "message"),
    [
        ((5, 8), torch.float16, (4, 8), "5 tokens of torch.float16, expected at most 4"),
        ((2, 8), torch.float32, (4, 8), "tokens of torch.float32, expected .* of torch.float16"),
        ((2, 7), torch.float16, (4, 8), r"x has shape \[2, 7\]"),
        ((2, 8), torch.float16, (8, 8), r"w has shape \[8, 8\], expected \[4, 8\]"),
        ((2, 7), torch.float16, (4, 7), r"w has shape \[4, 7\], expected \[4, 8\]"),
    ],
)
def test_a_refused_call_leaves_the_output(device, x_shape, x_dtype, w_shape, message):
    module = module_of(8, 4, max_tokens=4)
    half = {"dtype": torch.float16, "device": device}
    before = module(torch.randn(4, 8, **half), torch.randn(4, 8, **half)).clone()
    with pytest.raises(ValueError, match=message):
        module(torch.ones(x_shape, dtype=x_dtype, device=device), torch.ones(w_shape, **half))
    assert module.output.equal(before)


def test_a_gated_module_s_weight_is_refused_by_an_ungated_one():
    gated = module_of(8, 4, "quantized_w8a16_linear", activation=ActivationType.SiGLU)
    w = gated.transform_param(torch.randn(8, 8))
    with pytest.raises(ValueError, match=r"w has shape \[8, 8\], expected \[4, 8\]"):
        module_of(8, 4, name="quantized_w8a16_linear")(torch.ones(2, 8).half(), w)


def test_dtypes_by_every_name():
    names = {
        torch.float16: ["fp16", "float16", "half", "torch.float16"],
        torch.float32: ["fp32", "float32", "float", "torch.float32"],
        torch.bfloat16: ["bf16", "bfloat16", "bfloat", "torch.bfloat16"],
        torch.int8: ["int8", "torch.int8"],
    }
    for dtype, spellings in names.items():
        assert {DtypeEnum(value).value for value in [dtype, *spellings]} == {dtype}


def test_a_config_stores_values():
    config = DSLinearConfig(max_tokens=1, in_channels=2, out_channels=3, output_dtype="bf16")
    assert type(config.activation) is int
    assert config.activation == 6
    assert (config.input_dtype, config.output_dtype) == (torch.float16, torch.bfloat16)
    assert [value for value in range(-1, 7) if is_gated(value)] == [3, 4, 5]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"colour": 1}, ValueError, "no field colour"),
        ({"max_tokens": 0}, ValueError, "max_tokens is 0"),
        ({"activation": 9}, ValueError, "activation is 9"),
        ({"input_dtype": "fp64"}, ValueError, "input_dtype is 'fp64'"),
        ({"activation": ActivationType.InvalidType}, ValueError, "does not support"),
        ({"input_dtype": DtypeEnum.int8}, ValueError, "does not support"),
        ({"name": "fast"}, KeyError, "name is 'fast', expected one of blas_fp_linear"),
        ({"options": {"zero_point": True}}, ValueError, "has zero_point, expected nothing"),
    ],
)
def test_bad_configs(arguments, error, message):
    with pytest.raises(error, match=message):
        module_of(4, 4, **arguments)


def test_a_parameter_of_another_shape_is_refused():
    module = module_of(8, 4, activation=ActivationType.GEGLU)
    with pytest.raises(ValueError, match=r"expected a weight \[8, 8\] or a bias \[8\]"):
        module.transform_param(torch.ones(4, 8))


def test_a_users_module_can_take_over_a_name(monkeypatch):
    monkeypatch.setattr(DSLinearRegistry, "registry", dict(DSLinearRegistry.registry))

    @DSLinearRegistry.register_module
    class Scaled(DSLinearBase):
        output = None

        @staticmethod
        def name():
            return DENSE

        @staticmethod
        def supports_config(config):
            return config.in_channels == 2

        def transform_param(self, param):
            return param * self._implementation_config["factor"]

        def forward(self, hidden_states, w, b=None):
            return hidden_states @ w.T

    module = module_of(2, 1, options={"factor": 3})
    assert module(torch.ones(1, 2), module.transform_param(torch.ones(1, 2))).item() == 6
    assert Scaled.config_class() is DSLinearConfig
    with pytest.raises(ValueError, match="does not support"):
        module_of(3, 1)
    with pytest.raises(TypeError, match="expected a subclass of DSLinearBase"):
        DSLinearRegistry.register_module(torch.nn.Linear)
