"""A checkpoint's folder or Hub repository, and its config."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, list_repo_files
from huggingface_hub.errors import EntryNotFoundError
from transformers import AutoConfig

from linfuse.model.adapter_files import CONFIG_FILE as ADAPTER_CONFIG_FILE
from linfuse.model.files import read_json, refuse_lfs_pointer

CONFIG_FILE = "config.json"
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
# Transformers makes an entry for each layer and label while it reads a config, before anything
# can be compared with the files. The deepest published models have a few hundred layers.
_LARGEST_COUNTS = {r"(n|num)_(\w+_)?(layer|block)s?": 2048, "num_labels": 2**20}


class Source:
    """Finds a checkpoint's files by name. Those from the Hub all come from one commit."""

    def __init__(self, name_or_folder: str | os.PathLike[str]) -> None:
        self.name = os.path.expanduser(name_or_folder)
        self.folder = Path(self.name)
        self.found: list[Path] = []
        self._on_hub = not self.folder.is_dir()
        if self._on_hub:
            self.folder = _fetch_config(self.name).parent
        if self.find(ADAPTER_CONFIG_FILE):
            raise ValueError(
                "it holds an adapter; load its base model, with adapters={name: folder}"
            )
        self.fields = read_json(self.require(CONFIG_FILE))

    def find(self, file: str) -> Path | None:
        path = self.folder / file
        if self._on_hub and not path.is_file():
            try:
                hf_hub_download(self.name, file, revision=self.folder.name)
            except EntryNotFoundError:
                return None
        if not path.is_file():
            return None
        refuse_lfs_pointer(path)
        self.found.append(path)
        return path

    def find_all(self, patterns: Sequence[str]) -> list[Path]:
        """The files with these names, in which * stands for any text."""
        names = {pattern for pattern in patterns if "*" not in pattern}
        for pattern in patterns:
            names |= {str(path.relative_to(self.folder)) for path in self.folder.glob(pattern)}
        if self._on_hub:
            # Offline, the cache is all there is. The errors differ by version of the Hub's client.
            with suppress(Exception):
                listed = list_repo_files(self.name, revision=self.folder.name)
                names = {name for name in listed if any(fnmatchcase(name, p) for p in patterns)}
        return [path for name in sorted(names) if (path := self.find(name))]

    def require(self, file: str) -> Path:
        if path := self.find(file):
            return path
        raise FileNotFoundError(f"it has no {file}")

    def read_config(self) -> Any:
        _check_counts(self.fields)
        with blaming_config():
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)


@contextmanager
def blaming_config(file: str = CONFIG_FILE) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a bad size raises nearly anything inside Transformers
        reason = " ".join([f"{type(error).__name__}:", *str(error).split()])[:300]
        raise ValueError(f"Transformers can't use its {file}: {reason}") from error


def _fetch_config(name: str) -> Path:
    if Path(name).exists():
        raise FileNotFoundError(f"it is a file, expected the folder that holds {CONFIG_FILE}")

    if not _HUB_NAME.fullmatch(name):
        raise FileNotFoundError("the folder does not exist")
    # An adapter's repository has only the second, and gets an error of its own.
    errors = []
    for file in CONFIG_FILE, ADAPTER_CONFIG_FILE:
        try:
            return Path(hf_hub_download(name, file))
        except (OSError, ValueError, EntryNotFoundError) as error:
            errors.append(error)
    reason = str(errors[0]).strip().partition("\n")[0]
    raise FileNotFoundError(
        f"the folder does not exist, and the Hugging Face Hub gave no {CONFIG_FILE}: {reason}"
    ) from errors[0]


def _check_counts(fields: dict[str, Any]) -> None:
    for key, value in fields.items():
        if isinstance(value, dict):
            _check_counts(value)
        for pattern, most in _LARGEST_COUNTS.items():
            if re.fullmatch(pattern, key) and isinstance(value, int) and value > most:
                raise ValueError(f"{key} in {CONFIG_FILE} is {value}, expected at most {most}")
