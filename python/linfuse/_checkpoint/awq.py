"""AWQ checkpoints in the GEMM layout."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from linfuse._checkpoint.bit_fields import unpack_words, word_count
from linfuse._checkpoint.gptq_family import (
    LayerRules,
    check_integer_codes,
    has_8_bit_activations,
)
from linfuse._checkpoint.scratch import scratch_matrix
from linfuse._checkpoint.settings import OTHER_FORMAT_REMEDY, Settings
from linfuse._checkpoint.skip_lists import SkipList
from linfuse._checkpoint.stored_layers import LayerTensors, PackScheme, QuantizedLayer
from linfuse._native import FLOAT_DTYPES

_BITS = 4
# The layout holds zero points whatever zero_point says.
_OWN_FIELDS = (
    *("w_bit", "q_group_size", "version", "zero_point", "modules_to_not_convert"),
    "packing_format",
)


@dataclass(frozen=True)
class _Scheme:
    group_size: int | None
    has_activations: bool


class Awq:
    def __init__(self, settings: Settings) -> None:
        self._rules = LayerRules(settings, _read_scheme, *_OWN_FIELDS)
        self._unquantized = SkipList(settings, "modules_to_not_convert")

    def read_layer(self, layer: LayerTensors) -> QuantizedLayer | None:
        scheme = self._rules.scheme_of(layer.names)
        if scheme is None or "weight" in layer or self._unquantized.has(layer.names):
            return None
        n, k = layer.n, layer.k
        group_size, groups = layer.groups(scheme.group_size)
        qweight = layer.take("qweight", [torch.int32], (k, word_count(n, _BITS)))
        qzeros = layer.take("qzeros", [torch.int32], (groups, word_count(n, _BITS)))
        scales = layer.take("scales", FLOAT_DTYPES, (groups, n))

        def copy_codes_to(out: torch.Tensor) -> None:
            for rows, words in qweight.slabs():
                out[:, rows].copy_(_by_output(words)[:n])

        return QuantizedLayer(
            PackScheme("int4", group_size, zero_point=True),
            (n, k),
            copy_codes_to,
            lambda: scales.read().T,
            lambda: _by_output(qzeros.read())[:n],
            skipped_activations="quantised activations beside AWQ"
            if scheme.has_activations
            else None,
        )


def _read_scheme(settings: Settings) -> _Scheme:
    check_integer_codes(settings)
    settings.choice(settings.spelling("bits", "w_bit"), [_BITS], _BITS, OTHER_FORMAT_REMEDY)
    for key in "version", "format", "checkpoint_format":
        settings.choice(key, ["gemm"], "gemm")
    settings.choice("packing_format", ["auto_round:auto_awq"], "auto_round:auto_awq")
    if settings.fields.get("backend") == "llm-awq":
        settings.refuse("backend", "another: llm-awq's layout is not supported")
    size = settings.group_size(settings.spelling("group_size", "q_group_size"), 128)
    return _Scheme(size, has_8_bit_activations(settings))


def _by_output(words: torch.Tensor) -> torch.Tensor:
    """From [rows, N / 8] to [N, rows]. A word holds outputs 0, 2, 4, 6, then 1, 3, 5, 7."""
    rows, count = words.shape
    fields = unpack_words(words, _BITS).view(rows, count, 2, 4)
    by_output = scratch_matrix(8 * count, rows, torch.int8)
    by_output.view(count, 4, 2, rows).copy_(fields.permute(1, 3, 2, 0))
    return by_output
