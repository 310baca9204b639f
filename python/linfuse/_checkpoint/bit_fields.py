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


def copy_nibbles(pairs: torch.Tensor, out: torch.Tensor, *, high_first: bool = False) -> None:
    """From uint8 [rows, bytes] to a 4-bit float's bits in each byte of `out`, without padding."""
    even, odd = out.view(torch.uint8)[:, 0::2], out.view(torch.uint8)[:, 1::2]
    low, high = (odd, even) if high_first else (even, odd)
    torch.bitwise_and(pairs[:, : low.shape[1]], 0xF, out=low)
    torch.bitwise_right_shift(pairs[:, : high.shape[1]], 4, out=high)


def pack_nibbles(codes: torch.Tensor, *, high_first: bool = False) -> torch.Tensor:
    """The reverse, for rows of an even length."""
    even, odd = codes.view(torch.uint8)[:, 0::2], codes.view(torch.uint8)[:, 1::2]
    return even << 4 | odd if high_first else odd << 4 | even
