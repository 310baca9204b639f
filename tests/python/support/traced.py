"""Builds a graph and, beside each node, its value in float64 by PyTorch."""

import torch
from bounds import ACTIVATIONS

from linfuse.graph import Executor, Graph, Program


class Traced:
    def __init__(self, device="cpu", dtype=torch.float32, tokens=5):
        self.graph, self.device, self.dtype, self.tokens = Graph(), device, dtype, tokens
        self.inputs, self.exact, self.outputs = [], {}, []

    def _keep(self, value, exact):
        self.exact[value] = exact.double()
        return value

    def _draw(self, shape, dtype):
        sizes = [self.tokens if size == "m" else size for size in shape]
        if dtype == torch.int8:
            return torch.randint(-8, 9, sizes).to(self.device, dtype)
        spread = max(sizes[-2:]) ** -0.5 if len(sizes) == 2 and "m" not in shape else 1
        return (torch.randn(sizes) * spread).to(self.device, dtype or self.dtype)

    def input(self, *shape, dtype=None):
        self.inputs.append(self._draw(shape, dtype))
        value = self.graph.input(f"in{len(self.inputs)}", shape, self.inputs[-1].dtype)
        return self._keep(value, self.inputs[-1])

    def constant(self, *shape, dtype=None, data=None):
        data = self._draw(shape, dtype) if data is None else data
        return self._keep(self.graph.constant(data), torch.as_tensor(data, device=self.device))

    def codes(self, n, k, zero=False):
        """A dequantised constant weight."""
        codes = self.constant(n, k, dtype=torch.int8)
        scale = self.constant(data=2.0 ** torch.randint(-6, -3, (n,)))
        zeros = self.constant(n, dtype=torch.int8) if zero else None
        value = self.graph.dequantize(codes, scale, zeros, axis=0, dtype=self.dtype)
        shifted = self.exact[codes] - (self.exact[zeros][:, None] if zero else 0)
        return self._keep(value, shifted * self.exact[scale][:, None])

    def matmul(self, a, b):
        return self._keep(self.graph.matmul(a, b), self.exact[a] @ self.exact[b])

    def transpose(self, x):
        return self._keep(self.graph.transpose(x), self.exact[x].mT)

    def linear(self, x, weight):
        return self.matmul(x, self.transpose(weight))

    def add(self, a, b):
        return self._keep(self.graph.add(a, b), self.exact[a] + self.exact[b])

    def multiply(self, a, b):
        return self._keep(self.graph.multiply(a, b), self.exact[a] * self.exact[b])

    def activation(self, x, name="silu"):
        return self._keep(self.graph.activation(x, name), ACTIVATIONS[name](self.exact[x]))

    def cast(self, x, dtype):
        return self._keep(self.graph.cast(x, dtype), self.exact[x])

    def tanh(self, x, **options):
        value = self.graph.opaque("tanh", [x], x.shape, x.dtype, torch.tanh, **options)
        return self._keep(value, self.exact[x].tanh())

    def lora(self, x, n, rank=4):
        a, b = self.input(rank, x.shape[-1], dtype=x.dtype), self.input(n, rank, dtype=x.dtype)
        return self.multiply(self.linear(self.linear(x, a), b), self.constant(data=0.5))

    def output(self, *values):
        self.graph.output(*values)
        self.outputs += values

    def check(self, target="native", cuda_graphs=0, **options):
        """Runs it, and returns the program."""
        program = Program(self.graph, target, device=self.device, **options)
        results = Executor(program, cuda_graphs=cuda_graphs)(*self.inputs)
        # Steps that stay unfused round one after another.
        tolerance = 100 * torch.finfo(torch.float32).eps + 4 * torch.finfo(self.dtype).eps
        scale = max(float(exact.abs().max()) for exact in self._computed())
        for value, result in zip(self.outputs, results, strict=True):
            assert result.dtype == value.dtype
            torch.testing.assert_close(
                result.double(), self.exact[value], rtol=0, atol=tolerance * scale, msg=str(program)
            )
        return program

    def _computed(self):
        floating = (v for v in self.exact if v.dtype.is_floating_point or v in self.outputs)
        return [self.exact[value] for value in floating]
