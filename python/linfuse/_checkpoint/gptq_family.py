"""What the configs of GPTQ, AWQ and GPTQModel's fp8 share, because the same tools write them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from linfuse._checkpoint import inert_fields
from linfuse._checkpoint.settings import Settings

_UNSUPPORTED = {
    "is_marlin_format": "Marlin's layout",
    "rotation": "rotating the weights",
    "adapter": "a built-in adapter",
}
_SHARED = (
    *("quant_method", "method", "format", "checkpoint_format", "bits", "group_size"),
    *("sym", "desc_act", "pack_dtype", "data_type", "act_bits"),
)
_Scheme = TypeVar("_Scheme")


class LayerRules(Generic[_Scheme]):
    """The config's scheme, and the changes to it for the layers that `dynamic` names."""

    def __init__(
        self, settings: Settings, read: Callable[[Settings], _Scheme], *own_fields: str
    ) -> None:
        """`read` takes a scheme from the shared fields and `own_fields`. Any other is refused."""

        def checked(settings: Settings) -> _Scheme:
            settings.require_unset(_UNSUPPORTED)
            settings.choice("pack_dtype", ("int32", "torch.int32"), "int32")
            scheme = read(settings)
            settings.refuse_unknown(*_SHARED, "dynamic", *own_fields, *inert_fields.GPTQ_FAMILY)
            return scheme

        self._default = checked(settings)
        self._rules = []
        rules = settings.section("dynamic")
        for rule in settings.fields.get("dynamic", {}):
            pattern = settings.pattern("dynamic", rule.removeprefix("-:").removeprefix("+:"))
            is_dense = rule.startswith("-:")
            changed = None if is_dense else checked(settings.changed_by(rules.section(rule)))
            self._rules.append((pattern, changed))

    def scheme_of(self, names: Iterable[str]) -> _Scheme | None:
        """The first pattern that matches decides. None leaves the layer unquantised."""
        unique = set(names)
        found = (scheme for pattern, scheme in self._rules if any(map(pattern.match, unique)))
        return next(found, self._default)


def check_integer_codes(settings: Settings) -> None:
    settings.choice("data_type", ["int", "int_sym", "int_asym"], "int")


def has_8_bit_activations(settings: Settings) -> bool:
    """As GPTQModel or AutoRound asks for them. Narrower ones are refused."""
    if isinstance(settings.fields.get("activation"), dict):
        stream = settings.section("activation")
        for part in stream, stream.section("attention"), stream.section("mlp"):
            part.choice("mode", ["w4afp8"], "w4afp8")
            part.refuse_unknown("mode", "attention", "mlp", "layers")
    elif settings.fields.get("activation"):
        settings.choice("activation", ["w4afp8"])
    is_narrow = settings.choice("act_bits", [8, 16, 32], 16) == 8
    return is_narrow or bool(settings.fields.get("activation"))
