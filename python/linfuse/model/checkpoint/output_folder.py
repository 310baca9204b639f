"""A folder that appears whole or not at all."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from linfuse.model.checkpoint.source import CONFIG_FILE
from linfuse.model.files import read_json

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
    output.parent.mkdir(parents=True, exist_ok=True)
    # Beside the output, because only a rename within one file system is atomic.
    scratch = Path(tempfile.mkdtemp(prefix=f".{output.name}.partial-", dir=output.parent))
    new, old = scratch / "new", scratch / "old"
    try:
        new.mkdir()
        yield new
        if overwrite and _is_checkpoint(output):
            output.rename(old)
        # This fails on a folder that something else has filled meanwhile.
        new.rename(output)
    finally:
        if old.exists() and new.exists():
            old.rename(output)
        shutil.rmtree(scratch)


def _is_checkpoint(folder: Path) -> bool:
    """Many a folder that is no model has a config.json."""
    try:
        fields = read_json(folder / CONFIG_FILE)
    except (OSError, ValueError):
        return False
    weights = (path for pattern in _WEIGHT_FILES for path in folder.glob(pattern))
    return "model_type" in fields and any(path.is_file() for path in weights)
