"""Rows of named values as aligned text."""

from collections.abc import Mapping, Sequence


def format_table(rows: Sequence[Mapping[str, object]]) -> str:
    """Leaves out the columns that are empty in every row."""
    columns = []
    for name in rows[0]:
        values = [row[name] for row in rows]
        if all(value in (None, "") for value in values):
            continue
        cells = [name, *map(_cell, values)]
        width = max(map(len, cells))
        align = str.ljust if any(isinstance(value, str) for value in values) else str.rjust
        columns.append([align(cell, width) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def _cell(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.2f}" if isinstance(value, float) else str(value)
