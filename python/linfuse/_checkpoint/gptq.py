"""GPTQ checkpoints, versions 1 and 2."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NoReturn

import torch

from linfuse._checkpoint.bit_fields import WORD_BITS, unpack_words, word_count
from linfuse._checkpoint.gptq_family import (
    LayerRules,
    check_integer_codes,
    has_8_bit_activations,
)
from linfuse._checkpoint.settings import OTHER_FORMAT_REMEDY, Settings
from linfuse._checkpoint.stored_layers import LayerTensors, PackScheme, QuantizedLayer
from linfuse._checkpoint.tensor_files import StoredTensor
from linfuse._native import FLOAT_DTYPES

_VERSIONS = ("gptq", "gptq_v2")
_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}
# In so many layers, weights that are one step off centre are no accident.
_LAYERS_SAMPLED = 4


@dataclass(frozen=True)
class _Scheme:
    bits: int
    group_size: int | None
    is_symmetric: bool
    is_reordered: bool
    is_v1: bool
    has_activations: bool


class Gptq:
    def __init__(self, settings: Settings) -> None:
        self._rules = LayerRules(
            settings, _read_scheme, "activation", "packing_format", "modules_to_not_convert"
        )
        self._look_shifted: list[bool] = []

    def read_layer(self, layer: LayerTensors) -> QuantizedLayer | None:
        scheme = self._rules.scheme_of(layer.names)
        if scheme is None or "weight" in layer:
            return None
        n, k, bits = layer.n, layer.k, scheme.bits
        group_size, groups = layer.groups(scheme.group_size)
        qweight = layer.take("qweight", [torch.int32], (word_count(k, bits), n))
        qzeros = layer.take("qzeros", [torch.int32], (groups, word_count(n, bits)))
        scales = layer.take("scales", FLOAT_DTYPES, (groups, n))
        needs_g_idx = scheme.is_reordered and groups > 1
        g_idx = None
        if needs_g_idx or "g_idx" in layer:
            g_idx = layer.take_g_idx("g_idx", group_size, may_be_unset=not needs_g_idx)
        # What is added to every zero point by reading it as the wrong version.
        shift = 1 if scheme.is_v1 else -1

        def copy_codes_to(out: torch.Tensor) -> None:
            per_word = WORD_BITS // bits
            for rows, words in qweight.slabs():
                part = out[:, rows.start * per_word : rows.stop * per_word]
                part.copy_(unpack_words(words.T, bits)[:, : part.shape[1]])

        def read_zeros() -> torch.Tensor:
            words = qzeros.read()
            if scheme.is_v1:
                # It stores z - 1. For z = 0 the packer borrows from the next field, so the sum has
                # to carry into it.
                words += _ONE_IN_EACH_FIELD[bits]
            zeros = unpack_words(words, bits)[:, :n].T
            # Symmetric zero points are all 0, and the versions store them 1 apart.
            if scheme.is_symmetric and (zeros == shift).all():
                _refuse_version(qzeros, scheme)
            return zeros

        if bits == 4 and not scheme.is_symmetric and len(self._look_shifted) < _LAYERS_SAMPLED:
            group_of = (
                torch.arange(k, device="cpu") // (group_size or k) if g_idx is None else g_idx
            )
            self._look_shifted.append(_is_centred_on(-shift, qweight, read_zeros(), group_of))
            if sum(self._look_shifted) == _LAYERS_SAMPLED:
                _refuse_version(qzeros, scheme)

        return QuantizedLayer(
            PackScheme(f"int{bits}", group_size, zero_point=not scheme.is_symmetric),
            (n, k),
            copy_codes_to,
            lambda: scales.read().T,
            read_zeros,
            g_idx=g_idx,
            skipped_activations="quantised activations beside GPTQ"
            if scheme.has_activations
            else None,
        )


def _read_scheme(settings: Settings) -> _Scheme:
    check_integer_codes(settings)
    # AutoRound's other packers don't subtract 1 from the zero points.
    settings.choice("packing_format", ["auto_round:auto_gptq"], "auto_round:auto_gptq")
    return _Scheme(
        settings.choice("bits", (4, 8), remedy=OTHER_FORMAT_REMEDY),
        settings.group_size("group_size", -1),
        settings.choice("sym", (True, False), True),
        settings.choice("desc_act", (True, False), False),
        settings.choice(settings.spelling("checkpoint_format", "format"), _VERSIONS, "gptq")
        == "gptq",
        has_8_bit_activations(settings),
    )


def _is_centred_on(
    steps: int, qweight: StoredTensor, zeros: torch.Tensor, group_of: torch.Tensor
) -> bool:
    """Whether a sample of 4-bit weights surely has that mean. Trained ones have one near 0."""
    _, words = next(qweight.slabs())
    codes = unpack_words(words.T, 4)[:, : len(group_of)]
    means = (codes - zeros[:, group_of[: codes.shape[1]]]).mean(dim=1, dtype=torch.float32)
    uncertainty = 2 * means.std(correction=0) / len(means) ** 0.5
    return bool((means.mean() - steps).abs() + uncertainty < 0.25)


def _refuse_version(qzeros: StoredTensor, scheme: _Scheme) -> NoReturn:
    stated, actual = _VERSIONS if scheme.is_v1 else _VERSIONS[::-1]
    raise ValueError(
        f"{qzeros.name} is stored as in {actual!r}, but the config gives {stated!r}; "
        f"set checkpoint_format to {actual!r}"
    )
