"""What load_model adds to a Transformers model: named adapters, chosen for each row."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NoReturn

import torch
from transformers import MaxTimeCriteria, PreTrainedModel

from linfuse._files.messages import naming_adapter
from linfuse._hf.adapter_registry import AdapterRegistry, check_adapter_name
from linfuse._hf.adapter_store import AdapterStore
from linfuse._hf.classification import classify, keep_backbone_states
from linfuse._hf.generate_arguments import GenerateArguments
from linfuse._hf.ignored_inputs import (
    known_inputs,
    refuse_bypassed_adapters,
    refuse_unknown_inputs,
)
from linfuse._hf.layers import Adaptable
from linfuse._hf.model_class import Forward, extend_class
from linfuse._hf.replay.generation import ReplayingModel, replaying_forward
from linfuse._hf.routing import ForwardPass, Selection, generating, holding, running
from linfuse._hf.sharding import check_ranks_agree, share_random_state
from linfuse._hf.towers import route_towers
from linfuse._peft.folder import read_adapter

_ROW_COPIES = ("num_beams", "num_return_sequences")


class AdaptedModel(ReplayingModel):
    """Comes before the Transformers class in the bases of a model from `load_model`."""

    config: Any
    _adapter_registry: AdapterRegistry
    _known_inputs: frozenset[str]

    def load_adapter(self, name: str, path: str | os.PathLike[str]) -> None:
        """Load a PEFT LoRA folder or Hub name under a new name, or raise and change nothing."""
        check_adapter_name(name)
        with naming_adapter(name):
            adapter = read_adapter(path)
        self._adapter_registry.load(name, adapter)

    def unload_adapter(self, name: str) -> None:
        """Free an adapter's slot and memory."""
        self._adapter_registry.unload(name)

    def generate(
        self, *args: Any, adapter_names: Sequence[str] | None = None, **kwargs: Any
    ) -> Any:
        """Transformers' generate, with an adapter's name or "__base__" for each prompt."""
        arguments = GenerateArguments(self, args, kwargs)
        if arguments.option("adapter_names") is not None:
            raise ValueError(
                "generate: adapter_names is in a GenerationConfig, where it has no effect; pass it "
                "to generate as a keyword"
            )
        if (group := getattr(self, "_process_group", None)) is not None and group.size() > 1:
            _refuse_time_limit(arguments)
        inputs = {**kwargs, "inputs": args[0]} if args else kwargs
        with self._routed(adapter_names, inputs, by_rows=False) as call:
            selection = call.selection
            if selection is not None:
                if selection.classifies:
                    raise ValueError(
                        f"generate: adapter_names is {adapter_names!r}, and one of those is a "
                        "sequence classifier; call the model itself for its logits"
                    )
                copies = max(arguments.option(name) or 1 for name in _ROW_COPIES)
                repeats = call.rows // len(selection.row_slots) * copies
                selection = replace(selection, repeats=repeats)
            if group is not None:
                share_random_state(group, self.device)
            with holding(generating, selection):
                return super().generate(*args, **kwargs)

    def generate_batch(self, *args: Any, **kwargs: Any) -> Any:
        # It runs the model in a thread of its own, which would serve the base to every row.
        names = kwargs.pop("adapter_names", None)
        configured = GenerateArguments(self, args, kwargs).option("adapter_names")
        if names is not None or configured is not None or generating.get() is not None:
            raise NotImplementedError("adapter_names is not supported with continuous batching")
        return super().generate_batch(*args, **kwargs)  # type: ignore[misc]

    def resize_token_embeddings(
        self,
        new_num_tokens: int | None = None,
        pad_to_multiple_of: int | None = None,
        mean_resizing: bool = True,
    ) -> Any:
        # Transformers would resize the embedding, and only then fail on the head.
        embedding = super().get_input_embeddings()  # type: ignore[misc]
        size = len(embedding.weight)
        asked = size if new_num_tokens is None else new_num_tokens
        if (asked := asked + -asked % (pad_to_multiple_of or 1)) != size:
            raise NotImplementedError(
                f"resize_token_embeddings: a model from linfuse.load_model keeps its {size} "
                f"tokens; for {asked}, resize it in Transformers and load that checkpoint"
            )
        return embedding

    def save_pretrained(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "a model from linfuse.load_model can't be saved: Transformers could not read its layers"
        )

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError("a model from linfuse.load_model can't be copied or pickled; load it again")

    def _get_static_cache_init_shape(self) -> Any:
        # It would count the config's heads, not this rank's. With None, the first keys decide.
        if getattr(self, "_process_group", None) is not None:
            return None
        return super()._get_static_cache_init_shape()  # type: ignore[misc]

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        # Refuse here, before the embedding is converted and the first pool refuses.
        pool = next(m.pool for m in self.modules() if isinstance(m, Adaptable))
        target = fn(torch.empty(0, dtype=pool.dtype, device=pool.device))
        if (target.dtype, target.device) != (pool.dtype, pool.device):
            raise RuntimeError(
                f"this model is fixed to {pool.dtype} on {pool.device}; for {target.dtype} on "
                f"{target.device}, pass dtype and device to linfuse.load_model"
            )
        return super()._apply(fn, recurse)

    @contextmanager
    def _routed(
        self, names: Sequence[str] | None, inputs: Mapping[str, Any], *, by_rows: bool
    ) -> Iterator[ForwardPass]:
        if (group := getattr(self, "_process_group", None)) is not None and group.size() > 1:
            check_ranks_agree(group, self.device, names, inputs)
        rows, length, input_ids = _batch(inputs)
        with (
            nullcontext(_selection_of_generate(self, rows))
            if names is None
            else self._adapter_registry.select(names, rows)
        ) as selection:
            if names is not None and selection is not None:
                refuse_bypassed_adapters(self, selection, inputs)
            call = ForwardPass(selection, rows, length, input_ids, by_rows=by_rows)
            with holding(running, call):
                yield call


