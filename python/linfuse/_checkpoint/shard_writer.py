"""Writing tensors as they come, in safetensors files of a bounded size."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from linfuse._checkpoint.tensor_files import INDEX_SUFFIX, SAFETENSORS_FILE

# One shard is in memory at a time.
SHARD_BYTES = 2**30


class ShardWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pending: dict[str, torch.Tensor] = {}
        self._pending_bytes = 0
        self._written: list[list[str]] = []
        self.nbytes = 0

    def add(self, name: str, tensor: torch.Tensor) -> None:
        if self._pending and self._pending_bytes + tensor.nbytes > SHARD_BYTES:
            self._flush()
        self._pending[name] = tensor.contiguous()
        self._pending_bytes += tensor.nbytes
        self.nbytes += tensor.nbytes

    def finish(self) -> None:
        """The files' names have their number in them, so they get them last."""
        self._flush()
        count = len(self._written)
        places: dict[str, str] = {}
        for index, names in enumerate(self._written):
            file = f"model-{index + 1:05}-of-{count:05}.safetensors"
            self._unnamed(index).rename(self._folder / (file if count > 1 else SAFETENSORS_FILE))
            places |= dict.fromkeys(names, file)
        if count > 1:
            fields = {"metadata": {"total_size": self.nbytes}, "weight_map": places}
            write_json(self._folder / (SAFETENSORS_FILE + INDEX_SUFFIX), fields)

    def _flush(self) -> None:
        path = self._unnamed(len(self._written))
        # safetensors leaves a file readable by its owner alone, whatever the umask.
        path.touch()
        usual_mode = path.stat().st_mode
        save_file(self._pending, path, metadata={"format": "pt"})
        path.chmod(usual_mode)
        self._written.append(list(self._pending))
        self._pending, self._pending_bytes = {}, 0

    def _unnamed(self, index: int) -> Path:
        return self._folder / f"shard-{index}"


def write_json(path: Path, fields: dict[str, Any]) -> None:
    path.write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")
