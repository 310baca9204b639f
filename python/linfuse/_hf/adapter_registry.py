"""The named adapters of one model, and the choice among them for a batch's rows."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from linfuse._files.messages import abridged, naming_adapter
from linfuse._hf.adapter_store import AdapterStore
from linfuse._hf.fit.base_names import warn_of_another_base
from linfuse._hf.preparation import PreparedAdapter
from linfuse._hf.routing import (
    BASE_NAME,
    NO_ADAPTER,
    ForwardPass,
    Routed,
    Selection,
    awaiting_a_call,
    calling,
    holding,
    refusing_lost_context,
    running,
)
from linfuse._peft.folder import Adapter
from linfuse._serving.adapter_cache import AdapterCache, Entry, slot_of


def check_adapter_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"an adapter's name is {name!r}, expected a string")
    if name in ("", BASE_NAME):
        raise ValueError(f"an adapter can't be named {name!r}; {BASE_NAME!r} means no adapter")


class AdapterRegistry:
    def __init__(
        self,
        store: AdapterStore,
        head_slots: int,
        model_names: Collection[str],
        lacking: Collection[str],
    ) -> None:
        self._store = store
        self.labels = store.labels
        self._cache: AdapterCache[PreparedAdapter] = AdapterCache(store, head_slots)
        self._takes_heads = head_slots > 0
        self._model_names = model_names
        self._lacking = frozenset(lacking)
        self.chosen: str | None = None
        self._is_enabled = True
        self._awaiting: set[Routed] = set()
        self._choosing = threading.Lock()

    @property
    def active(self) -> str | None:
        """The adapter of the calls that name none."""
        return self.chosen if self._is_enabled else None

    @property
    def nbytes(self) -> int:
        return self._store.nbytes

    def configs(self) -> dict[str, Mapping[str, Any]]:
        return {name: each.config_fields for name, each in self._cache.adapters().items()}

    def load(self, name: str, adapter: Adapter) -> None:
        with naming_adapter(name):
            self._cache.check_unused(name)
            prepared = self._store.prepare(adapter)
            if prepared.saved and not self._takes_heads:
                replaced = abridged([each.sources[0] for each in prepared.saved])
                raise ValueError(f"it replaces {replaced}, but load_model's head_slots is 0")
            self._check_brings_the_lacking(prepared.replaced)
            warn_of_another_base(name, adapter, self._model_names)
            self._cache.add(name, prepared, has_head=bool(prepared.saved))
        self._note_active_adapter()

    def unload(self, names: Sequence[str]) -> None:
        self._cache.remove(names)
        self._note_active_adapter()

    def activate(self, name: str | None) -> None:
        if name is not None:
            self._cache.adapter(name)
        self.chosen = name
        self.enable(True)

    def enable(self, is_enabled: bool) -> None:
        self._is_enabled = is_enabled
        self._note_active_adapter()

    def check_base_may_change(self) -> None:
        if names := [repr(name) for name, each in self._cache.adapters().items() if each.is_dora]:
            raise RuntimeError(
                f"load_state_dict: the DoRA norms of {abridged(names)} were computed from the "
                "present weights; unload those adapters first, and load them again afterwards"
            )

    def running_pass(self) -> ForwardPass | None:
        """This thread's, unless that is another model's."""
        return running.get() if calling.get() is self else None

    @contextmanager
    def running_active(self) -> Iterator[Selection | None]:
        """For a part of the model that is called outside any call of the whole."""
        if (name := self.active) is None:
            yield None
            return
        with (
            self.select(name, 1) as selection,
            holding(calling, self),
            holding(running, ForwardPass(selection, 1, 1, by_rows=False)),
        ):
            yield selection

    @contextmanager
    def select(self, names: str | Sequence[str] | None, rows: int) -> Iterator[Selection | None]:
        """Route each row to its adapter, and keep those adapters on the device meanwhile."""
        names = None if names is None else _for_each_row(names, rows)
        if names is None or BASE_NAME in names:
            self._check_brings_the_lacking(frozenset())
        if names is None:
            yield None
            return
        distinct = [name for name in dict.fromkeys(names) if name != BASE_NAME]
        with self._cache.holding(distinct, lambda: self._check_apply(distinct)) as entries:
            held = dict(zip(distinct, map(slot_of, entries), strict=True))
            selection = self._selection([held.get(name, NO_ADAPTER) for name in names], entries)
            with refusing_lost_context(selection):
                yield selection
            self._check_apply(distinct)  # a hook or a logits processor may change the model

    def _selection(self, slots: list[int], entries: list[Entry[PreparedAdapter]]) -> Selection:
        store, used = self._store, dict.fromkeys(slots)
        layers = {slot_of(entry): _adapted_layers(entry) for entry in entries}
        sizes = {slot_of(entry): entry.adapter.vocabulary for entry in entries}
        is_resized = any(each != store.vocabulary for each in sizes.values())
        return Selection(
            self,
            torch.tensor(slots, dtype=torch.int32, device=store.device),
            frozenset().union(*layers.values()),
            {slot: store.classifier(slot) for slot in used},
            {slot: layers.get(slot, frozenset()) for slot in used},
            tensors_by_slot={slot: store.own_tensors(slot) for slot in used},
            vocabularies={slot: sizes.get(slot, store.vocabulary) for slot in used if is_resized},
        )

    def _check_apply(self, names: list[str]) -> None:
        replaced = self._store.replaced_modules() if names else set()
        for name in names:
            with naming_adapter(name):
                self._cache.adapter(name).check_applies(replaced)

    def _check_brings_the_lacking(self, replaced: frozenset[str]) -> None:
        if lacking := self._lacking - replaced:
            raise ValueError(
                f"the checkpoint has no weights for {abridged(list(lacking))}, so every row needs "
                "an adapter that has them in modules_to_save"
            )

    def _note_active_adapter(self) -> None:
        with self._choosing:
            adapter = self._cache.adapters().get(self.active or BASE_NAME)
            layers: set[Routed] = {*adapter.layers, *adapter.own} if adapter else set()
            for layer in self._awaiting - layers:
                del awaiting_a_call[layer]
            awaiting_a_call.update(dict.fromkeys(layers, weakref.ref(self)))
            self._awaiting = layers
            self.labels.show(adapter)


def _for_each_row(names: object, rows: int) -> Sequence[str]:
    if isinstance(names, str):
        return [names] * rows
    if not isinstance(names, list | tuple) or not all(isinstance(n, str) for n in names):
        raise TypeError(
            f"adapter_names is {names!r}, expected a name, or a list of one for each row"
        )
    if len(names) != rows:
        raise ValueError(f"adapter_names has {len(names)} names, but the batch has {rows} rows")
    return names


def _adapted_layers(entry: Entry[PreparedAdapter]) -> frozenset[Routed]:
    copies = [each.copy_in(slot_of(entry.head)) for each in entry.adapter.saved if entry.head]
    return frozenset([*entry.adapter.layers, *entry.adapter.own, *copies])
