"""Named adapters. All are kept on the host, and those in use have a slot on the device."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import torch

from linfuse._files.messages import abridged
from linfuse._serving.copy_stream import CopyStream
from linfuse._serving.slot_table import SlotTable, Tenant

_Adapter = TypeVar("_Adapter")
_Stored = TypeVar("_Stored", contravariant=True)


class Store(Protocol[_Stored]):
    """The device's memory for adapters. Saved heads are large, and have slots of their own."""

    slots: int
    device: torch.device

    def fill(self, slot: int, adapter: _Stored) -> None: ...

    def fill_head(self, head_slot: int, adapter: _Stored) -> None: ...

    def route(self, slot: int, adapter: _Stored, head_slot: int | None) -> None: ...

    def empty(self, slot: int) -> None: ...


@dataclass(eq=False, kw_only=True)
class Entry(Tenant, Generic[_Adapter]):
    adapter: _Adapter
    # Its place among the saved heads, if it replaces the head or the embedding.
    head: Tenant | None

    def is_ready(self) -> bool:
        return self.filled and (self.head is None or self.head.filled)


class AdapterCache(Generic[_Adapter]):
    def __init__(self, store: Store[_Adapter], head_slots: int) -> None:
        self._store = store
        self._copies = CopyStream(store.device)
        self._entries: dict[str, Entry[_Adapter]] = {}
        self._table = SlotTable(store.slots, "adapters", "slots")
        # A batch takes its slots first and these second, so two batches never wait for each other.
        self._heads = SlotTable(min(head_slots, store.slots), "saved heads", "head_slots")
        # Whatever writes to the store takes turns on this. It is taken before the tables' locks, so
        # a batch whose adapters are in place never waits for it.
        self._changing = threading.RLock()

    def adapter(self, name: str) -> _Adapter:
        return self._entry(name).adapter

    def adapters(self) -> dict[str, _Adapter]:
        with self._table.lock:
            return {name: entry.adapter for name, entry in self._entries.items()}

    def check_unused(self, name: str) -> None:
        if name in self._entries:
            raise ValueError("that name is already loaded; unload it first")

    def add(self, name: str, adapter: _Adapter, *, has_head: bool) -> None:
        """It takes a slot only if one is free, and otherwise when a batch first asks for it."""
        entry = Entry(adapter=adapter, head=Tenant() if has_head else None)
        with self._changing:
            self.check_unused(name)
            try:
                self._fill_if_there_is_room(entry)
            except BaseException:
                self._vacate(entry)
                raise
            with self._table.lock:
                self._entries[name] = entry

    def remove(self, names: Sequence[str]) -> None:
        """All of them, or none."""
        with self._changing:
            with self._table.lock:
                for name in names:
                    if self._entry(name).users:
                        raise RuntimeError(f"adapter {name!r} is in use by a running batch")
                entries = [self._entries.pop(name) for name in set(names)]
            for entry in entries:
                self._vacate(entry)

    @contextmanager
    def holding(
        self, names: Sequence[str], check: Callable[[], None]
    ) -> Iterator[list[Entry[_Adapter]]]:
        """Keeps distinct adapters on the device for a batch. `check` runs before any is copied."""
        with (
            self._table.holding(lambda: list(map(self._entry, names))) as entries,
            self._heads.holding(lambda: [entry.head for entry in entries if entry.head]),
        ):
            check()
            self._fill_all(entries)
            try:
                yield entries
            finally:
                self._copies.end_batch()

    def _entry(self, name: str) -> Entry[_Adapter]:
        if name not in self._entries:
            loaded = abridged(list(map(repr, self._entries))) or "none"
            raise ValueError(f"adapter {name!r} is not loaded (loaded: {loaded})")
        return self._entries[name]

    def _fill_if_there_is_room(self, entry: Entry[_Adapter]) -> None:
        # Out of turn, as the batches ahead may be waiting for `_changing`, which this holds.
        table = self._table
        with table.holding(lambda: [entry] * table.has_free_slot(), in_turn=False) as placed:
            heads = [each.head for each in placed if each.head]
            with self._heads.holding(lambda: heads * self._heads.has_free_slot(), in_turn=False):
                self._fill_all(placed)

    def _fill_all(self, entries: list[Entry[_Adapter]]) -> None:
        if all(entry.is_ready() for entry in entries):
            return
        with self._changing:
            for entry in entries:
                if not entry.is_ready():
                    self._fill(entry)

    def _fill(self, entry: Entry[_Adapter]) -> None:
        head = entry.head if entry.head and entry.head.slot is not None else None
        with self._copies.writing():
            if not entry.filled:
                self._store.fill(slot_of(entry), entry.adapter)
            if head and not head.filled:
                self._store.fill_head(slot_of(head), entry.adapter)
            self._store.route(slot_of(entry), entry.adapter, head.slot if head else None)
        # Only now, as other threads use it as soon as it is marked.
        entry.filled = True
        if head:
            head.filled = True

    def _vacate(self, entry: Entry[_Adapter]) -> None:
        with self._table.lock:
            slot = self._table.vacate(entry)
        if entry.head:
            with self._heads.lock:
                self._heads.vacate(entry.head)
        if slot is not None:
            with self._copies.writing():
                self._store.empty(slot)


def slot_of(tenant: Tenant) -> int:
    assert tenant.slot is not None, "a held tenant has a slot"
    return tenant.slot
