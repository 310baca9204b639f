"""The named adapters of one model. All are kept on the host, and some have a slot in every pool."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from linfuse.model.adapter_fit import check_factors_fit, check_nothing_is_left_over
from linfuse.model.adapter_folder import Adapter, LoraFactors, abridged, naming_adapter
from linfuse.model.layers import RoutedLinear
from linfuse.model.routing import BASE_NAME, NO_ADAPTER, Selection
from linfuse.model.slot_table import SlotTable, Tenant


@dataclass(eq=False)
class _Entry(Tenant):
    factors: dict[str, LoraFactors] = field(default_factory=dict)
    adapted_layers: frozenset[torch.nn.Module] = frozenset()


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
        self._device = layers[0].pool.device
        self._entries: dict[str, _Entry] = {}
        self._table = SlotTable(layers[0].pool.slots)
        # Whatever writes to the pools takes turns on this. It is taken before the table's lock, so
        # a batch whose adapters are in place never waits for it.
        self._changing = threading.RLock()

    def load(self, name: str, adapter: Adapter) -> None:
        """It takes a slot only if one is free, and otherwise when a batch first asks for it."""
        with self._changing, naming_adapter(name):
            if name in self._entries:
                raise ValueError("that name is already loaded; unload it first")
            entry = self._checked_entry(adapter)
            try:
                with self._table.holding(lambda: [entry] * self._table.has_free_slot()) as placed:
                    self._fill_all(placed)
            except BaseException:
                with self._table.lock:
                    self._table.vacate(entry)
                raise
            with self._table.lock:
                self._entries[name] = entry

    def unload(self, name: str) -> None:
        with self._changing:
            with self._table.lock:
                entry = self._entry(name)
                if entry.users:
                    raise RuntimeError(f"adapter {name!r} is in use by a running batch")
                del self._entries[name]
                slot = self._table.vacate(entry)
            if slot is not None:
                self._wait_for_all_streams()
                self._empty(slot)

    @contextmanager
    def select(self, names: Sequence[str], rows: int) -> Iterator[Selection]:
        """Route each row to its adapter, and keep those adapters on the device meanwhile."""
        if not isinstance(names, list | tuple) or not all(isinstance(n, str) for n in names):
            raise TypeError(f"adapter_names is {names!r}, expected a list with a name for each row")
        if len(names) != rows:
            raise ValueError(f"adapter_names has {len(names)} names, but the batch has {rows} rows")
        distinct = [name for name in dict.fromkeys(names) if name != BASE_NAME]
        with self._table.holding(lambda: list(map(self._entry, distinct))) as entries:
            self._fill_all(entries)
            slot_of = {name: entry.slot for name, entry in zip(distinct, entries, strict=True)}
            slots = [slot_of.get(name, NO_ADAPTER) for name in names]
            yield Selection(
                self,
                torch.tensor(slots, dtype=torch.int32, device=self._device),
                frozenset().union(*(entry.adapted_layers for entry in entries)),
            )

    def _entry(self, name: str) -> _Entry:
        if name not in self._entries:
            loaded = abridged(list(map(repr, self._entries))) or "none"
            raise ValueError(f"adapter {name!r} is not loaded (loaded: {loaded})")
        return self._entries[name]

    def _checked_entry(self, adapter: Adapter) -> _Entry:
        """Refuses now whatever a pool would refuse in the middle of serving."""
        shapes = {
            source: (layer.in_features, width)
            for layer in self._layers
            for source, width in zip(layer.sources, layer.pool.widths, strict=True)
        }
        check_factors_fit(adapter, shapes)
        check_nothing_is_left_over(adapter, self._model)
        pool = self._layers[0].pool
        factors = {}
        for module, given in adapter.factors.items():
            if (rank := len(given.a)) > pool.max_rank:
                raise ValueError(
                    f"{module} has rank {rank}, above load_model's max_rank={pool.max_rank}"
                )
            a, b = given.a.to(pool.dtype), given.b.to(pool.dtype)
            scale = torch.tensor(given.scale, dtype=torch.float64, device="cpu").float()
            if not all(tensor.isfinite().all() for tensor in (a, b, scale)):
                raise ValueError(f"{module} has values or a scale too large for {pool.dtype}")
            factors[module] = LoraFactors(a, b, given.scale)
        adapted = frozenset(layer for layer in self._layers if factors.keys() & layer.sources)
        return _Entry(factors=factors, adapted_layers=adapted)

    def _fill_all(self, entries: list[_Entry]) -> None:
        if all(entry.filled for entry in entries):
            return
        with self._changing:
            self._wait_for_all_streams()  # the slots' last tenants may still be running
            for entry in entries:
                if entry.slot is not None and not entry.filled:
                    self._fill(entry.slot, entry.factors)
                    entry.filled = True

    def _fill(self, slot: int, factors: dict[str, LoraFactors]) -> None:
        """Load the slot in every layer, as a batch may route through any, or else in none."""
        try:
            for layer in self._layers:
                slices = [factors.get(source) for source in layer.sources]
                layer.pool.load(
                    slot,
                    [None if each is None else each.a for each in slices],
                    [None if each is None else each.b for each in slices],
                    [1.0 if each is None else each.scale for each in slices],
                )
        except BaseException:
            self._empty(slot)
            raise

    def _empty(self, slot: int) -> None:
        for layer in self._layers:
            layer.pool.unload(slot)

    def _wait_for_all_streams(self) -> None:
        # Other threads may run this model on streams of their own.
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
