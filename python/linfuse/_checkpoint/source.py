"""A checkpoint's folder or Hub repository, and the fields of its config."""

from __future__ import annotations

import os

from linfuse._files.hub import Snapshot
from linfuse._files.reading import ADAPTER_CONFIG_FILE, read_json

CONFIG_FILE = "config.json"


class Source(Snapshot):
    def __init__(self, name_or_folder: str | os.PathLike[str]) -> None:
        # An adapter's repository has only the second, and gets an error of its own.
        super().__init__(name_or_folder, CONFIG_FILE, ADAPTER_CONFIG_FILE)
        if self.find(ADAPTER_CONFIG_FILE):
            raise ValueError(
                "it holds an adapter; load its base model, with adapters={name: folder}"
            )
        self.fields = read_json(self.require(CONFIG_FILE))
