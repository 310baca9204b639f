"""A checkpoint's folder or Hub repository, and the fields of its config."""

from __future__ import annotations

import os
from pathlib import Path

from linfuse._checkpoint.settings import OTHER_FORMAT_REMEDY
from linfuse._files.hub import DEFAULT_HUB, HubOptions, Snapshot
from linfuse._files.reading import ADAPTER_CONFIG_FILE, read_json

CONFIG_FILE = "config.json"
GGUF_REFUSAL = f"it is in GGUF, which is not supported; {OTHER_FORMAT_REMEDY}"


class Source(Snapshot):
    def __init__(
        self, name_or_folder: str | os.PathLike[str], hub: HubOptions = DEFAULT_HUB
    ) -> None:
        try:
            # An adapter's repository has only the second, and gets an error of its own.
            super().__init__(name_or_folder, CONFIG_FILE, ADAPTER_CONFIG_FILE, options=hub)
            if self.find(ADAPTER_CONFIG_FILE):
                raise ValueError(
                    "it holds an adapter; load its base model, with adapters={name: folder}"
                )
            self.fields = read_json(self.require(CONFIG_FILE))
        except FileNotFoundError as error:
            # A repository of GGUF files has no config, and says so in its name.
            if self.name.lower().endswith("gguf") or any(Path(self.name).glob("*.gguf")):
                raise ValueError(GGUF_REFUSAL) from error
            raise
