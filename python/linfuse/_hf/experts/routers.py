"""LoRA on routers, which multiply by their weight themselves.

What follows that product differs in every family, so it is left to Transformers, and only the
product is taken over.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from linfuse._hf.experts.kinds import is_in_registry
from linfuse._hf.experts.layers import RoutedExperts
from linfuse._hf.layers import Adaptable
from linfuse._hf.linear_layers import is_plain_linear
from linfuse._hf.model_class import Forward, extend_class
from linfuse._hf.routing import running_ids
from linfuse._ops import linear
from linfuse._pool import AdapterPool
from linfuse._serving.dora import squared_row_norms
from linfuse._slices import SliceFactors

_Product = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]


def router_layers(model: torch.nn.Module) -> list[str]:
    """The linear layers that are a router, or within one."""
    return [
        name
        for path, router in _routers(model)
        for name, module in router.named_modules(prefix=path)
        if is_plain_linear(module)
    ]


def find_routers(model: torch.nn.Module) -> dict[str, torch.dtype]:
    """The other routers that can take LoRA, and the type in which each multiplies."""
    dtypes = ((name, _product_dtype(router)) for name, router in _routers(model))
    return {name: dtype for name, dtype in dtypes if dtype is not None}


class RouterAdapters(Adaptable):
    def __init__(self, router: Any, name: str, pool: AdapterPool, batch_invariant: bool) -> None:
        """From now on, the router heeds its rows' adapters."""
        self._router = weakref.proxy(router)
        self.sources = [name]
        self.pool = pool
        self.batch_invariant = batch_invariant
        router._router_adapters = self
        extend_class(router, _AdaptedRouter, _adapted_forward)

    def base_weight(self) -> torch.Tensor:
        weight: torch.Tensor = self._router.weight
        return weight

    def squared_norms(self, slices: Sequence[SliceFactors | None]) -> torch.Tensor:
        return squared_row_norms(self.base_weight(), self.pool.widths, slices)

    def product(
        self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        ids, dtype = running_ids(self, x.flatten(0, -2)), self.pool.dtype
        with torch.autocast(x.device.type, enabled=False):  # its type may not be the model's
            return linear(
                x.to(dtype),
                weight.to(dtype),
                bias,
                adapters=None if ids is None else self.pool,
                adapter_ids=ids,
                batch_invariant=self.batch_invariant,
            )


class _AdaptedRouter(torch.nn.Module):
    _router_adapters: RouterAdapters


class _TakingProducts(TorchFunctionMode):
    def __init__(self, shape: torch.Size, product: _Product) -> None:
        super().__init__()
        self._shape = shape
        self._product = product
        self.count = 0

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is torch.nn.functional.linear and not kwargs and args[1].shape == self._shape:
            self.count += 1
            return self._product(args[0], args[1], args[2] if len(args) > 2 else None)
        return func(*args, **kwargs or {})


def _adapted_forward(original: Any) -> Forward:
    def forward(self: _AdaptedRouter, *args: Any, **kwargs: Any) -> Any:
        adapters, x = self._router_adapters, args[0] if args else next(iter(kwargs.values()))
        # Some routers flatten their input and some blocks do, so the rows are traced in one shape.
        is_adapted = running_ids(adapters, x.flatten(0, -2)) is not None
        if not is_adapted and not adapters.batch_invariant:
            return original.forward(self, *args, **kwargs)
        with _TakingProducts(adapters.base_weight().shape, adapters.product) as products:
            output = original.forward(self, *args, **kwargs)
        if is_adapted and products.count != 1:
            raise RuntimeError(
                f"{adapters.sources[0]} made {products.count} products with its weight that an "
                "adapter can reach, expected one"
            )
        return output

    return forward


def _routers(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    for path, block in model.named_modules():
        if any(is_in_registry(m) or isinstance(m, RoutedExperts) for m in block.children()):
            children = block.named_children()
            yield from ((f"{path}.{n}", m) for n, m in children if n in ("gate", "router"))


class _ProductSeenError(Exception):
    """Ends a trial of a router, whose other arguments are not known."""


def _product_dtype(router: Any) -> torch.dtype | None:
    """None unless it hands its weight, as it is but for the type, to PyTorch's `linear`."""
    own, found = dict(router.named_parameters(recurse=False)).get("weight"), []
    if is_plain_linear(router) or own is None or own.dim() != 2:
        return None

    def note(x: torch.Tensor, weight: torch.Tensor, _: torch.Tensor | None) -> torch.Tensor:
        if own.is_meta or torch.equal(weight, own.to(weight.dtype)):
            found.append(weight.dtype)
        raise _ProductSeenError

    parameters = inspect.signature(router.forward).parameters.values()
    others = [None for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD][1:]
    with suppress(Exception), torch.no_grad(), _TakingProducts(own.shape, note):
        router.forward(own.new_zeros(1, own.shape[1]), *others)
    return next(iter(found), None)
