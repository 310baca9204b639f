"""What reading an adapter's files and a checkpoint's have in common."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

ADAPTER_CONFIG_FILE = "adapter_config.json"
_LFS_SIGNATURE = b"version https://git-lfs"


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_SIGNATURE)) == _LFS_SIGNATURE:
            raise ValueError(f"{path.name} is a Git LFS pointer; fetch it with `git lfs pull`")


def read_json(path: Path) -> dict[str, Any]:
    try:
        # Given bytes, json detects UTF-8 and UTF-16, with or without a byte order mark.
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path.name} is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise ValueError(f"{path.name} holds a {type(fields).__name__}, expected a JSON object")
    return fields


def changed_while_read(path: Path) -> ValueError:
    return ValueError(f"{path.name} changed while it was being read; try again once it is written")
