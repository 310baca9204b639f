"""Whether a model can serve an adapter in full."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, NoReturn

import torch

from linfuse._files.messages import abridged
from linfuse._hf.embedding import adaptable_embedding
from linfuse._peft.fields import MERGE_REMEDY
from linfuse._peft.folder import Adapter
from linfuse._peft.targets import endings

_ANOTHER_BASE = "was the adapter trained for another base model?"


def check_fit(adapter: Adapter, model: Any, linears: Mapping[str, tuple[int, int]]) -> None:
    """`linears` has the inputs and outputs of each adaptable linear layer.

    A model on the meta device can only show that shapes agree.
    """
    embedding, head = adaptable_embedding(model), adaptable_head(model, linears)
    # Both are stored as [vocabulary, hidden].
    ends = {
        name: tuple(model.get_submodule(name).weight.shape) for name in (embedding, head) if name
    }
    _refuse_added_tokens(adapter, ends)
    _check_factors(adapter, linears, {embedding: ends[embedding]} if embedding else {})
    _check_saved_modules(adapter, model, ends)
    _check_classifier(adapter, model, head, linears)
    if adapter.config.ties_head and embedding and head:
        _check_tied_head(adapter, model, embedding, head)
    _check_nothing_is_left_over(adapter, model)
    _check_nothing_saved_is_missing(adapter, model, linears)
    _check_missing_layers(adapter, linears, embedding, head)


def adaptable_head(model: Any, linears: Mapping[str, object]) -> str | None:
    head = model.get_output_embeddings()
    names = (name for name, module in model.named_modules() if module is head)
    return next((name for name in names if name in linears), None)


def _refuse_added_tokens(adapter: Adapter, ends: Mapping[str, tuple[int, ...]]) -> None:
    for module, (vocabulary, hidden) in ends.items():
        copies = (f"{module}.weight", f"{module}.base_layer.weight")
        shapes = [tuple(t.shape) for key, t in adapter.other_tensors.items() if key in copies]
        if saved := adapter.saved.get(module):
            shapes.append(tuple(saved.weight.shape))
        if factors := adapter.factors.get(module):
            inputs, outputs = factors.a.shape[1], len(factors.b)
            shapes.append((inputs, outputs) if factors.on_embedding else (outputs, inputs))
        for shape in shapes:
            if shape[1:] == (hidden,) and shape[0] != vocabulary:
                raise ValueError(
                    f"{module} has {vocabulary} tokens in the model and {shape[0]} in the adapter, "
                    f"and added tokens are not supported; resize the embeddings, {MERGE_REMEDY}"
                )


def _check_factors(
    adapter: Adapter,
    linears: Mapping[str, tuple[int, ...]],
    embeddings: Mapping[str, tuple[int, ...]],
) -> None:
    shapes = {
        module: (embeddings if factors.on_embedding else linears).get(module)
        for module, factors in adapter.factors.items()
    }
    unknown = [module for module, shape in shapes.items() if shape is None]
    if layers := [module for module in unknown if not adapter.factors[module].on_embedding]:
        raise ValueError(
            f"the model has no adaptable layer named {abridged(layers)}; {_ANOTHER_BASE}"
        )
    if unknown:
        raise ValueError(
            f"the adapter changes the embedding {abridged(unknown)}, but the model's adaptable "
            f"one is {abridged(list(embeddings)) or 'missing'}"
        )
    for module, factors in adapter.factors.items():
        k, n = factors.a.shape[1], len(factors.b)
        if (shape := shapes[module]) and shape != (k, n):
            raise ValueError(
                f"{module} maps {shape[0]} features to {shape[1]}, but its adapter maps {k} to "
                f"{n}; {_ANOTHER_BASE}"
            )


def _check_saved_modules(adapter: Adapter, model: Any, ends: Mapping[str, tuple[int, ...]]) -> None:
    if others := [module for module in adapter.saved if module not in ends]:
        _refuse_saved(others)
    for module, shape in ends.items():
        saved = adapter.saved.get(module)
        if saved is None:
            if module.endswith(adapter.config.saved_endings):
                raise ValueError(
                    f"modules_to_save names {module}, but the file has no weight for it"
                )
            continue
        if saved.weight.shape != shape:
            raise ValueError(
                f"{module}.weight is {list(saved.weight.shape)}, but the model's is {list(shape)}; "
                f"{_ANOTHER_BASE}"
            )
        has_bias = getattr(model.get_submodule(module), "bias", None) is not None
        if has_bias != (saved.bias is not None):
            where = "the model" if has_bias else "the adapter"
            raise ValueError(f"{module} has a bias only in {where}; {_ANOTHER_BASE}")


def _check_classifier(
    adapter: Adapter, model: Any, head: str | None, linears: Mapping[str, tuple[int, int]]
) -> None:
    if adapter.classifier is None:
        return
    if head is None:
        raise ValueError("a classifier stands in for the head, and this model's is not adaptable")
    # Encoders such as BERT have more than a head after their backbone, and pool in other ways.
    others = [m for name, m in model.named_children() if name != head and list(m.parameters())]
    if len(others) != 1:
        raise ValueError(
            f"a classifier takes the last token's state, which is not how those of "
            f"{model.config.model_type} are trained"
        )
    if (inputs := adapter.classifier.weight.shape[1]) != (hidden := linears[head][0]):
        raise ValueError(
            f"the classifier takes {inputs} features, but the model gives {hidden}; {_ANOTHER_BASE}"
        )


def _check_tied_head(adapter: Adapter, model: Any, embedding: str, head: str) -> None:
    # PEFT ties an adapter only to an embedding of this name, and then saves both halves.
    tied = model.config.get_text_config().tie_word_embeddings and embedding.endswith("embed_tokens")
    changed = adapter.factors.keys() | adapter.saved.keys()
    if tied and embedding in changed and head not in changed and adapter.classifier is None:
        raise ValueError(
            f"ensure_weight_tying is set, but the file has tensors for {embedding} and none for "
            f"{head}; load it in PEFT and save it again"
        )


def _check_nothing_is_left_over(adapter: Adapter, model: torch.nn.Module) -> None:
    """PEFT saves copies of the head and the embedding beside an adapter on either."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    unused = [
        key
        for key, tensor in adapter.other_tensors.items()
        if not _is_a_copy(tensor, parameters.get(key.replace(".base_layer.", ".")))
    ]
    listed = adapter.config.saved_endings
    if saved := [k for k in unused if any(part.endswith(listed) for part in _parents(k))]:
        _refuse_saved(saved)
    if biases := [key for key in unused if key.endswith(".bias")]:
        raise ValueError(
            f"trained biases of the base model are not supported: {abridged(biases)}; "
            f"{MERGE_REMEDY}"
        )
    if unused:
        raise ValueError(
            "these tensors are neither LoRA's nor copies of the model's, and would be left unused: "
            f"{abridged(unused)}; {_ANOTHER_BASE}"
        )


