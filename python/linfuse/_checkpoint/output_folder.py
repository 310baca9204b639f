"""A folder that appears whole or not at all."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from linfuse._checkpoint.access import copy_access
from linfuse._checkpoint.source import CONFIG_FILE
from linfuse._files.reading import read_json

_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")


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
    if not _is_checkpoint(output):
        raise FileExistsError(
            f"{output} exists and is not a checkpoint, so even --overwrite does not replace it"
        )
    if not overwrite:
        raise FileExistsError(f"{output} exists; pass --overwrite to replace it")


def check_holds_none(output: Path, sources: Iterable[Path]) -> None:
    """The model's folder may be elsewhere, and hold only links."""
    for path in sources:
        if any(place.resolve().is_relative_to(output) for place in (path, path.parent)):
            raise FileExistsError(
                f"{output} holds {path.name} of the model that is being read; choose another folder"
            )


@contextmanager
def staged_folder(output: Path, overwrite: bool) -> Iterator[Path]:
    """Gives a hidden folder to fill, which takes the place of `output` if nothing is raised."""
    # The entries of the folders that are made here must reach the disk too.
    made = [parent for parent in output.parents if not parent.exists()]
    output.parent.mkdir(parents=True, exist_ok=True)
    # Beside the output, because only a rename within one file system is atomic.
    scratch = Path(tempfile.mkdtemp(prefix=f".{output.name}.partial-", dir=output.parent))
    new, old = scratch / "new", scratch / "old"
    try:
        new.mkdir()
        # First, so that the files inherit what they would in `output`.
        if output.exists():
            copy_access(output, new)
        yield new
        is_replacing = overwrite and _is_checkpoint(output)
        if is_replacing:
            _keep_access_of_files(output, new)
        for path in *new.rglob("*"), new:
            _sync(path)
        if is_replacing:
            output.rename(old)
        # This fails on a folder that something else has filled meanwhile.
        new.rename(output)
    finally:
        if old.exists() and new.exists():
            old.rename(output)
        elif output.exists() and not new.exists():
            # If this fails, the old checkpoint is not removed.
            for path in output, *made:
                _sync(path.parent)
        shutil.rmtree(scratch)


def _keep_access_of_files(old: Path, new: Path) -> None:
    """A file with a new name, such as a further shard, is treated as the old weights were."""
    weights = _weight_files(old)[0]
    for path in new.rglob("*"):
        before = old / path.relative_to(new)
        if before.exists() and before.is_dir() == path.is_dir():
            copy_access(before, path)
        elif path.is_file():
            copy_access(weights, path)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _weight_files(folder: Path) -> list[Path]:
    paths = (path for pattern in _WEIGHT_FILES for path in folder.glob(pattern))
    return sorted(path for path in paths if path.is_file())


def _is_checkpoint(folder: Path) -> bool:
    """Many a folder that is no model has a config.json."""
    try:
        fields = read_json(folder / CONFIG_FILE)
    except (OSError, ValueError):
        return False
    return "model_type" in fields and bool(_weight_files(folder))
