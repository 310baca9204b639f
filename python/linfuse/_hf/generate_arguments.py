"""What a call of Transformers' `generate` asks for, wherever it says so."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

_POSITIONAL = ("inputs", "generation_config", "logits_processor", "stopping_criteria")


class GenerateArguments:
    def __init__(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._given = dict(zip(_POSITIONAL, args, strict=False), **kwargs)
        self._configs = self._given.get("generation_config"), model.generation_config

    def option(self, name: str) -> Any:
        """A keyword comes before the call's config, and that before the model's."""
        values = (getattr(config, name, None) for config in self._configs)
        return self._given.get(name, next((v for v in values if v is not None), None))

    def has_criterion(self, kind: type) -> bool:
        """Of exactly this type, which then takes the place of the one that the options give."""
        return any(type(each) is kind for each in self._given.get("stopping_criteria") or ())
