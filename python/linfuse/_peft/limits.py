"""What a file of an adapter may ask for. Anyone may have written it, so each follows its size."""

from __future__ import annotations

from collections.abc import Collection

from linfuse._files.messages import shown

LARGEST_CONFIG_BYTES = 1 << 20
MOST_AXES = 8
_LONGEST_NAME = 512
_MOST_DOTS = 24


class OverLimitError(ValueError):
    pass


class Limits:
    """Those of one file of tensors."""

    def __init__(self, file: str, size: int) -> None:
        self._subject = f"{file}, of {size:,} bytes,"
        self._index_bytes = (1 << 20) + size // 16
        self._expanded_bytes = (8 << 20) + 4 * size
        self.tensors = 4096 + size // 2048  # an expert's factors of rank 1 are little larger

    def check_index(self, size: int) -> None:
        """The list of names and shapes takes many times its size once it is parsed."""
        if size > self._index_bytes:
            raise OverLimitError(
                f"{self._subject} lists its tensors in {size:,} bytes, expected at most "
                f"{self._index_bytes:,}"
            )

    def check_expanded(self, size: int) -> None:
        """A few stored bytes can be inflated, broadcast, or shared by many tensors."""
        if size > self._expanded_bytes:
            raise OverLimitError(
                f"{self._subject} stands for {size:,} bytes of tensors, more than its file could "
                "hold; save them uncompressed, each with its own values"
            )

    def check_names(self, names: Collection[str]) -> None:
        if len(names) > self.tensors:
            raise self.too_many_tensors()
        for name in names:
            if len(name) > _LONGEST_NAME or name.count(".") > _MOST_DOTS or not name.isprintable():
                raise OverLimitError(
                    f"a tensor's name is {shown(name)}, expected at most {_LONGEST_NAME} printable "
                    f"characters and {_MOST_DOTS} dots"
                )

    def too_many_tensors(self) -> OverLimitError:
        return OverLimitError(
            f"{self._subject} has too many entries, expected at most {self.tensors:,} tensors"
        )
