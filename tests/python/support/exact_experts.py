"""Experts of small integers, whose sums are exact in fp32, so that results compare with ==."""

import torch
from exact_layer import integers

import linfuse


class ExactExperts:
    """int8 experts with biases and a ReLU gate, and pools with adapters in slots 0 and 1."""

    def __init__(self, device, dtype=torch.bfloat16, experts=5, h=48, i=24, reserve=False):
        self.device, self.dtype, self.experts, self.h, self.i = device, dtype, experts, h, i
        self.matrices = self.integers(experts, 2 * i, h), self.integers(experts, h, i)
        self.biases = self.integers(experts, 2 * i), self.integers(experts, h)
        self.gate_up, self.down = (
            linfuse.pack_quantized(matrix.to(torch.int8), torch.ones(1, device=device), gate=gate)
            for matrix, gate in zip(self.matrices, ["stacked", None], strict=True)
        )
        options = {"slots": 3, "max_rank": 16, "dtype": dtype, "device": device, "reserve": reserve}
        self.pools = (
            linfuse.AdapterPool(h, [i, i], experts=experts, **options),
            linfuse.AdapterPool(i, [h], experts=experts, **options),
        )
        self.sets = reserve
        # The last slot is that of id -1.
        self._deltas = [torch.zeros(4, *each.shape, dtype=torch.float64) for each in self.matrices]
        self.load(0, 8)
        self.load(1, 3, shared=True)

    def integers(self, *shape):
        return integers(*shape, device=self.device, dtype=self.dtype)

    def load(self, slot, rank, shared=False):
        """`shared` makes one of the factors that face the hidden size serve every expert."""
        outer = 1 if shared else self.experts
        counts = (outer, self.experts), (self.experts, outer)
        for pool, deltas, (of_a, of_b) in zip(self.pools, self._deltas, counts, strict=True):
            # Sparse, so that bf16 holds x @ a.T.
            a = [self.integers(of_a, rank, pool.k) * self._few(pool.k) for _ in pool.widths]
            b = [self.integers(of_b, width, rank) for width in pool.widths]
            (pool.set if self.sets else pool.load)(slot, a, b, scale=2.0)
            parts = [
                2 * _exact(each_b) @ _exact(each_a) for each_a, each_b in zip(a, b, strict=True)
            ]
            deltas[slot] = torch.cat(parts, 1)

    def inputs(self, tokens, choices=2):
        """x, expert ids, their weights, and adapter ids that go 1, -1, 0, 1 ..."""
        ids = torch.randint(self.experts, (tokens, choices), device=self.device)
        weights = 2.0 ** torch.randint(-1, 1, (tokens, choices), device=self.device)
        slots = (torch.arange(tokens, device=self.device) + 2) % 3 - 1
        return self.integers(tokens, self.h), ids, weights, slots

    def call(self, x, ids, weights, slots, op=linfuse.moe, **options):
        options = {
            "activation": "relu",
            "swiglu_limit": 7.0,
            "gate_up_bias": self.biases[0],
            "down_bias": self.biases[1],
            "adapters": self.pools,
            "adapter_ids": slots,
        } | options
        return op(x, self.gate_up, self.down, ids, weights, **options)

    def expected(self, x, ids, weights, slots):
        ids, slots = ids.cpu().long(), slots.cpu().long()[:, None]

        def project(index, inputs):
            matrices = _exact(self.matrices[index])[ids] + self._deltas[index][slots, ids]
            return (matrices @ inputs[..., None])[..., 0] + _exact(self.biases[index])[ids]

        gate, up = project(0, _exact(x)[:, None]).chunk(2, -1)
        outputs = project(1, gate.clamp(0, 7) * up.clamp(-7, 7))
        return (outputs * (_exact(weights) * (ids >= 0))[..., None]).sum(1)

    def _few(self, k):
        return (torch.randperm(k, device=self.device) < 4).to(self.dtype)


def _exact(tensor):
    return tensor.detach().cpu().double()
