"""The interface of a linear module, and the modules that are known by name."""

import abc
from typing import Any, ClassVar, TypeVar

import torch

from linfuse.compat.deepspeed._config import ConfigBundle, DSLinearConfig


class DSLinearBase(torch.nn.Module, abc.ABC):
    """A linear layer that holds no weights: they come with every call."""

    def __init__(
        self, config: DSLinearConfig, implementation_config: dict[str, Any] | None = None
    ) -> None:
        super().__init__()
        self._config = config
        self._implementation_config = implementation_config or {}

    @staticmethod
    @abc.abstractmethod
    def name() -> str: ...

    @staticmethod
    @abc.abstractmethod
    def supports_config(config: DSLinearConfig) -> bool: ...

    @staticmethod
    def config_class() -> type[DSLinearConfig]:
        return DSLinearConfig

    @abc.abstractmethod
    def transform_param(self, param: torch.Tensor) -> Any:
        """Returns a weight or a bias in the form that `forward` takes. Call it once, at load."""

    @abc.abstractmethod
    def forward(
        self, hidden_states: torch.Tensor, w: Any, b: torch.Tensor | None = None
    ) -> torch.Tensor: ...

    @property
    @abc.abstractmethod
    def output(self) -> torch.Tensor:
        """The whole [max_tokens, out_channels] buffer that `forward` returns a part of."""


_Module = TypeVar("_Module", bound=type[DSLinearBase])


class DSLinearRegistry:
    registry: ClassVar[dict[str, type[DSLinearBase]]] = {}

    @classmethod
    def register_module(cls, child_class: _Module) -> _Module:
        """A class decorator. It takes over the name from any earlier module."""
        if not (isinstance(child_class, type) and issubclass(child_class, DSLinearBase)):
            raise TypeError(
                f"register_module: got {child_class!r}, expected a subclass of DSLinearBase"
            )
        name = child_class.name()
        if not isinstance(name, str):
            raise TypeError(
                f"register_module: {child_class.__name__}.name() is {name!r}, expected a string"
            )
        cls.registry[name] = child_class
        return child_class

    @classmethod
    def instantiate_config(cls, config_bundle: ConfigBundle) -> DSLinearBase:
        name, config = config_bundle.name, config_bundle.config
        if name not in cls.registry:
            raise KeyError(
                f"instantiate_config: name is {name!r}, expected one of {', '.join(cls.registry)}"
            )
        module = cls.registry[name]
        if not module.supports_config(config):
            raise ValueError(f"instantiate_config: {name} does not support {config}")
        return module(config, config_bundle.implementation_config)
