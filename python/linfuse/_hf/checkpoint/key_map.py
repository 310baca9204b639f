"""Where Transformers would put each stored tensor. It renames some, and merges or splits others."""

from __future__ import annotations

from dataclasses import dataclass

from transformers import PreTrainedModel

from linfuse._hf.transformers_private import KeyRules


@dataclass(frozen=True)
class Destination:
    # The model need not have a tensor of this name.
    name: str
    # False if the tensor is merged with others, split or rearranged on its way.
    is_direct: bool
    # Whether all its values end up in that one tensor, as an expert's do.
    is_whole: bool
    # If it is one expert's: which of how many equal parts of that expert's rows.
    part: tuple[int, int] | None = None


class KeyMap:
    def __init__(self, model: PreTrainedModel) -> None:
        self._rules = KeyRules(model)
        self.state = model.state_dict()

    def __getitem__(self, key: str) -> Destination:
        name, pattern = self._rules.apply(key, self.state)
        if name not in self.state and key in self.state:
            return Destination(key, is_direct=True, is_whole=True)
        is_direct = pattern is None
        is_whole = is_direct or pattern in self._rules.whole_patterns
        return Destination(name, is_direct, is_whole, self._rules.expert_parts.get(pattern or ""))
