"""The modules that take the place of a Transformers model's linear layers."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from linfuse._checkpoint.stored_layers import PackScheme
from linfuse._hf.routing import RowLayout, running, running_ids
from linfuse._hf.stored_forms import StoredForms
from linfuse._pool import AdapterPool
from linfuse._serving.dora import squared_row_norms
from linfuse._slices import SliceFactors
from linfuse._torch_private import submodules
from linfuse.nn import Linear
from linfuse.weight import Weight


class Adaptable(ABC):
    """Something whose pool has a slice for each of some modules of the original model."""

    pool: AdapterPool
    # The original name of each slice, which is how adapter files refer to it.
    sources: list[str]
    layout: RowLayout | None = None

    def shapes(self) -> dict[str, tuple[int, int]]:
        """The inputs and outputs of each source, as an adapter file has them."""
        widths = zip(self.sources, self.pool.widths, strict=True)
        return {source: (self.pool.k, width) for source, width in widths}

    def module_of(self, source: str) -> str:
        """The name of the module that stands for it in the model."""
        return source

    @abstractmethod
    def base_weight(self) -> Weight | torch.Tensor:
        """What `squared_norms` reads."""

    @abstractmethod
    def squared_norms(self, slices: Sequence[SliceFactors | None]) -> torch.Tensor:
        """Of W + scale * B @ A, for each output in `shapes`."""

    def base_bias(self, source: str) -> torch.Tensor | None:
        """That source's, as the original model has it."""
        return None

    def _part_for(self, source: str, bias: torch.Tensor | None) -> torch.Tensor | None:
        if bias is None:
            return None
        widths = [width for _, width in self.shapes().values()]
        return bias.split_with_sizes(widths)[self.sources.index(source)]

    def own_part(self, index: int, factors: SliceFactors) -> SliceFactors:
        """What the pool holds of a source's adapter."""
        return factors


def refuse_conversion(
    subject: str, pools: Iterable[AdapterPool], convert: Callable[[torch.Tensor], torch.Tensor]
) -> None:
    """to(), half(), cuda() and the rest arrive at a module as a function of one tensor."""
    for dtype, device in dict.fromkeys((pool.dtype, pool.device) for pool in pools):
        target = convert(torch.empty(0, dtype=dtype, device=device))
        if (target.dtype, target.device) != (dtype, device):
            raise RuntimeError(
                f"{subject} is fixed to {dtype} on {device}; for {target.dtype} on "
                f"{target.device}, pass dtype and device to linfuse.load_model"
            )


class RoutedLinear(Linear, Adaptable):
    """One or more of the original model's layers, stacked, with the running batch's adapters."""

    # GPT-2's layers, whose weights files hold as [K, N].
    was_conv1d = False

    def __init__(
        self,
        weight: Weight | torch.Tensor,
        bias: torch.Tensor | None,
        *,
        activation: str | None,
        pool: AdapterPool,
        sources: list[str],
        batch_invariant: bool,
        scheme: PackScheme,
    ) -> None:
        super().__init__(
            weight, bias, activation=activation, adapters=pool, batch_invariant=batch_invariant
        )
        self.pool = pool
        self.sources = sources
        self._forms = StoredForms("weight", weight, self.gate, scheme)

    def forward(
        self,
        x: torch.Tensor,
        adapter_ids: torch.Tensor | None = None,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        ids = running_ids(self, x) if adapter_ids is None else adapter_ids
        return super().forward(x, ids, residual)

    def fused(
        self,
        x: torch.Tensor,
        residual: torch.Tensor | None,
        norm_weight: torch.Tensor | None = None,
        norm_eps: float = 0.0,
    ) -> torch.Tensor:
        """With an RMSNorm in front. It is no call of the module, and runs no hooks."""
        ids = running_ids(self, x)
        adapters = None if ids is None else self.adapters
        return self._run(x, adapters, ids, residual, norm_weight, norm_eps)

    def base_weight(self) -> Weight | torch.Tensor:
        return self.weight

    def base_bias(self, source: str) -> torch.Tensor | None:
        return self._part_for(source, self.bias)

    def squared_norms(self, slices: Sequence[SliceFactors | None]) -> torch.Tensor:
        return squared_row_norms(self.weight, self.pool.widths, slices)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        with self._forms.following(self, state_dict, (prefix + "weight", prefix), error_msgs):
            super()._load_from_state_dict(
                state_dict,
                prefix,
                local_metadata,
                strict,
                missing_keys,
                unexpected_keys,
                error_msgs,
            )


class WideLinear(RoutedLinear):
    """One that Transformers keeps in fp32 in a 16-bit model, as T5's would overflow."""

    def forward(
        self,
        x: torch.Tensor,
        adapter_ids: torch.Tensor | None = None,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return super().forward(x.float(), adapter_ids, residual)


class OutputSlice(torch.nn.Module):
    """Stands in for q, k or v. The first one called runs the fused layer for all of them.

    This leaves the attention code to Transformers, where it differs by family and by version.
    """

    def __init__(self, attention: Any, index: int) -> None:
        super().__init__()
        # Through the attention module, where a user may replace the fused layer.
        self._source = weakref.ref(attention), index, list(attention.qkv_proj.pool.widths)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        reference, index, widths = self._source
        attention: Any = reference()
        fused = submodules(attention)["qkv_proj"]
        forward_pass = running.get()
        unclaimed = {} if forward_pass is None else forward_pass.unclaimed
        computed_for, slices = unclaimed.pop(fused, (None, {}))
        if computed_for is not x or index not in slices:
            slices = dict(enumerate(fused(x).split_with_sizes(widths, -1)))
        output = slices.pop(index)
        if slices:
            unclaimed[fused] = (x, slices)
        return output

    def stands_for(self, attention: torch.nn.Module, index: int) -> bool:
        reference, own_index, _ = self._source
        return reference() is attention and own_index == index

    def extra_repr(self) -> str:
        _, index, widths = self._source
        return f"start={sum(widths[:index])}, width={widths[index]}"


class GatedMLP(torch.nn.Module):
    """down(act(gate(x)) * up(x)) in two calls."""

    def __init__(self, gate_up_proj: RoutedLinear, down_proj: torch.nn.Module) -> None:
        super().__init__()
        self.gate_up_proj = gate_up_proj
        self.down_proj = down_proj

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = self.down_proj(self.gate_up_proj(x))
        return output

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("gate_proj", "up_proj", "act_fn", "activation_fn"):
            raise AttributeError(f"{name} is fused into gate_up_proj, so a new one would never run")
        super().__setattr__(name, value)


class FusedActivation(torch.nn.Module):
    """Stands in for an activation, which the layer before applies unless a user replaced that."""

    def __init__(self, mlp: Any, layer: str, original: torch.nn.Module) -> None:
        super().__init__()
        self.original = original
        self._source = weakref.ref(mlp), weakref.ref(getattr(mlp, layer)), layer

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        mlp, fused, layer = self._source
        is_applied = fused() in getattr(mlp(), layer).modules()
        output: torch.Tensor = x if is_applied else self.original(x)
        return output
