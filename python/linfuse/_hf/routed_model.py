"""What load_model adds to any Transformers model: named adapters, chosen for each row."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from linfuse._files.hub import HubOptions
from linfuse._files.messages import naming_adapter
from linfuse._hf.adapter_registry import AdapterRegistry, check_adapter_name
from linfuse._hf.batch_widths import BatchWidths
from linfuse._hf.batches import batch_of, by_name
from linfuse._hf.classification import classify
from linfuse._hf.ignored_inputs import (
    refuse_bypassed_encoders,
    refuse_unadapted_embeddings,
    refuse_unknown_inputs,
    refuse_unknown_tokens,
)
from linfuse._hf.layers import Adaptable, refuse_conversion
from linfuse._hf.model_class import Forward
from linfuse._hf.replay.generation import replaying_forward
from linfuse._hf.routing import BASE_NAME, ForwardPass, calling, generating, holding, running
from linfuse._hf.separate_runs import run_encoder
from linfuse._hf.sharding import check_ranks_agree
from linfuse._hf.vocabulary import close_vocabularies
from linfuse._peft.folder import read_adapter
from linfuse.weight import Weight

Names = str | Sequence[str] | None


class RoutedModel(BatchWidths, torch.nn.Module):
    """Comes before the Transformers class in the bases of a model from `load_model`."""

    device: torch.device
    _adapter_registry: AdapterRegistry
    _known_inputs: frozenset[str]

    def load_adapter(
        self,
        name: str,
        path: str | os.PathLike[str],
        *,
        revision: str | None = None,
        token: str | bool | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        subfolder: str | None = None,
        local_files_only: bool = False,
    ) -> None:
        """Load a PEFT LoRA folder or Hub name under a new name, or raise and change nothing."""
        check_adapter_name(name)
        hub = HubOptions(revision, token, cache_dir, subfolder, local_files_only)
        with naming_adapter(name):
            adapter = read_adapter(path, hub)
        self._adapter_registry.load(name, adapter)

    def unload_adapter(self, name: str) -> None:
        """Free an adapter's slot and memory. If it is the active one, calls go on asking for it."""
        self._adapter_registry.unload([name])

    def delete_adapter(self, adapter_names: str | Sequence[str]) -> None:
        """Unload one adapter or several. In place of the active one, calls get the base model."""
        names = [adapter_names] if isinstance(adapter_names, str) else list(adapter_names)
        self._adapter_registry.unload(names)
        if self._adapter_registry.chosen in names:
            self._adapter_registry.activate(None)

    def set_adapter(self, adapter_name: str | Sequence[str]) -> None:
        """Choose the adapter of the calls that name none, in all threads. "__base__" is none."""
        names: Any = adapter_name if isinstance(adapter_name, list | tuple) else [adapter_name]
        if len(names) > 1:
            raise ValueError(
                f"set_adapter: adapter_name is {adapter_name!r}, expected one: a row has one "
                "adapter. Combine them with PEFT's add_weighted_adapter, or give each row its own "
                "with adapter_names"
            )
        name = next(iter(names), BASE_NAME)
        if name != BASE_NAME:
            check_adapter_name(name)
        self._adapter_registry.activate(None if name == BASE_NAME else name)

    def active_adapters(self) -> list[str]:
        """The adapter of the calls that name none, or an empty list."""
        return list(filter(None, [self._adapter_registry.active]))

    def disable_adapters(self) -> None:
        """Give the calls that name no adapter the base model, until `enable_adapters`."""
        self._adapter_registry.enable(False)

    def enable_adapters(self) -> None:
        self._adapter_registry.enable(True)

    @property
    def peft_config(self) -> dict[str, SimpleNamespace]:
        """The fields of each loaded adapter's config, by its name."""
        configs = self._adapter_registry.configs()
        return {name: SimpleNamespace(**fields) for name, fields in configs.items()}

    def num_parameters(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        """Of the base model. A quantised weight counts as the values that it stands for."""
        plain: int = super().num_parameters(only_trainable, exclude_embeddings)  # type: ignore[misc]
        packed = sum(weight.shape.numel() for weight in self._quantized_weights())
        return plain if only_trainable else plain + packed

    def get_memory_footprint(self, return_buffers: bool = True) -> int:
        """The bytes of its weights, and of the adapters that are on the device."""
        plain: int = super().get_memory_footprint(return_buffers)  # type: ignore[misc]
        packed = sum(weight.nbytes for weight in self._quantized_weights())
        return plain + packed + self._adapter_registry.nbytes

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
                f"tokens, and an adapter brings its own; for a base of {asked}, resize it in "
                "Transformers and give load_model the result"
            )
        return embedding

    def save_pretrained(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "a model from linfuse.load_model can't be saved: Transformers could not read its layers"
        )

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError("a model from linfuse.load_model can't be copied or pickled; load it again")

    def _quantized_weights(self) -> list[Weight]:
        weights = (value for module in self.modules() for value in vars(module).values())
        return [weight for weight in weights if isinstance(weight, Weight)]

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        # Refuse here, before the embedding is converted and the first pool refuses.
        pools = (module.pool for module in self.modules() if isinstance(module, Adaptable))
        refuse_conversion("this model", pools, fn)
        return super()._apply(fn, recurse)

    @contextmanager
    def _routed(
        self, names: Names, inputs: Mapping[str, Any], *, by_rows: bool
    ) -> Iterator[ForwardPass]:
        registry, batch, generation = self._adapter_registry, batch_of(inputs), generating.get()
        is_a_step = names is None and generation is not None and generation.registry is registry
        asked = registry.active if names is None and not is_a_step else names
        if (group := getattr(self, "_process_group", None)) is not None and group.size() > 1:
            check_ranks_agree(group, self.device, asked, inputs)
        with (
            nullcontext(generation.selection and generation.selection.for_rows(batch.rows))
            if is_a_step and generation
            else registry.select(asked, batch.rows)
        ) as selection:
            if selection is not None and not is_a_step:
                refuse_unknown_tokens(self.config, selection, inputs)
                refuse_unadapted_embeddings(self, selection, inputs)
                if names is not None:  # The active adapter serves a caller's own encoding too.
                    refuse_bypassed_encoders(self, selection, inputs)
            call = ForwardPass(selection, *batch, by_rows=by_rows)
            with holding(calling, registry), holding(running, call):
                yield call


def routed_forward(original: Any) -> Forward:
    replaying = replaying_forward(original)
    generates = original.can_generate()

    def forward(self: RoutedModel, *args: Any, adapter_names: Names = None, **kwargs: Any) -> Any:
        refuse_unknown_inputs(original.__name__, self._known_inputs, kwargs)
        inputs = by_name(original.forward, args, kwargs)
        with self._routed(adapter_names, inputs, by_rows=True) as call:

            def run(*args: Any, **kwargs: Any) -> Any:
                return close_vocabularies(replaying(self, *args, **kwargs))

            if call.selection is not None and call.selection.classifies:
                return classify(run, inputs, call, self.config.get_text_config().pad_token_id)
            if generates:
                return run(*args, **kwargs)
            return run_encoder(functools.partial(run, *args, **kwargs), call)

    # A compiled graph would keep the routing of the call that was traced.
    uncompiled: Forward = torch.compiler.disable(forward)
    return uncompiled
