"""A folder that appears whole or not at all."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from linfuse.model.checkpoint.source import CONFIG_FILE


def check_output(output: Path, model: Path, overwrite: bool) -> None:
    """Both paths are resolved."""
    if not output.exists():
        return
    if not output.is_dir():
        raise FileExistsError(f"{output} is a file, expected a new folder")
    if model.is_relative_to(output):
        raise FileExistsError(f"{output} holds the model that is being read; choose another folder")
    if Path.cwd().is_relative_to(output) or output.is_mount():
        raise FileExistsError(f"{output} is in use, and can't be replaced; name a folder inside it")
    if not any(output.iterdir()):
        return
    if not (output / CONFIG_FILE).is_file():
        raise FileExistsError(
            f"{output} exists and is not a checkpoint, so even --overwrite does not replace it"
        )
    if not overwrite:
        raise FileExistsError(f"{output} exists; pass --overwrite to replace it")


@contextmanager
def staged_folder(output: Path, overwrite: bool) -> Iterator[Path]:
    """Gives a hidden folder to fill, which takes the place of `output` if nothing is raised."""
    output.parent.mkdir(parents=True, exist_ok=True)
    # Beside the output, because only a rename within one file system is atomic.
    scratch = Path(tempfile.mkdtemp(prefix=f".{output.name}.partial-", dir=output.parent))
    new, old = scratch / "new", scratch / "old"
    try:
        new.mkdir()
        yield new
        if overwrite and (output / CONFIG_FILE).is_file():
            output.rename(old)
        # This fails on a folder that something else has filled meanwhile.
        new.rename(output)
    finally:
        if old.exists() and new.exists():
            old.rename(output)
        shutil.rmtree(scratch)
