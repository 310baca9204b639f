"""Whether an adapter says that it was trained on the model that is loaded."""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection

from linfuse._files.messages import cut
from linfuse._peft.folder import Adapter

_CACHED = re.compile(r"--(?P<name>(?:[^/-]|-(?!-)){1,96})/snapshots/")
# What the name of a converted copy adds to the original's.
_FORMAT = re.compile(
    r"gptq|awq|bnb|unsloth|quantized|quantised|dynamic|static|autoround|hf|\d+bit|"
    r"(int|fp|bf|nf)\d+|w\d+a\d+|g\d+"
)


def warn_of_another_base(name: str, adapter: Adapter, model_names: Collection[str]) -> None:
    """Shapes can't tell a model from its fine-tunes, on which an adapter computes something else.

    A mirror, a download or a quantised copy has another owner, folder or suffix.
    """
    base = adapter.config.base_name
    known = set(filter(None, map(_original_name, model_names)))
    if base and known and _original_name(base) not in {*known, ""}:
        warnings.warn(
            f"adapter {name!r} was trained on {cut(base)}, but the model is "
            f"{next(filter(None, model_names))}; unless those have the same weights, it will not "
            "compute what it was trained to",
            stacklevel=4,
        )


def own_name(name_or_folder: str) -> str:
    """Without its owner or its folder's path."""
    path = name_or_folder.replace("\\", "/").rstrip("/")
    cached = _CACHED.search(path)
    return cached["name"] if cached else path.rpartition("/")[2]


def _original_name(name_or_folder: str) -> str:
    words = re.split(r"[-_.]", own_name(name_or_folder).lower())
    return "-".join(word for word in words if not _FORMAT.fullmatch(word)).strip("-")
