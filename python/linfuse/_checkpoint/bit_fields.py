"""Signed codes in 32-bit words: low bits first, and stored plus 2^(bits - 1)."""

from __future__ import annotations

import torch

from linfuse._checkpoint.scratch import scratch_matrix

WORD_BITS = 32


def word_count(values: int, bits: int) -> int:
    return -(-values * bits // WORD_BITS)


def unpack_words(words: torch.Tensor, bits: int) -> torch.Tensor:
    """From int32 [rows, words] to int8 [rows, values], padding included."""
    rows, count = words.shape
    fields = scratch_matrix(rows, count, torch.int32).copy_(words).view(torch.uint8)
    if bits == 4:
        pairs, fields = fields, scratch_matrix(rows, count * WORD_BITS // bits, torch.uint8)
        torch.bitwise_and(pairs, 0xF, out=fields[:, 0::2])
        torch.bitwise_right_shift(pairs, 4, out=fields[:, 1::2])
    return fields.sub_(2 ** (bits - 1)).view(torch.int8)


def pack_words(values: torch.Tensor, bits: int) -> torch.Tensor:
    """From int8 [rows, values] to int32 [rows, words], padded with zero bits."""
    rows, count = values.shape
    fields = values.new_zeros(rows, word_count(count, bits) * WORD_BITS // bits, dtype=torch.uint8)
    fields[:, :count] = values.view(torch.uint8) + 2 ** (bits - 1)
    if bits == 4:
        fields = fields[:, 0::2] | (fields[:, 1::2] << 4)
    return fields.view(torch.int32)
