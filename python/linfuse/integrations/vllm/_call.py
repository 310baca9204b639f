"""One layer's call, behind ops that torch.compile can't see into.

vLLM traces a model once, and then captures separate CUDA graphs for batches with and without
adapters. Only code that runs in each capture can leave the adapters out of the latter.
"""

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.utils.torch_utils import direct_register_custom_op

import linfuse


@dataclass
class Routing:
    """The adapters of the batch that vLLM is about to run."""

    ids: Tensor  # a slot for each token, at a fixed address
    has_adapters: bool = False


class Call:
    """What an op finds by its handle."""

    def __init__(self, layer: Any) -> None:
        self.batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        self.routing: Routing | None = None
        self.layer: Callable[[], Any] = weakref.ref(layer)
        number = next(_NUMBERS)
        _CALLS[number] = self
        # As a tensor it is an input of the graph, so all blocks share one compiled piece.
        self.handle = torch.tensor([number], device="cpu")

    def ids_of(self, x: Tensor) -> Tensor | None:
        """None if no token has an adapter."""
        if self.routing is None or not self.routing.has_adapters:
            return None
        tokens = x.shape[:-1]
        ids = self.routing.ids[: tokens.numel()]
        return ids if len(tokens) == 1 else ids.view(tokens)


class LayerCall(Call):
    def __init__(self, layer: Any, activation: str | None) -> None:
        super().__init__(layer)
        self.activation = activation
        self.gate = "stacked" if activation else None
        self.columns = sum(layer.output_partition_sizes) // (2 if activation else 1)
        self.weight: linfuse.Weight | None = None  # or else the layer's own plain one
        self.pool: linfuse.AdapterPool | None = None

    @property
    def is_packed(self) -> bool:
        return self.weight is not None

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        y: Tensor = torch.ops.vllm.linfuse_linear(x, bias, self.handle, self.columns)
        return y

    def add_lora(self, y: Tensor, x: Tensor) -> Tensor:
        torch.ops.vllm.linfuse_add_lora(y, x, self.handle)
        return y

    def current_weight(self) -> linfuse.Weight | Tensor:
        if self.weight is not None:
            return self.weight
        plain: Tensor = self.layer().weight
        return plain


_NUMBERS = itertools.count()
_CALLS: weakref.WeakValueDictionary[float, Call] = weakref.WeakValueDictionary()


def call_of(handle: Tensor) -> Any:
    return _CALLS[handle.item()]


def _run(handle: Tensor, x: Tensor, bias: Tensor | None, **norm: Any) -> Tensor:
    call: LayerCall = call_of(handle)
    ids = call.ids_of(x)
    return linfuse.linear(
        x,
        call.current_weight(),
        bias,
        activation=call.activation,
        gate=call.gate if call.weight is None else None,
        adapters=None if ids is None else call.pool,
        adapter_ids=ids,
        batch_invariant=call.batch_invariant,
        **norm,
    )


def _linear(x: Tensor, bias: Tensor | None, handle: Tensor, columns: int) -> Tensor:
    return _run(handle, x, bias)


def _norm_linear(
    x: Tensor, weight: Tensor, eps: float, bias: Tensor | None, handle: Tensor, columns: int
) -> Tensor:
    return _run(handle, x, bias, norm_weight=weight, norm_eps=eps)


def _add_norm_linear(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    bias: Tensor | None,
    handle: Tensor,
    columns: int,
) -> tuple[Tensor, Tensor]:
    total = x.new_empty(x.shape)
    norm = {"norm_weight": weight, "norm_eps": eps, "norm_residual": residual, "norm_sum": total}
    return _run(handle, x, bias, **norm), total


def _empty_output(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], rest[-1]))


def _empty_output_and_sum(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return _empty_output(x, *rest), x.new_empty(x.shape)


def _add_lora(y: Tensor, x: Tensor, handle: Tensor) -> None:
    call: LayerCall = call_of(handle)
    if call.pool is not None and (ids := call.ids_of(x)) is not None:
        linfuse.add_lora(y, x, call.pool, ids)


direct_register_custom_op("linfuse_linear", _linear, fake_impl=_empty_output)
direct_register_custom_op("linfuse_norm_linear", _norm_linear, fake_impl=_empty_output)
direct_register_custom_op(
    "linfuse_add_norm_linear", _add_norm_linear, fake_impl=_empty_output_and_sum
)
direct_register_custom_op("linfuse_add_lora", _add_lora, ["y"], fake_impl=lambda *_: None)
