"""The groups in which a model is quantised, by `load_model` and by the commands."""

from __future__ import annotations

from typing import Final, Literal

from linfuse._formats import FORMATS

PER_CHANNEL: Final = "channel"
# Codes of less than a byte need groups to be of use. The 4-bit floats have their own.
GROUPED_FORMATS = tuple(
    name for name, info in FORMATS.items() if 0 < info.bits < 8 and not info.group_size
)
# It divides widths, such as 576 and 960, that 128 does not.
DEFAULT_GROUP_SIZE = 64


def group_size_for(format: str, asked: int | Literal["channel"] | None) -> int | None:
    """The `group_size` of `pack`, to which None is a scale per channel."""
    if format in FORMATS and (own := FORMATS[format].group_size) and asked in (None, PER_CHANNEL):
        if asked is not None:
            raise ValueError(
                f"group_size is {asked!r}, but {format} has groups, by default of {own}"
            )
        return own
    if asked is None:
        return DEFAULT_GROUP_SIZE if format in GROUPED_FORMATS else None
    return None if asked == PER_CHANNEL else asked
