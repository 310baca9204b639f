"""The named adapters of one model, and the choice among them for a batch's rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from linfuse._files.messages import abridged, naming_adapter
from linfuse._hf.adapter_store import AdapterStore, PreparedAdapter
from linfuse._hf.routing import BASE_NAME, NO_ADAPTER, Routed, Selection, refusing_lost_context
from linfuse._peft.folder import Adapter
from linfuse._serving.adapter_cache import AdapterCache, Entry, slot_of


def check_adapter_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"an adapter's name is {name!r}, expected a string")
    if name in ("", BASE_NAME):
        raise ValueError(f"an adapter can't be named {name!r}; {BASE_NAME!r} means no adapter")


class AdapterRegistry:
    def __init__(self, store: AdapterStore, head_slots: int) -> None:
        self._store = store
        self._cache: AdapterCache[PreparedAdapter] = AdapterCache(store, head_slots)
        self._takes_heads = head_slots > 0

    def load(self, name: str, adapter: Adapter) -> None:
        with naming_adapter(name):
            self._cache.check_unused(name)
            prepared = self._store.prepare(adapter)
            if prepared.saved and not self._takes_heads:
                raise ValueError(
                    f"it replaces {abridged(list(adapter.saved))}, but load_model's head_slots is 0"
                )
            self._cache.add(name, prepared, has_head=bool(prepared.saved))

    def unload(self, name: str) -> None:
        self._cache.remove(name)

    def check_base_may_change(self) -> None:
        if names := [repr(name) for name, each in self._cache.adapters().items() if each.is_dora]:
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
        with self._cache.holding(distinct, lambda: self._check_apply(distinct)) as entries:
            held = dict(zip(distinct, map(slot_of, entries), strict=True))
            slots = [held.get(name, NO_ADAPTER) for name in names]
            layers = {slot_of(entry): _adapted_layers(entry) for entry in entries}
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

    def _check_apply(self, names: list[str]) -> None:
        replaced = self._store.replaced_modules() if names else set()
        for name in names:
            with naming_adapter(name):
                self._cache.adapter(name).check_applies(replaced)


def _adapted_layers(entry: Entry[PreparedAdapter]) -> frozenset[Routed]:
    copies = [each.copy_in(slot_of(entry.head)) for each in entry.adapter.saved if entry.head]
    return frozenset([*entry.adapter.layers, *copies])
