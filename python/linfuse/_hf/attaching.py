"""Making a converted Transformers model one that serves adapters."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from linfuse._hf.adapted_model import AdaptedModel, AdaptedWhisper
from linfuse._hf.adapter_registry import AdapterRegistry
from linfuse._hf.adapter_store import AdapterStore
from linfuse._hf.classification import keep_backbone_states
from linfuse._hf.ignored_inputs import known_inputs
from linfuse._hf.layers import Adaptable
from linfuse._hf.model_class import extend_class
from linfuse._hf.parts import route_parts
from linfuse._hf.routed_model import RoutedModel, routed_forward


def attach_adapters(
    model: Any,
    layers: Sequence[Adaptable],
    head_slots: int,
    names: Collection[str],
    lacking: Collection[str],
) -> AdapterRegistry:
    """In place. `names` are the checkpoint's, which has no weights for the `lacking` modules."""
    registry = AdapterRegistry(AdapterStore(model, layers), head_slots, names, lacking)
    model._adapter_registry = registry
    model._known_inputs = known_inputs(model)
    route_parts(model, registry)
    extend_class(model, _additions(model), routed_forward)
    for module in {model, model.base_model, model.get_decoder()}:
        module.register_load_state_dict_pre_hook(lambda *_: registry.check_base_may_change())
    if model.base_model is not model:
        model.base_model.register_forward_hook(keep_backbone_states)
    return registry


def _additions(model: Any) -> type:
    if not model.can_generate():
        return RoutedModel
    return AdaptedWhisper if hasattr(model, "generate_with_fallback") else AdaptedModel