def _check_nothing_saved_is_missing(
    adapter: Adapter, model: torch.nn.Module, linears: Mapping[str, object]
) -> None:
    """The base's weights would stand in for trained ones. PEFT raises too."""
    if not (listed := frozenset(adapter.config.saved_endings)):
        return
    keys = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    keys += [f"{name}.weight" for name in linears]
    stored = [*adapter.other_tensors, *(f"{name}.weight" for name in adapter.saved)]
    absent = {m for key in keys for m in _parents(key)} - {m for k in stored for m in _parents(k)}
    if missing := [module for module in absent if not listed.isdisjoint(endings(module))]:
        raise ValueError(
            f"modules_to_save names {abridged(missing)}, but the file has no weight for it"
        )


def _check_missing_layers(
    adapter: Adapter, linears: Mapping[str, object], embedding: str | None, head: str | None
) -> None:
    """People do prune adapters, and PEFT leaves those layers as they start."""
    config, modules = adapter.config, set(linears)
    if config.targets is None and not config.targets_all_linear:
        return
    if embedding and not config.targets_all_linear:
        modules.add(embedding)
    if head and (config.targets_all_linear or config.ties_head or adapter.classifier):
        modules.remove(head)
    missing = [m for m in modules - adapter.factors.keys() if not config.field_that_omits(m)]
    if not missing:
        return
    fault = f"the config selects {abridged(missing)}, but the file has no tensors for them"
    if config.starts_at_random:
        raise ValueError(
            f"{fault}, and with init_lora_weights off they were random in training; if they were "
            "pruned, list them in exclude_modules"
        )
    warnings.warn(
        f"{adapter.folder}: {fault}, so they stay unadapted; {_ANOTHER_BASE}", stacklevel=2
    )


def _is_a_copy(tensor: torch.Tensor, base: torch.Tensor | None) -> bool:
    if base is None or base.shape != tensor.shape or not tensor.is_floating_point():
        return False
    if base.is_meta:
        return True
    # The trainer and load_model may have rounded one checkpoint to different types, and either
    # may have read an export of it in a third.
    base = base.cpu()
    return any(
        torch.equal(original.to(export).to(rounded.dtype), rounded)
        for original, rounded in ((tensor, base), (base, tensor))
        for export in (rounded.dtype, torch.float16, torch.bfloat16)
    )


def _parents(key: str) -> list[str]:
    """The modules that hold a tensor, unless it is PEFT's copy of the base's."""
    parts = key.split(".")
    return [] if "base_layer" in parts else [".".join(parts[:end]) for end in range(1, len(parts))]


def _refuse_saved(names: list[str]) -> NoReturn:
    raise ValueError(
        f"modules_to_save has {abridged(names)}, but only the head, the input embedding and a "
        f"classifier can be replaced; {MERGE_REMEDY}"
    )
