"""Which of the tensors that a model has no place for would have changed its result."""

from __future__ import annotations

import re
from collections.abc import Iterable

import torch
from transformers import PreTrainedModel

from linfuse._checkpoint.source import CONFIG_FILE
from linfuse._checkpoint.tensor_files import StoredTensor
from linfuse._files.messages import abridged
from linfuse._hf.checkpoint.key_map import KeyMap
from linfuse._hf.transformers_private import unused_key_patterns

# Transformer Engine's training state, and the scales of a KV cache or of attention, which stay
# unquantised. Earlier tools had those as the scales of the projections' outputs.
_INERT = re.compile(
    r"(^|\.)(_extra_state|([qkv]|kv|prob)_(scale|zero_point)|[kv]_proj\.([kv]_bias|output_scale))$"
)


def is_inert(key: str) -> bool:
    """Of a tensor that the model has no place for."""
    return _INERT.search(key) is not None


def check_none_dropped(
    model: PreTrainedModel, keys: KeyMap, unplaced: Iterable[StoredTensor]
) -> None:
    """Whole parts that the model lacks, such as a tower or further layers, may be left out."""
    modules = dict(model.named_modules(remove_duplicate=False))
    computed = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    known_unused = unused_key_patterns(model)
    dropped = []
    for tensor in unplaced:
        name = keys[tensor.name].name
        if name in computed:
            continue
        if any(re.search(pattern, name) for pattern in known_unused):
            continue
        spellings = name, f"{model.base_model_prefix}.{name}"
        if any(_is_part_of_a_layer(each, modules) for each in spellings) and not _is_null(tensor):
            dropped.append(tensor.name)
    if dropped:
        raise ValueError(
            f"the files hold {abridged(dropped)}, which the {type(model).__name__} of "
            f"{CONFIG_FILE} has no place for; without them its layers would compute something else"
        )


def _is_part_of_a_layer(name: str, modules: dict[str, torch.nn.Module]) -> bool:
    parent = owner = name.rpartition(".")[0]
    while owner not in modules:
        owner = owner.rpartition(".")[0]
    module = modules[owner]
    # A linear layer, a norm or an embedding.
    if not any(module.children()) and hasattr(module, "weight"):
        return True
    # Blocks once stored their masks and tables, but none of them as a module's weight.
    is_in_a_block = any(part.isdecimal() for part in owner.split("."))
    return is_in_a_block and owner != parent and name.endswith(".weight")


def _is_null(tensor: StoredTensor) -> bool:
    return tensor.name.endswith(".bias") and not any(s.any() for _, s in tensor.slabs())
