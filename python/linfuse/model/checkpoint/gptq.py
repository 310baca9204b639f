"""GPTQ checkpoints, versions 1 and 2."""

from __future__ import annotations

import torch

from linfuse._native import FLOAT_DTYPES
from linfuse.model.checkpoint.bit_fields import WORD_BITS, unpack_words, word_count
from linfuse.model.checkpoint.settings import Settings
from linfuse.model.checkpoint.stored_layers import LayerTensors, PackScheme, QuantizedLayer

_UNSUPPORTED = {
    "is_marlin_format": "Marlin's layout",
    "rotation": "rotating the weights",
    "adapter": "a built-in adapter",
}
_VERSIONS = ("gptq", "gptq_v2")
_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


class Gptq:
    def __init__(self, settings: Settings, separate: Settings | None = None) -> None:
        """`separate` is a quantize_config.json that repeats the config's settings."""
        settings.require_unset(_UNSUPPORTED)
        settings.choice("pack_dtype", ("int32", "torch.int32"), "int32")
        self._is_v1 = _is_v1([settings] if separate is None else [settings, separate])
        self._default = _checked(settings)
        self._has_activations = bool(settings.fields.get("activation"))

        # The first pattern that matches a layer decides. None leaves it unquantised.
        rules = settings.section("dynamic")
        self._rules = []
        for rule in settings.fields.get("dynamic", {}):
            pattern = settings.pattern("dynamic", rule.removeprefix("-:").removeprefix("+:"))
            changed = None
            if not rule.startswith("-:"):
                changes = rules.section(rule)
                changed = _checked(Settings(settings.fields | changes.fields, changes.path))
            self._rules.append((pattern, changed))

    def read_layer(self, layer: LayerTensors) -> QuantizedLayer | None:
        rules = (rule for pattern, rule in self._rules if any(map(pattern.match, layer.names)))
        chosen = next(rules, self._default)
        # The config does not list the layers that the packer passes by, such as the head.
        if chosen is None or "weight" in layer:
            return None
        bits, stated_size, is_symmetric, is_reordered = chosen
        n, k = layer.n, layer.k
        group_size, groups = layer.groups(stated_size)
        qweight = layer.take("qweight", [torch.int32], (word_count(k, bits), n))
        qzeros = layer.take("qzeros", [torch.int32], (groups, word_count(n, bits)))
        scales = layer.take("scales", FLOAT_DTYPES, (groups, n))
        needs_g_idx = is_reordered and groups > 1
        has_g_idx = needs_g_idx or "g_idx" in layer

        def copy_codes_to(out: torch.Tensor) -> None:
            per_word = WORD_BITS // bits
            for rows, words in qweight.slabs():
                part = out[:, rows.start * per_word : rows.stop * per_word]
                part.copy_(unpack_words(words.T, bits)[:, : part.shape[1]])

        def read_zeros() -> torch.Tensor:
            words = qzeros.read()
            if self._is_v1:
                # It stores z - 1. For z = 0 the packer borrows from the next field, so the sum has
                # to carry into it.
                words += _ONE_IN_EACH_FIELD[bits]
            zeros = unpack_words(words, bits)[:, :n].T
            # Symmetric zero points are all 0, and the versions store them 1 apart.
            if is_symmetric and (zeros == (1 if self._is_v1 else -1)).all():
                stated, actual = _VERSIONS if self._is_v1 else _VERSIONS[::-1]
                raise ValueError(
                    f"{qzeros.name} is stored as in {actual!r}, but the config gives {stated!r}; "
                    f"set checkpoint_format to {actual!r}"
                )
            return zeros

        return QuantizedLayer(
            PackScheme(f"int{bits}", group_size, zero_point=not is_symmetric),
            (n, k),
            copy_codes_to,
            lambda: scales.read().T,
            read_zeros,
            g_idx=layer.take_g_idx("g_idx", group_size, may_be_unset=not needs_g_idx)
            if has_g_idx
            else None,
            skipped_activations="quantised activations beside GPTQ"
            if self._has_activations
            else None,
        )


def _is_v1(configs: list[Settings]) -> bool:
    stated = {
        f"{settings.path}.{key}": settings.choice(key, _VERSIONS)
        for settings in configs
        for key in ("checkpoint_format", "format")
        if key in settings.fields
    }
    if len(set(stated.values())) > 1:
        listed = " and ".join(f"{field} is {value!r}" for field, value in stated.items())
        raise ValueError(f"{listed}, expected them to agree")
    return "gptq_v2" not in stated.values()


def _checked(settings: Settings) -> tuple[int, int | None, bool, bool]:
    return (
        settings.choice("bits", (4, 8)),
        settings.group_size("group_size", -1),
        settings.choice("sym", (True, False), True),
        settings.choice("desc_act", (True, False), False),
    )
