"""Where a model keeps adapters on its device, and which part of an adapter goes where."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from linfuse._hf.classification import keep_last_tokens
from linfuse._hf.embedding import EmbeddingAdapters
from linfuse._hf.fit.ends import base_size
from linfuse._hf.fit.names import with_the_models_names
from linfuse._hf.fit.outline import Outline
from linfuse._hf.fit.whole_adapter import FittedAdapter, fit_adapter
from linfuse._hf.labels import Labels
from linfuse._hf.layers import Adaptable
from linfuse._hf.module_places import ModulePlaces, WeightStamp
from linfuse._hf.own_tensors import place_of
from linfuse._hf.preparation import (
    LayerChanges,
    PreparedAdapter,
    refuse_replaced,
    rounded,
    rounded_module,
)
from linfuse._hf.routing import Place, Tensors, Vocabulary
from linfuse._hf.row_layouts import find_row_layouts
from linfuse._hf.saved_modules import SavedCopies, SavedEmbeddings, SavedHeads
from linfuse._hf.token_rows import route_embedding_rows, route_head_rows
from linfuse._hf.token_tables import split_table
from linfuse._peft.factors import LoraFactors
from linfuse._peft.folder import Adapter, SavedModule
from linfuse._slices import prepare_slices


class AdapterStore:
    """It does not keep the model alive, so that dropping that frees its device memory at once."""

    def __init__(self, model: Any, layers: Sequence[Adaptable]) -> None:
        self._outline = outline = Outline(model, layers)
        like = layers[0].pool
        self.slots, self.device, self._max_rank = like.slots, like.device, like.max_rank
        embeddings = (EmbeddingAdapters(outline.modules[n], n, like) for n in outline.embeddings)
        self._layers = [*layers, *embeddings]
        self._layer_of = {name: layer for layer in self._layers for name in layer.sources}
        self._replaceable = find_row_layouts(model, self._layers)
        self._places = ModulePlaces(model, self._layers, self._replaceable.keys() - self._layer_of)
        self._skipping = {
            layer: prepare_slices(layer.pool, [None] * len(layer.sources)) for layer in self._layers
        }

        self._saved: dict[str, SavedCopies] = {}
        self._token_places: dict[str, Place] = {}
        for name in outline.embeddings:
            module, layer = outline.modules[name], self._layer_of[name]
            self._saved[name] = SavedEmbeddings(module, layer)
            self._token_places[name] = route_embedding_rows(module, layer)
        if outline.head:
            head = outline.modules[outline.head]
            head.register_forward_pre_hook(keep_last_tokens)
            self._saved[outline.head] = SavedHeads(head, head)
            self._token_places[outline.head] = route_head_rows(head)
        self._sizes = {name: base_size(outline, name) for name in outline.ends}
        self.vocabulary = self._vocabulary(self._sizes)
        self.labels = Labels(outline)
        self._classifiers: dict[int, SavedModule] = {}
        self._own: dict[int, Mapping[Place, Tensors]] = {}
        self._placing = threading.Lock()

    @property
    def nbytes(self) -> int:
        own = [t for slot in [*self._own.values()] for each in slot.values() for t in each.values()]
        own += [
            t
            for each in [*self._classifiers.values()]
            for t in (each.weight, each.bias)
            if t is not None
        ]
        holders: list[Any] = [*(layer.pool for layer in self._layers), *self._saved.values(), *own]
        return sum(holder.nbytes for holder in holders)

    def prepare(self, adapter: Adapter) -> PreparedAdapter:
        adapter = with_the_models_names(adapter, self._outline)
        gone = self.replaced_modules()
        refuse_replaced(frozenset([*adapter.factors, *adapter.tensors]) & gone)
        self._check_ranks(adapter.all_factors())
        replaceable = self._replaceable.keys() - self._outline.routers
        fitted = fit_adapter(adapter, self._outline.without(gone), replaceable)
        refuse_replaced(frozenset(fitted.factors) & gone)
        self._check_ranks(fitted.factors.items())  # an interleaved gate and up add theirs
        changes, saved, own = self._split(fitted)
        changed = {*changes.factors, *changes.biases}
        layers = {
            layer: changes.prepared_for(layer)
            for layer in self._layers
            if changed & {*layer.sources}
        }
        classifier, head = fitted.trained.classifier, self._outline.head
        if classifier and head:
            classifier = rounded_module(
                "the classifier", classifier, self._layer_of[head].pool.dtype
            )
        is_dora = adapter.config.dora
        return PreparedAdapter(
            layers,
            saved,
            own,
            classifier,
            self._vocabulary(self._sizes | {name: end.size for name, end in fitted.ends.items()}),
            modules=frozenset(changed).union(*(place.sources for place in own)),
            replaced=frozenset(fitted.trained.replaced),
            is_dora=is_dora,
            stamps={layer: WeightStamp(layer.base_weight()) for layer in layers if is_dora},
            config_fields=adapter.config.fields,
        )

    def replaced_modules(self) -> set[str]:
        return self._places.replaced()

    def fill(self, slot: int, adapter: PreparedAdapter) -> None:
        """Load the slot in every layer, as a batch may route through any, or else in none."""
        try:
            self._classifiers.pop(slot, None)
            self._own.pop(slot, None)
            for layer in self._layers:
                layer.pool._load_prepared(slot, adapter.layers.get(layer, self._skipping[layer]))
            self._own[slot] = {
                place: {name: tensor.to(self.device) for name, tensor in tensors.items()}
                for place, tensors in adapter.own.items()
            }
            if adapter.classifier is not None:
                weight, bias = adapter.classifier.weight, adapter.classifier.bias
                self._classifiers[slot] = SavedModule(
                    weight.to(self.device), None if bias is None else bias.to(self.device)
                )
        except BaseException:
            self.empty(slot)
            raise

    def fill_head(self, head_slot: int, adapter: PreparedAdapter) -> None:
        for copies, saved in adapter.saved.items():
            copies.store(head_slot, saved)

    def route(self, slot: int, adapter: PreparedAdapter, head_slot: int | None) -> None:
        """Send the slot's rows to the adapter's saved modules, and to the base's for the rest."""
        for copies in self._saved.values():
            copies.route(slot, head_slot if copies in adapter.saved else None)

    def empty(self, slot: int) -> None:
        self._classifiers.pop(slot, None)
        self._own.pop(slot, None)
        for layer in self._layers:
            layer.pool.unload(slot)

    def classifier(self, slot: int) -> SavedModule | None:
        return self._classifiers.get(slot)

    def own_tensors(self, slot: int) -> Mapping[Place, Tensors]:
        return self._own.get(slot, {})

    def _check_ranks(self, factors: Iterable[tuple[str, LoraFactors]]) -> None:
        for module, each in factors:
            if each.rank > self._max_rank:
                raise ValueError(
                    f"{module} has rank {each.rank}, above load_model's max_rank={self._max_rank}"
                )

    def _vocabulary(self, sizes: Mapping[str, int]) -> Vocabulary:
        tokens = max((sizes[name] for name in self._outline.embeddings), default=None)
        return Vocabulary(tokens, sizes.get(self._outline.head or ""))

    def _split(
        self, fitted: FittedAdapter
    ) -> tuple[LayerChanges, dict[SavedCopies, SavedModule], dict[Place, Tensors]]:
        """What the pools take, what the head slots take, and the rest."""
        changes = LayerChanges(dict(fitted.factors), dict(fitted.trained.biases), {})
        saved: dict[SavedCopies, SavedModule] = {}
        own: dict[Place, Tensors] = {}
        for name, change in fitted.ends.items():
            layer = self._layer_of[name]
            table = split_table(change, layer.base_weight(), layer.base_bias(name))
            if table.factors is not None:
                changes.factors[name] = table.factors
            if table.norms is not None:
                changes.norms[name] = table.norms
            if table.bias is not None:
                changes.biases[name] = table.bias
            if table.whole is not None:
                saved[self._saved[name]] = rounded_module(name, table.whole, layer.pool.dtype)
            if table.rows is not None:
                rows = {part: rounded(name, t, layer.pool.dtype) for part, t in table.rows.items()}
                own[self._token_places[name]] = rows
        for name, tensors in fitted.trained.replaced.items():
            module = self._outline.modules[name]
            layout = self._replaceable[name]
            values = {p: rounded(name, t, getattr(module, p).dtype) for p, t in tensors.items()}
            with self._placing:
                own[place_of(module, name, layout)] = values
        return changes, saved, own
