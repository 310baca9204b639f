"""The Python side of a C++ object."""

import weakref
from collections.abc import Callable
from typing import NoReturn


class Owner:
    _handle: int

    def _own(self, handle: int, destroy: Callable[[int], None]) -> None:
        self._handle = handle
        weakref.finalize(self, destroy, handle)

    def __reduce__(self) -> NoReturn:
        # In another process, the handle would be that of some other object.
        raise TypeError(f"{type(self).__name__}: it cannot be copied or pickled; build it again")
