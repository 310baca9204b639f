"""A classifier's number of labels, which losses and pipelines read from the model's config."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Mapping
from typing import Any

from linfuse._hf.fit.outline import Outline
from linfuse._hf.preparation import PreparedAdapter
from linfuse._hf.routing import ForwardPass, Place, Tensors


class Labels:
    def __init__(self, outline: Outline) -> None:
        self._config = outline.model.config
        self._base = self._shown = len(self._config.id2label or ())
        last = outline.task_layers[-1:]
        self._layer = [name for name in last if outline.linears[name][1] == self._base]
        # What the config had for each number, which its owner may have filled with names.
        self._names: dict[int, dict[str, Any]] = {}
        # A loss writes its problem_type to the config, and reads it back.
        self._copies: weakref.WeakKeyDictionary[ForwardPass, Any] = weakref.WeakKeyDictionary()

    def show(self, active: PreparedAdapter | None) -> None:
        """Gives the config the active adapter's labels, for a pipeline to read after its call."""
        count = self._count({} if active is None else active.own)
        if active is not None and active.classifier is not None:
            count = len(active.classifier.weight)
        if count != self._shown:
            fields = vars(self._config)
            self._names[len(fields["id2label"] or ())] = {
                name: fields.get(name) for name in ("id2label", "label2id")
            }
            fields.update(self._names_for(count))
            self._shown = count

    def count_in(self, call: ForwardPass) -> int | None:
        """The width of its logits, or None if that is what the model and its config say."""
        if not self._layer or (selection := call.selection) is None:
            return None
        count = max(self._count(selection.tensors_by_slot[s]) for s in selection.layers_by_slot)
        return None if count == self._base == self._shown else count

    def config_in(self, call: ForwardPass, config: Any) -> Any:
        if (count := self.count_in(call)) is None:
            return config
        if call not in self._copies:
            self._copies[call] = copy.copy(config)
            vars(self._copies[call]).update(self._names_for(count))
        return self._copies[call]

    def _count(self, own: Mapping[Place, Tensors]) -> int:
        heads = (tensors for place, tensors in own.items() if place.sources == self._layer)
        return next((len(head["weight"]) for head in heads), self._base)

    def _names_for(self, count: int) -> dict[str, Any]:
        names = {index: f"LABEL_{index}" for index in range(count)}
        plain = {"id2label": names, "label2id": {name: index for index, name in names.items()}}
        return self._names.get(count, plain)
