"""Where Transformers would put each stored tensor. It renames some, and merges or splits others."""

from __future__ import annotations

from dataclasses import dataclass

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key


@dataclass(frozen=True)
class Destination:
    # The model need not have a tensor of this name.
    name: str
    # False if the tensor is merged with others, split or rearranged on its way.
    is_direct: bool


class KeyMap:
    def __init__(self, model: PreTrainedModel) -> None:
        transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._prefix = model.base_model_prefix
        self.state = model.state_dict()

    def __getitem__(self, key: str) -> Destination:
        name, converter = rename_source_key(
            key, self._renamings, self._converters, self._prefix, self.state
        )
        if name not in self.state and key in self.state:
            return Destination(key, is_direct=True)
        return Destination(name, is_direct=converter is None)
