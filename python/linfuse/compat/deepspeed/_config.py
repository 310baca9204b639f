"""What describes a linear module."""

import enum
from dataclasses import dataclass, field
from typing import Any

import torch


class ActivationType(enum.IntEnum):
    """GELU and GEGLU are the tanh form. A gated weight alternates gate and up rows."""

    GELU = 0
    RELU = 1
    SILU = 2
    GEGLU = 3
    ReGLU = 4
    SiGLU = 5
    IDENTITY = 6
    InvalidType = -1


def is_gated(act_fn: ActivationType | int) -> bool:
    return act_fn in (ActivationType.GEGLU, ActivationType.ReGLU, ActivationType.SiGLU)


class DtypeEnum(enum.Enum):
    """Made from a torch dtype or one of its usual names."""

    fp16 = torch.float16
    fp32 = torch.float32
    bf16 = torch.bfloat16
    int8 = torch.int8

    @classmethod
    def _missing_(cls, value: object) -> "DtypeEnum | None":
        nicknames = {"half": cls.fp16, "float": cls.fp32, "bfloat": cls.bf16}
        for member in cls:
            nicknames[member.name] = nicknames[str(member.value).removeprefix("torch.")] = member
        return nicknames.get(value.removeprefix("torch.")) if isinstance(value, str) else None


@dataclass(init=False)
class DSLinearConfig:
    """`out_channels` is the width after any gate. Enums are stored as their values."""

    max_tokens: int
    in_channels: int
    out_channels: int
    activation: int
    input_dtype: torch.dtype
    output_dtype: torch.dtype

    def __init__(
        self,
        *,
        max_tokens: int,
        in_channels: int,
        out_channels: int,
        activation: ActivationType | int = ActivationType.IDENTITY,
        input_dtype: DtypeEnum | torch.dtype | str = DtypeEnum.fp16,
        output_dtype: DtypeEnum | torch.dtype | str = DtypeEnum.fp16,
        **unknown: object,
    ) -> None:
        if unknown:
            raise ValueError(f"DSLinearConfig: there is no field {', '.join(unknown)}")
        self.max_tokens = _size("max_tokens", max_tokens)
        self.in_channels = _size("in_channels", in_channels)
        self.out_channels = _size("out_channels", out_channels)
        self.activation = _value_of(ActivationType, "activation", activation)
        self.input_dtype = _value_of(DtypeEnum, "input_dtype", input_dtype)
        self.output_dtype = _value_of(DtypeEnum, "output_dtype", output_dtype)


@dataclass(kw_only=True)
class ConfigBundle:
    """A registered module's name, and what to construct it with."""

    name: str
    config: DSLinearConfig
    implementation_config: dict[str, Any] = field(default_factory=dict)


def _size(name: str, value: int) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        raise ValueError(f"DSLinearConfig: {name} is {value!r}, expected a positive integer")
    return value


def _value_of(kind: type[enum.Enum], name: str, value: object) -> Any:
    try:
        return kind(value).value
    except ValueError:
        expected = ", ".join(kind.__members__)
        raise ValueError(
            f"DSLinearConfig: {name} is {value!r}, expected a {kind.__name__}: {expected}"
        ) from None
