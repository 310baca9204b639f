"""The named adapters of one model, and the pool slot that each has in every layer."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from linfuse.model.adapter_folder import Adapter, abridged, naming_adapter
from linfuse.model.layers import RoutedLinear
from linfuse.model.routing import BASE_NAME, NO_ADAPTER, Selection


@dataclass
class _Entry:
    slot: int
    adapted_layers: frozenset[torch.nn.Module]
    running_calls: int = 0


def check_adapter_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"an adapter's name is {name!r}, expected a string")
    if name in ("", BASE_NAME):
        raise ValueError(f"an adapter can't be named {name!r}; {BASE_NAME!r} means no adapter")


class AdapterRegistry:
    def __init__(self, model: torch.nn.Module, layers: list[RoutedLinear]) -> None:
        # Weak, so that dropping the model frees its device memory at once.
        self._model: Any = weakref.proxy(model)
        self._layers = layers
        self._slots = layers[0].pool.slots
        self._device = layers[0].pool.device
        self._entries: dict[str, _Entry] = {}
        # Loads and unloads take turns on the first lock. Batches wait only for the second.
        self._changing = threading.Lock()
        self._lock = threading.Lock()

    def load(self, name: str, adapter: Adapter) -> None:
        with self._changing, naming_adapter(name):
            if name in self._entries:
                raise ValueError("that name is already loaded; unload it first")
            taken = {entry.slot for entry in self._entries.values()}
            slot = next((slot for slot in range(self._slots) if slot not in taken), None)
            if slot is None:
                raise ValueError(
                    f"all {self._slots} slots are taken; unload an adapter or raise load_model's "
                    "slots"
                )
            self._check_factors_fit(adapter)
            self._check_nothing_is_left_over(adapter)
            self._fill(slot, adapter)
            adapted = frozenset(
                layer for layer in self._layers if adapter.factors.keys() & layer.sources
            )
            with self._lock:
                self._entries[name] = _Entry(slot, adapted)

    def unload(self, name: str) -> None:
        with self._changing:
            with self._lock:
                entry = self._entry(name)
                if entry.running_calls:
                    raise RuntimeError(f"adapter {name!r} is in use by a running batch")
                del self._entries[name]
            self._wait_for_all_streams()
            for layer in self._layers:
                layer.pool.unload(entry.slot)

    @contextmanager
    def select(self, names: Sequence[str], rows: int) -> Iterator[Selection]:
        """Route each row to its adapter, and keep those adapters loaded meanwhile."""
        if not isinstance(names, list | tuple) or not all(isinstance(n, str) for n in names):
            raise TypeError(f"adapter_names is {names!r}, expected a list with a name for each row")
        if len(names) != rows:
            raise ValueError(f"adapter_names has {len(names)} names, but the batch has {rows} rows")
        with self._lock:
            used = {name: self._entry(name) for name in names if name != BASE_NAME}
            for entry in used.values():
                entry.running_calls += 1
        try:
            slots = [used[name].slot if name in used else NO_ADAPTER for name in names]
            yield Selection(
                self,
                torch.tensor(slots, dtype=torch.int32, device=self._device),
                frozenset().union(*(entry.adapted_layers for entry in used.values())),
            )
        finally:
            with self._lock:
                for entry in used.values():
                    entry.running_calls -= 1

    def _entry(self, name: str) -> _Entry:
        if name not in self._entries:
            loaded = ", ".join(map(repr, self._entries)) or "none"
            raise ValueError(f"adapter {name!r} is not loaded (loaded: {loaded})")
        return self._entries[name]

    def _check_factors_fit(self, adapter: Adapter) -> None:
        slices = {
            source: (layer, width)
            for layer in self._layers
            for source, width in zip(layer.sources, layer.pool.widths, strict=True)
        }
        if unknown := [module for module in adapter.factors if module not in slices]:
            raise ValueError(
                f"the model has no adaptable layer named {abridged(unknown)}; "
                "was the adapter trained for another model?"
            )
        # An expert sees a subset of the tokens, which can't be traced back to their rows.
        if experts := [module for module in adapter.factors if "experts" in module.split(".")]:
            raise ValueError(f"adapters on experts are not supported: {abridged(experts)}")
        for module, factors in adapter.factors.items():
            layer, width = slices[module]
            rank, k = factors.a.shape
            if (len(factors.b), k) != (width, layer.in_features):
                raise ValueError(
                    f"{module} maps {layer.in_features} features to {width}, but its adapter maps "
                    f"{k} to {len(factors.b)}; was it trained for another model?"
                )
            if rank > layer.pool.max_rank:
                raise ValueError(
                    f"{module} has rank {rank}, above load_model's max_rank={layer.pool.max_rank}"
                )

    def _check_nothing_is_left_over(self, adapter: Adapter) -> None:
        # PEFT saves copies of the head and the embedding beside an adapter on either.
        parameters = dict(self._model.named_parameters(remove_duplicate=False))

        def repeats_the_base(key: str, tensor: torch.Tensor) -> bool:
            base = parameters.get(key.replace(".base_layer.", "."))
            return base is not None and torch.equal(tensor.to(base), base)

        others = adapter.other_tensors.items()
        if unused := [key for key, tensor in others if not repeats_the_base(key, tensor)]:
            raise ValueError(
                "only lora_A and lora_B weights of linear layers are supported, and these "
                f"tensors would be left unused: {abridged(unused)}"
            )

    def _fill(self, slot: int, adapter: Adapter) -> None:
        """Load the slot in every layer, as a batch may route through any, or else in none."""
        filled = []
        try:
            for layer in self._layers:
                slices = [adapter.factors.get(source) for source in layer.sources]
                try:
                    layer.pool.load(
                        slot,
                        [None if factors is None else factors.a for factors in slices],
                        [None if factors is None else factors.b for factors in slices],
                        [1.0 if factors is None else factors.scale for factors in slices],
                    )
                except ValueError as error:
                    raise ValueError(f"{', '.join(layer.sources)}: {error}") from error
                filled.append(layer)
            self._wait_for_all_streams()
        except BaseException:
            for layer in filled:
                layer.pool.unload(slot)
            raise

    def _wait_for_all_streams(self) -> None:
        # Other threads may run this model on streams of their own.
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
