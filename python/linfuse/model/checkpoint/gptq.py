"""GPTQ checkpoints, versions 1 and 2."""

from __future__ import annotations

import torch

from linfuse.model.checkpoint.bit_fields import WORD_BITS, unpack_words, word_count
from linfuse.model.checkpoint.settings import Settings
from linfuse.model.checkpoint.stored_layers import (
    FLOAT_TYPES,
    LayerTensors,
    PackScheme,
    QuantizedLayer,
)

_UNSUPPORTED = {
    "is_marlin_format": "Marlin's layout",
    "rotation": "rotating the weights",
    "adapter": "a built-in adapter",
}
_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


class Gptq:
    def __init__(self, settings: Settings) -> None:
        settings.require_unset(_UNSUPPORTED)
        settings.choice("pack_dtype", ("int32", "torch.int32"), "int32")
        layout = settings.spelling("checkpoint_format", "format")
        self._is_v1 = settings.choice(layout, ("gptq", "gptq_v2"), "gptq") == "gptq"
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
        scales = layer.take("scales", FLOAT_TYPES, (groups, n))
        has_g_idx = "g_idx" in layer or (is_reordered and groups > 1)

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
            return unpack_words(words, bits)[:, :n].T

        return QuantizedLayer(
            PackScheme(f"int{bits}", group_size, zero_point=not is_symmetric),
            (n, k),
            copy_codes_to,
            lambda: scales.read().T,
            read_zeros,
            g_idx=layer.take_g_idx("g_idx", group_size) if has_g_idx else None,
            skipped_activations="quantised activations beside GPTQ"
            if self._has_activations
            else None,
        )


def _checked(settings: Settings) -> tuple[int, int | None, bool, bool]:
    return (
        settings.choice("bits", (4, 8)),
        settings.group_size("group_size", -1),
        settings.choice("sym", (True, False), True),
        settings.choice("desc_act", (True, False), False),
    )
