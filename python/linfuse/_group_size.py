"""The groups in which a model is quantised, by `load_model` and by the commands."""

from __future__ import annotations

from typing import Final, Literal

PER_CHANNEL: Final = "channel"
# int4 needs groups to be of use. This size divides widths, such as 576 and 960, that 128 does not.
INT4_GROUP_SIZE = 64


def group_size_for(format: str, asked: int | Literal["channel"] | None) -> int | None:
    """The `group_size` of `pack`, to which None is a scale per channel."""
    if asked is None:
        return INT4_GROUP_SIZE if format == "int4" else None
    return None if asked == PER_CHANNEL else asked
