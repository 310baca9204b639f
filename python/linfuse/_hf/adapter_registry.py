"""The named adapters of one model. All are kept on the host, and some have a slot in every pool."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from linfuse._files.messages import abridged, naming_adapter
from linfuse._hf.adapter_store import AdapterStore, PreparedAdapter
from linfuse._hf.routing import BASE_NAME, NO_ADAPTER, Routed, Selection, refusing_lost_context
from linfuse._peft.folder import Adapter
from linfuse._serving.copy_stream import CopyStream
from linfuse._serving.slot_table import SlotTable, Tenant


@dataclass(eq=False, kw_only=True)
class _Entry(Tenant):
    adapter: PreparedAdapter
    # Its place among the saved heads, if it replaces the head or the embedding.
    head: Tenant | None
    is_dora: bool

    def is_ready(self) -> bool:
        return self.filled and (self.head is None or self.head.filled)

    def adapted_layers(self) -> frozenset[Routed]:
        copies = [each.copy_in(_slot(self.head)) for each in self.adapter.saved if self.head]
        return frozenset([*self.adapter.layers, *copies])


def check_adapter_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"an adapter's name is {name!r}, expected a string")
    if name in ("", BASE_NAME):
        raise ValueError(f"an adapter can't be named {name!r}; {BASE_NAME!r} means no adapter")


class AdapterRegistry:
    def __init__(self, store: AdapterStore, head_slots: int) -> None:
        self._store = store
        self._copies = CopyStream(store.device)
        self._entries: dict[str, _Entry] = {}
        self._table = SlotTable(store.slots, "adapters", "slots")
        # A batch takes its slots first and these second, so two batches never wait for each other.
        self._heads = SlotTable(min(head_slots, store.slots), "saved heads", "head_slots")
        self._takes_heads = head_slots > 0
        # Whatever writes to the store takes turns on this. It is taken before the tables' locks, so
        # a batch whose adapters are in place never waits for it.
        self._changing = threading.RLock()

    def load(self, name: str, adapter: Adapter) -> None:
        """It takes a slot only if one is free, and otherwise when a batch first asks for it."""
        with naming_adapter(name):
            self._check_unused(name)
            prepared = self._store.prepare(adapter)
            if prepared.saved and not self._takes_heads:
                raise ValueError(
                    f"it replaces {abridged(list(adapter.saved))}, but load_model's head_slots is 0"
                )
            head = Tenant() if prepared.saved else None
            entry = _Entry(adapter=prepared, head=head, is_dora=adapter.config.dora)
            with self._changing:
                self._check_unused(name)
                try:
                    self._fill_if_there_is_room(entry)
                except BaseException:
                    self._vacate(entry)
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
            self._vacate(entry)

    def check_base_may_change(self) -> None:
        with self._table.lock:
            names = [repr(name) for name, entry in self._entries.items() if entry.is_dora]
        if names:
            raise RuntimeError(
                f"load_state_dict: the DoRA norms of {abridged(names)} were computed from the "
                "present weights; unload those adapters first, and load them again afterwards"
            )

    @contextmanager
    def select(self, names: Sequence[str], rows: int) -> Iterator[Selection]:
        """Route each row to its adapter, and keep those adapters on the device meanwhile."""
        if not isinstance(names, list | tuple) or not all(isinstance(n, str) for n in names):
            raise TypeError(f"adapter_names is {names!r}, expected a list with a name for each row")
        if len(names) != rows:
            raise ValueError(f"adapter_names has {len(names)} names, but the batch has {rows} rows")
        distinct = [name for name in dict.fromkeys(names) if name != BASE_NAME]
        with (
            self._table.holding(lambda: list(map(self._entry, distinct))) as entries,
            self._heads.holding(lambda: [entry.head for entry in entries if entry.head]),
        ):
            self._check_apply(distinct)
            self._fill_all(entries)
            slot_of = dict(zip(distinct, map(_slot, entries), strict=True))
            slots = [slot_of.get(name, NO_ADAPTER) for name in names]
            layers = {_slot(entry): entry.adapted_layers() for entry in entries}
            try:
                selection = Selection(
                    self,
                    torch.tensor(slots, dtype=torch.int32, device=self._store.device),
                    frozenset().union(*layers.values()),
                    {slot: self._store.classifier(slot) for slot in slots},
                    {slot: layers.get(slot, frozenset()) for slot in slots},
                )
                with refusing_lost_context(selection):
                    yield selection
                self._check_apply(distinct)  # a hook or a logits processor may change the model
            finally:
                self._copies.end_batch()

    def _check_apply(self, names: list[str]) -> None:
        replaced = self._store.replaced_modules() if names else set()
        for name in names:
            with naming_adapter(name):
                self._entry(name).adapter.check_applies(replaced)

    def _entry(self, name: str) -> _Entry:
        if name not in self._entries:
            loaded = abridged(list(map(repr, self._entries))) or "none"
            raise ValueError(f"adapter {name!r} is not loaded (loaded: {loaded})")
        return self._entries[name]

    def _check_unused(self, name: str) -> None:
        if name in self._entries:
            raise ValueError("that name is already loaded; unload it first")

    def _fill_if_there_is_room(self, entry: _Entry) -> None:
        # Out of turn, as the batches ahead may be waiting for `_changing`, which this holds.
        table = self._table
        with table.holding(lambda: [entry] * table.has_free_slot(), in_turn=False) as placed:
            heads = [each.head for each in placed if each.head]
            with self._heads.holding(lambda: heads * self._heads.has_free_slot(), in_turn=False):
                self._fill_all(placed)

    def _fill_all(self, entries: list[_Entry]) -> None:
        if all(entry.is_ready() for entry in entries):
            return
        with self._changing:
            for entry in entries:
                if not entry.is_ready():
                    self._fill(entry)

    def _fill(self, entry: _Entry) -> None:
        head = entry.head if entry.head and entry.head.slot is not None else None
        with self._copies.writing():
            if not entry.filled:
                self._store.fill(_slot(entry), entry.adapter)
            if head and not head.filled:
                for copies, saved in entry.adapter.saved.items():
                    copies.store(_slot(head), saved)
            self._store.route(_slot(entry), entry.adapter, head.slot if head else None)
        # Only now, as other threads use it as soon as it is marked.
        entry.filled = True
        if head:
            head.filled = True

    def _vacate(self, entry: _Entry) -> None:
        with self._table.lock:
            slot = self._table.vacate(entry)
        if entry.head:
            with self._heads.lock:
                self._heads.vacate(entry.head)
        if slot is not None:
            with self._copies.writing():
                self._store.empty(slot)


def _slot(tenant: Tenant) -> int:
    assert tenant.slot is not None, "a held tenant has a slot"
    return tenant.slot
