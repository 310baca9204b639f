"""A checkpoint's config, as Transformers reads it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig

from linfuse._checkpoint.source import CONFIG_FILE, Source
from linfuse._files.messages import shown

# Transformers makes an entry for each layer and label while it reads a config, before anything
# can be compared with the files. The deepest published models have a few hundred layers.
_LARGEST_COUNTS = {r"(n|num)_(\w+_)?(layer|block)s?": 2048, "num_labels": 2**20}


def read_config(source: Source) -> Any:
    _check_counts(source.fields)
    check_needs_no_own_code(source)
    with blaming_config():
        return AutoConfig.from_pretrained(source.folder, trust_remote_code=False)


def check_needs_no_own_code(source: Source) -> None:
    kind = source.fields.get("model_type")
    if source.fields.get("auto_map") and not (isinstance(kind, str) and kind in CONFIG_MAPPING):
        raise own_code_refusal(kind)


def own_code_refusal(kind: object) -> ValueError:
    return ValueError(
        f"{shown(kind)} needs custom code, which linfuse does not run; use a checkpoint of it that "
        "is converted for Transformers or, if you trust the code, give load_model what "
        "from_pretrained(..., trust_remote_code=True) returns"
    )


@contextmanager
def blaming_config(file: str = CONFIG_FILE) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a bad size raises nearly anything inside Transformers
        reason = " ".join([f"{type(error).__name__}:", *str(error).split()])[:300]
        raise ValueError(f"Transformers can't use its {file}: {reason}") from error


def _check_counts(fields: dict[str, Any]) -> None:
    for key, value in fields.items():
        if isinstance(value, dict):
            _check_counts(value)
        for pattern, most in _LARGEST_COUNTS.items():
            if re.fullmatch(pattern, key) and isinstance(value, int) and value > most:
                raise ValueError(f"{key} in {CONFIG_FILE} is {value}, expected at most {most}")
