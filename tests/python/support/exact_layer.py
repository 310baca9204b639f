"""Layers of small integers, whose sums are exact in fp32, so that results compare with ==."""

import torch

import linfuse


def integers(*shape, device, dtype=torch.bfloat16, largest=1):
    return torch.randint(-largest, largest + 1, shape).to(device, dtype)


def assert_equal(actual, exact, dtype=None):
    """`actual` must be `exact`, rounded once."""
    torch.testing.assert_close(
        actual, exact.to(actual.device, dtype or actual.dtype), rtol=0, atol=0
    )


class ExactLayer:
    """An int8 weight, a bias and a pool with adapters of ranks 8 and 3 in slots 0 and 1."""

    def __init__(self, device, dtype=torch.bfloat16, k=64, widths=(32, 16), reserve=False):
        self.device, self.dtype, self.k, self.widths = device, dtype, k, widths
        self.n = sum(widths)
        self.matrix = self.integers(self.n, k)
        self.bias = self.integers(self.n)
        self.weight = self.packed()
        self.pool = linfuse.AdapterPool(
            k, widths, slots=4, max_rank=32, dtype=dtype, device=device, reserve=reserve
        )
        self.sets = reserve
        self._deltas = torch.zeros(5, self.n, k, dtype=torch.float64)  # the last is id -1's
        self.load(0, 8)
        self.load(1, 3)

    def integers(self, *shape):
        return integers(*shape, device=self.device, dtype=self.dtype)

    def packed(self, gate=None):
        scales = torch.full((self.n,), 0.25, device=self.device)
        return linfuse.pack_quantized(4 * self.matrix.to(torch.int8), scales, gate=gate)

    def load(self, slot, rank, skip=None):
        a = [None if s == skip else self.integers(rank, self.k) for s in range(len(self.widths))]
        b = [None if s == skip else self.integers(n, rank) for s, n in enumerate(self.widths)]
        (self.pool.set if self.sets else self.pool.load)(slot, a, b, scale=0.5)
        for delta, a_slice, b_slice in zip(
            self._deltas[slot].split(self.widths), a, b, strict=True
        ):
            delta[:] = 0 if a_slice is None else 0.5 * _exact(b_slice) @ _exact(a_slice)

    def inputs(self, *shape, id_dtype=torch.int32):
        """An x of this leading shape, and ids that go 1, -1, 0, 1 ..."""
        x = self.integers(*shape, self.k)
        ids = (torch.arange(x[..., 0].numel()) + 2) % 3 - 1
        return x, ids.view(shape).to(self.device, id_dtype)

    def call(self, x, ids, **options):
        return linfuse.linear(
            x, self.weight, self.bias, adapters=self.pool, adapter_ids=ids, **options
        )

    def adapter_part(self, x, ids):
        return torch.einsum("...k,...nk->...n", _exact(x), self._deltas[ids.cpu().long()])

    def expected(self, x, ids):
        return _exact(x) @ _exact(self.matrix).T + _exact(self.bias) + self.adapter_part(x, ids)


def _exact(tensor):
    return tensor.detach().cpu().double()
