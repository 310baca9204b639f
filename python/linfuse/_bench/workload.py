"""A case's tensors, the ways to compute it, and the check of a result against fp32."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.nn import functional

from linfuse._bench.cases import Case
from linfuse._bench.operands import POOL_SLOTS, Factors, Operands, dequantize, quantize
from linfuse._matmul import matmul
from linfuse._ops import Explanation, add_lora, explain, linear
from linfuse._pool import AdapterPool
from linfuse.weight import Weight

_STEEPEST_SILU = 1.1
# Enough that their graph takes the GPU longer than its launch takes the host.
_SPACERS_ALONE = 200
_FP32_SUMMATION_ERROR = 1e-4


@dataclass(frozen=True)
class Rotation:
    """`call(i)` computes the case from the i-th copy of its operands, counting round."""

    call: Callable[[int], torch.Tensor]
    copies: int


class WrongResult(RuntimeError):
    pass


class Workload:
    def __init__(self, case: Case, operands: Operands, least_calls: int) -> None:
        self.case = case
        self.operands = operands
        self.x = operands.normal(case.tokens, case.layer.k)
        self._least_calls = least_calls
        self._slots = max(POOL_SLOTS, case.adapters)
        self._initial_y = None if case.op.format else operands.normal(case.tokens, case.columns)

    def fused(self, kernel: str | None = None) -> Rotation:
        """linfuse's one call."""
        case, x, out = self.case, self.x, self._new_output()
        if case.op.format is None:
            routes = self._routes(self._cold_groups)
            return Rotation(
                lambda i: add_lora(out, x, *routes[i % len(routes)], kernel=kernel), len(routes)
            )
        if case.op.eight_bit:
            return self._eight_bit_product(case.op.format, out, kernel)
        weights = self._weights()
        options = self._options(kernel)
        choices = self._routes(self._layer_groups) if case.adapters else [(None, None)]

        def call(i: int) -> torch.Tensor:
            pool, ids = choices[i % len(choices)]
            w = weights[i % len(weights)]
            return linear(x, w, adapters=pool, adapter_ids=ids, out=out, **options)

        beyond_least = len(choices) if len(choices) > self._least_calls else 0
        return Rotation(call, max(len(weights), beyond_least))

    def explain(self, kernel: str | None = None) -> Explanation | None:
        """The plan of `fused`. There is none to show for `add_lora` or `matmul`."""
        case = self.case
        if case.op.format is None or case.op.eight_bit:
            return None
        pool, ids = self._routes(1)[0] if case.adapters else (None, None)
        w = self._weights()[0]
        return explain(self.x, w, adapters=pool, adapter_ids=ids, **self._options(kernel))

    def spacer(self) -> Rotation:
        """An ordinary kernel that writes x, and leaves its values as they are."""
        return Rotation(lambda _: self.x.mul_(1), _SPACERS_ALONE)

    def base_product(self) -> Rotation:
        """PyTorch's unquantised product alone: cuBLAS, on a GPU."""
        matrices = self.operands.matrices
        return Rotation(
            lambda i: functional.linear(self.x, matrices[i % len(matrices)]), len(matrices)
        )

    def plain_read(self) -> Rotation:
        """One pass over as many bytes as the packed weight has."""
        size = self._weights()[0].nbytes
        copies = self.operands.cold_copies(self.x.new_ones(-(-size // 4), dtype=torch.float32))
        return Rotation(lambda i: copies[i % len(copies)].sum(), len(copies))

    def int8pack_product(self) -> Rotation:
        """PyTorch's own weight-only int8 product."""
        codes, scales = self.operands.quantized("int8")
        copies, scales = self.operands.cold_copies(codes), scales[:, 0].to(self.x.dtype)
        return Rotation(
            lambda i: torch._weight_int8pack_mm(self.x, copies[i % len(copies)], scales),
            len(copies),
        )

    def unfused(self) -> Rotation:
        """The layer in plain PyTorch, with unquantised weights and batched adapter products."""
        case = self.case
        base = self.base_product() if case.op.format else None
        y = self._new_output()
        groups: list[Factors] = []
        if case.adapters and bool((self._ids >= 0).all()):
            count = min(self._cold_groups, self._least_calls) if base else self._cold_groups
            copies = self.operands.factors(self._slots, case.rank, self._pools_for(count))
            groups = [copies[p].select(first, case.adapters) for p, first in self._groups(count)]
            members, places = self._sorted_by_adapter()

        def call(i: int) -> torch.Tensor:
            total = base.call(i) if base else y
            if groups:
                factors = groups[i % len(groups)]
                shrunk = torch.bmm(self.x[members], factors.a.mT).split(case.rank, dim=2)
                slices = total.split(list(case.layer.widths), dim=1)
                for part, h, b in zip(slices, shrunk, factors.b, strict=True):
                    part += torch.bmm(h, b.mT).flatten(0, 1)[places]
            if not case.gate:
                return total
            gate, up = total.chunk(2, dim=1)
            return functional.silu(gate) * up

        return Rotation(call, base.copies if base else max(len(groups), 1))

    def check(self, result: torch.Tensor) -> None:
        """Raises WrongResult unless every element of a first `call(0)` is near the fp32 one."""
        case, epsilon = self.case, torch.finfo(self.x.dtype).eps
        expected = self._sums_in_fp32()
        # Allows for sums in another order, and for the rank-wide intermediate in x's type.
        allowed = (4 * epsilon + _FP32_SUMMATION_ERROR) * expected.square().mean().sqrt()
        if case.gate:
            gate, up = expected.chunk(2, dim=1)
            gate = functional.silu(gate)
            expected = gate * up
            allowed = allowed * (_STEEPEST_SILU * (up.abs() + allowed) + gate.abs())
        right = (result.float() - expected).abs() <= allowed + epsilon * expected.abs()
        if not right.all():
            token, column = divmod(int(right.flatten().byte().argmin()), case.columns)
            raise WrongResult(
                f"{int((~right).sum())} of {right.numel()} elements are wrong; [{token}, {column}] "
                f"is {result[token, column]:.5g}, expected {expected[token, column]:.5g}"
            )

    def _options(self, kernel: str | None) -> dict[str, Any]:
        activation = "silu" if self.case.gate else None
        return {
            "activation": activation,
            "kernel": kernel,
            "batch_invariant": self.case.op.invariant,
        }

    def _weights(self) -> list[Weight]:
        return self.operands.weights(self.case.op, self.case.gate)

    def _eight_bit_product(self, format: str, out: torch.Tensor, kernel: str | None) -> Rotation:
        x, x_scales = quantize(self.x, format)
        codes, scales = self.operands.quantized(format)
        copies = self.operands.cold_copies(codes)
        options: dict[str, Any] = {"scale_a": x_scales, "scale_b": scales.T, "kernel": kernel}
        options["fast_accum"] = format == "fp8"  # like most of the recorded peers
        return Rotation(
            lambda i: matmul(x, copies[i % len(copies)].T, out=out, **options), len(copies)
        )

    @cached_property
    def _ids(self) -> torch.Tensor:
        return self.case.ids()

    @property
    def _cold_groups(self) -> int:
        case = self.case
        return self.operands.copies_needed(
            case.adapters * case.adapter_parameters * self.x.element_size()
        )

    @property
    def _layer_groups(self) -> int:
        """One for each call, as more calls would slow the card down. Small batches may take more.

        Their streamed weights push nothing out of the cache, so the adapters must overfill it.
        """
        cold = self._cold_groups
        return min(cold, max(self._least_calls, 0 if self.case.is_large else cold // 2))

    def _pools_for(self, groups: int) -> int:
        return math.ceil(groups / (self._slots // self.case.adapters))

    def _groups(self, count: int) -> list[tuple[int, int]]:
        """A pool and a first slot for each of `count` sets of adapters that share no memory."""
        per_pool = self._slots // self.case.adapters
        return [(i // per_pool, i % per_pool * self.case.adapters) for i in range(count)]

    def _routes(self, count: int) -> list[tuple[AdapterPool, torch.Tensor]]:
        pools = self.operands.pools(self._slots, self.case.rank, self._pools_for(count))
        groups = self._groups(count)
        ids = {
            first: torch.where(self._ids < 0, self._ids, self._ids + first).to(self.x.device)
            for first in {first for _, first in groups}
        }
        return [(pools[pool], ids[first]) for pool, first in groups]

    def _sorted_by_adapter(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Each adapter's tokens, padded to [adapters, most], and where each token is among them."""
        tokens = [torch.where(self._ids == adapter)[0] for adapter in range(self.case.adapters)]
        members = torch.nn.utils.rnn.pad_sequence(tokens, batch_first=True)
        places = torch.empty_like(self._ids, dtype=torch.int64)
        for adapter, own in enumerate(tokens):
            places[own] = adapter * members.shape[1] + torch.arange(len(own), device="cpu")
        return members.to(self.x.device), places.to(self.x.device)

    def _new_output(self) -> torch.Tensor:
        if self._initial_y is not None:
            return self._initial_y.clone()
        return self.x.new_full((self.case.tokens, self.case.columns), math.nan)

    def _sums_in_fp32(self) -> torch.Tensor:
        case, x = self.case, self.x.float()
        if case.op.format:
            inputs = x
            if case.op.eight_bit or case.op.activations:
                inputs = dequantize(*quantize(self.x, case.op.format, case.op.grouped))
            sums = inputs @ self.operands.exact_matrix(case.op.format, case.op.grouped).T
        else:
            sums = self._new_output().float()
        if case.adapters:
            # Every token goes through every adapter, and a mask keeps its own.
            factors = self.operands.factors(self._slots, case.rank, 1)[0].select(0, case.adapters)
            own = self._ids[:, None] == torch.arange(case.adapters, device="cpu")
            shrunk = torch.einsum("tk,ark->tar", x, factors.a.float()) * own[..., None].to(x)
            slices = sums.split(list(case.layer.widths), dim=1)
            for part, h, b in zip(slices, shrunk.split(case.rank, dim=2), factors.b, strict=True):
                part += torch.einsum("tar,anr->tn", h, b.float())
        return sums
