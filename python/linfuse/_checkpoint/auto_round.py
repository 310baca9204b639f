"""AutoRound's own checkpoints, which have GPTQ's layout or AWQ's."""

from __future__ import annotations

from linfuse._checkpoint.awq import Awq
from linfuse._checkpoint.gptq import Gptq
from linfuse._checkpoint.settings import OTHER_FORMAT_REMEDY, Settings
from linfuse._checkpoint.stored_layers import LayerTensors, Method, QuantizedLayer

# GPTQ's version, or None for AWQ's layout.
_PACKINGS = {
    **dict.fromkeys(["auto_round:auto_gptq", "auto_round:gptq", "auto"], "gptq"),
    **dict.fromkeys(["auto_round", "auto_round:gptqmodel"], "gptq_v2"),
    **dict.fromkeys(["auto_round:auto_awq", "auto_round:awq"], None),
}
_UNQUANTIZED_BITS = (16, 32)


class AutoRound:
    def __init__(self, settings: Settings) -> None:
        # Early versions called it the back end.
        is_early = str(settings.fields.get("backend")).startswith("auto_round")
        key = (
            "backend" if is_early and "packing_format" not in settings.fields else "packing_format"
        )
        packing = settings.choice(key, list(_PACKINGS), "auto", remedy=OTHER_FORMAT_REMEDY)
        self._version = _PACKINGS[packing]
        self._shared = settings.without("packing_format", "extra_config")
        self._default = self._method(self._shared)
        self._changes = settings.section("extra_config")
        self._methods: dict[str, Method | None] = {}
        # A key is a layer's name, or else a pattern. Most are names, which need no compiling.
        self._patterns = {
            key: settings.pattern("extra_config", f".*?(?:{key})")
            for key in self._changes.fields
            if not key.replace(".", "_").isidentifier()
        }

    def read_layer(self, layer: LayerTensors) -> QuantizedLayer | None:
        key = self._key_of(layer.names)
        if key is not None and key not in self._methods:
            changed = self._shared.changed_by(self._changes.section(key))
            is_dense = changed.fields.get("bits") in _UNQUANTIZED_BITS
            self._methods[key] = None if is_dense else self._method(changed)
        method = self._default if key is None else self._methods[key]
        return method.read_layer(layer) if method else None

    def _key_of(self, names: tuple[str, str]) -> str | None:
        keys = self._changes.fields
        matching = (
            key
            for key in keys
            for name in set(names)
            if (self._patterns[key].match(name) if key in self._patterns else key in name)
        )
        return next((name for name in names if name in keys), None) or next(matching, None)

    def _method(self, settings: Settings) -> Method:
        if self._version is None:
            return Awq(settings)
        version = Settings({"checkpoint_format": self._version}, "packing_format")
        return Gptq(version.changed_by(settings))
