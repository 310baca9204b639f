"""A check of every element against float64, with a bound that follows from the arithmetic."""

import torch
from torch.nn import functional

ACTIVATIONS = {
    None: lambda z: z,
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda z: functional.gelu(z, approximate="tanh"),
}

# Of the sum of the products' magnitudes: what adding them in float32 may lose.
FLOAT32_SUMS = 2.0**-20


def assert_rounded_once(actual, exact, magnitude, summation=FLOAT32_SUMS):
    """`actual` must be `exact` to half an ulp of its type, and `summation` of `magnitude`."""
    assert actual.shape == exact.shape
    info = torch.finfo(actual.dtype)
    bound = info.eps / 2 * (exact.abs() + info.tiny) + summation * magnitude
    excess = (actual.to(exact.device).double() - exact).abs() - bound
    assert (excess <= 0).all(), f"an element is {excess.max():.3g} past its bound"