def check_head_slots(head_slots: object) -> None:
    if type(head_slots) is not int or head_slots < 0:
        raise ValueError(f"load_model: head_slots is {head_slots!r}, expected an integer from 0 up")


def attach_adapters(
    model: Any, layers: Sequence[Adaptable], *, head_slots: int = 4
) -> AdapterRegistry:
    """Make a converted Transformers model an AdaptedModel, in place.

    `head_slots` adapters with a saved head or embedding can be on the device at once.
    """
    check_head_slots(head_slots)
    registry = AdapterRegistry(AdapterStore(model, layers), head_slots)
    extend_class(model, AdaptedModel, _adapted_forward)
    model._adapter_registry = registry
    model._known_inputs = known_inputs(model)
    route_towers(model, registry)
    parts = {module for module in model.modules() if isinstance(module, PreTrainedModel)}
    for part in (parts | {model.base_model, model.get_decoder()}) - {model}:
        part._known_inputs = known_inputs(part)
        part.register_forward_pre_hook(_check_call_of_a_part, with_kwargs=True)
    for module in {model, model.base_model, model.get_decoder()}:
        module.register_load_state_dict_pre_hook(lambda *_: registry.check_base_may_change())
    if model.base_model is not model:
        model.base_model.register_forward_hook(keep_backbone_states)
    return registry


def _adapted_forward(original: Any) -> Forward:
    positional = list(inspect.signature(original.forward).parameters)[1:]
    replaying = replaying_forward(original)

    def forward(
        self: AdaptedModel, *args: Any, adapter_names: Sequence[str] | None = None, **kwargs: Any
    ) -> Any:
        refuse_unknown_inputs(original.__name__, self._known_inputs, kwargs)
        inputs = dict(zip(positional, args, strict=False), **kwargs)
        with self._routed(adapter_names, inputs, by_rows=True) as call:
            if call.selection is not None and call.selection.classifies:
                pad_token = self.config.get_text_config().pad_token_id
                run = functools.partial(replaying, self)
                return classify(run, inputs, call, pad_token)
            return replaying(self, *args, **kwargs)

    # A compiled graph would keep the routing of the call that was traced.
    uncompiled: Forward = torch.compiler.disable(forward)
    return uncompiled


def _refuse_time_limit(arguments: GenerateArguments) -> None:
    if arguments.option("max_time") is not None or arguments.has_criterion(MaxTimeCriteria):
        raise ValueError(
            "generate: max_time is not supported with tp_group, as ranks that stop at different "
            "tokens wait for each other forever; use max_new_tokens"
        )


def _selection_of_generate(model: AdaptedModel, rows: int) -> Selection | None:
    selection = generating.get()
    if selection is None or selection.registry is not model._adapter_registry:
        return None
    prompts = len(selection.row_slots)
    if rows in (prompts, prompts * selection.repeats):
        return selection
    if selection.is_uniform:
        return selection.only(*selection.layers_by_slot)
    raise RuntimeError(
        f"generate ran {rows} rows for {prompts} adapter_names, so their adapters are unknown; "
        "this decoding method needs one call for each adapter"
    )


def _batch(inputs: Mapping[str, Any]) -> tuple[int, int, torch.Tensor | None]:
    """The rows, their length, and their tokens if those are given."""
    for name in "inputs", "input_ids", "inputs_embeds":
        if isinstance(given := inputs.get(name), torch.Tensor) and given.dim() > 1:
            return given.shape[0], given.shape[1], given if given.dim() == 2 else None
    return 1, 1, None  # Without a prompt, generate starts one row from the BOS token.


def _check_call_of_a_part(part: Any, args: Any, kwargs: Mapping[str, Any]) -> None:
    # It would swallow adapter_names with its other keywords, and serve the base.
    if kwargs.get("adapter_names") is not None:
        raise TypeError(
            f"adapter_names goes to the model from load_model, not to its {type(part).__name__}; "
            "for hidden states, pass output_hidden_states=True"
        )
    if running.get() is None:
        refuse_unknown_inputs(type(part).__name__, part._known_inputs, kwargs)
