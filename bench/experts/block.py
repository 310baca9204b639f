"""An expert block with random weights and adapters, and the check of its result against fp32."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

import linfuse
from linfuse._bench.operands import dequantize, quantize, weight_copies
from linfuse._bench.workload import Rotation, WrongResult

SLOTS = 8
RANK = 16
FORMATS = ("bf16", "fp8", "int8", "int4", "mxfp4", "nvfp4", "nf4")
_COPIES = 2
_CHECKED_TOKENS = 64


@dataclass(frozen=True)
class Shape:
    hidden: int
    width: int
    experts: int
    top_k: int


def _pack_options(format: str, shape: Shape) -> dict[str, Any]:
    special: dict[str, dict[str, Any]] = {
        "bf16": {"format": "dense"},
        "fp8": {"format": "fp8", "activations": "fp8"},
        "int4": {"format": "int4", "group_size": math.gcd(128, shape.hidden, shape.width)},
    }
    return special.get(format, {"format": format})


class Block:
    def __init__(self, shape: Shape, device: torch.device) -> None:
        self.shape, self.device = shape, device
        self._generator = torch.Generator(device).manual_seed(0)
        h, i, e = shape.hidden, shape.width, shape.experts
        self._matrices = self._normal(e, 2 * i, h), self._normal(e, h, i)
        self._slices = [(h, (i, i)), (i, (h,))]
        self._factors = [
            [(self._normal(SLOTS, e, RANK, k), self._normal(SLOTS, e, n, RANK)) for n in widths]
            for k, widths in self._slices
        ]
        self._pools = [(self._pool(0), self._pool(1)) for _ in range(_COPIES)]
        self._weights: list[tuple[linfuse.Weight, linfuse.Weight]] = []

    def use(self, format: str) -> None:
        self._weights.clear()
        options = _pack_options(format, self.shape)
        gate_up = linfuse.pack(self._matrices[0], gate="stacked", **options)
        down = linfuse.pack(self._matrices[1], **options)
        self._weights += zip(*(weight_copies(w, _COPIES) for w in (gate_up, down)), strict=True)

    def checked_calls(self, tokens: int, adapters: int, calls: int) -> Rotation:
        """Each has its own uniform routing. Raises WrongResult if the first is not right."""
        x = self._normal(tokens, self.shape.hidden) * self.shape.hidden**0.5
        routings = [self._routing(tokens, adapters, first_slot) for first_slot in range(calls)]

        def call(index: int) -> torch.Tensor:
            expert_ids, weights, slots = routings[index % calls]
            pools = self._pools[index % _COPIES] if adapters else None
            gate_up, down = self._weights[index % _COPIES]
            return linfuse.moe(
                x, gate_up, down, expert_ids, weights, adapters=pools, adapter_ids=slots
            )

        rows = torch.randperm(tokens, device=self.device)[:_CHECKED_TOKENS]
        expert_ids, weights, slots = routings[0]
        own = None if slots is None else slots[rows]
        expected = self._in_fp32(x[rows], expert_ids[rows], weights[rows], own)
        # A hidden value that rounds the other way may move its fp8 code by an eighth.
        allowed = (
            0.1 if self._weights[0][0].activations else 0.04
        ) * expected.square().mean().sqrt()
        error = (call(0)[rows] - expected).abs() - torch.finfo(x.dtype).eps * expected.abs()
        if not (error <= allowed).all():
            raise WrongResult(
                f"an element is off by {error.max():.3g}, expected at most {allowed:.3g}"
            )
        return Rotation(call, calls)

    def _normal(self, *shape: int) -> torch.Tensor:
        values = torch.empty(shape, dtype=torch.bfloat16, device=self.device)
        return values.normal_(std=shape[-1] ** -0.5, generator=self._generator)

    def _pool(self, layer: int) -> linfuse.AdapterPool:
        pool = linfuse.AdapterPool(
            *self._slices[layer],
            slots=SLOTS,
            max_rank=RANK,
            dtype=torch.bfloat16,
            device=self.device,
            reserve=True,
            experts=self.shape.experts,
        )
        for slot in range(SLOTS):
            factors = self._factors[layer]
            pool.set(slot, [a[slot] for a, _ in factors], [b[slot] for _, b in factors])
        return pool

    def _routing(
        self, tokens: int, adapters: int, first_slot: int
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        scores = torch.rand(
            tokens, self.shape.experts, device=self.device, generator=self._generator
        )
        chosen, expert_ids = scores.topk(self.shape.top_k)
        if not adapters:
            return expert_ids.int(), chosen.softmax(1), None
        # Shuffled up to 256 tokens, and in equal runs above.
        shuffled = torch.randperm(tokens, device=self.device, generator=self._generator) % adapters
        runs = torch.arange(tokens, device=self.device) * adapters // tokens
        slots = ((shuffled if tokens <= 256 else runs) + first_slot) % SLOTS
        return expert_ids.int(), chosen.softmax(1), slots.int()

    def _in_fp32(
        self,
        x: torch.Tensor,
        expert_ids: torch.Tensor,
        weights: torch.Tensor,
        slots: torch.Tensor | None,
    ) -> torch.Tensor:
        matrices = [w.dequantize(torch.float32) for w in self._weights[0]]
        y = torch.zeros_like(x, dtype=torch.float32)
        for expert in expert_ids.unique().tolist():
            tokens, choices = torch.where(expert_ids == expert)
            own = None if slots is None else slots[tokens]
            gate, up = self._project(0, matrices[0], expert, x[tokens], own).chunk(2, 1)
            hidden = (functional.silu(gate) * up).to(x.dtype)
            output = self._project(1, matrices[1], expert, hidden, own)
            y[tokens] += output * weights[tokens, choices, None]
        return y

    def _project(
        self,
        layer: int,
        matrices: torch.Tensor,
        expert: int,
        x: torch.Tensor,
        slots: torch.Tensor | None,
    ) -> torch.Tensor:
        activations = self._weights[0][layer].activations
        inputs = dequantize(*quantize(x, activations)) if activations else x.float()
        sums = inputs @ matrices[expert].T
        if slots is None:
            return sums
        parts = [
            b[slots, expert].float() @ (a[slots, expert].float() @ x.float()[..., None])
            for a, b in self._factors[layer]
        ]
        return sums + torch.cat(parts, 1)[..., 0]
