"""Where Transformers would put each stored tensor. It renames some, and merges or splits others."""

from __future__ import annotations

from dataclasses import dataclass

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

_KEEP_EVERY_VALUE = (Concatenate, MergeModulelist, Transpose)


@dataclass(frozen=True)
class Destination:
    # The model need not have a tensor of this name.
    name: str
    # False if the tensor is merged with others, split or rearranged on its way.
    is_direct: bool
    # Whether all its values end up in that one tensor, as an expert's do.
    is_whole: bool


class KeyMap:
    def __init__(self, model: PreTrainedModel) -> None:
        transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._whole_patterns = {
            pattern
            for converter in self._converters
            if all(isinstance(step, _KEEP_EVERY_VALUE) for step in converter.operations)
            for pattern in converter.source_patterns
        }
        self._prefix = model.base_model_prefix
        self.state = model.state_dict()

    def __getitem__(self, key: str) -> Destination:
        name, pattern = rename_source_key(
            key, self._renamings, self._converters, self._prefix, self.state
        )
        if name not in self.state and key in self.state:
            return Destination(key, is_direct=True, is_whole=True)
        is_direct = pattern is None
        return Destination(name, is_direct, is_whole=is_direct or pattern in self._whole_patterns)
