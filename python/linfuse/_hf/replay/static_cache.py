"""Moves the keys and values of a growing cache to memory whose addresses never change."""

from __future__ import annotations

from typing import Any

import torch
from transformers.cache_utils import (
    Cache,
    CacheLayerMixin,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
)

# Some attention kernels are planned anew for each length.
_LENGTH_STEP = 64


def can_fix(cache: DynamicCache) -> bool:
    """Whether it keeps the same tokens in every layer, just as they came."""
    layers: list[Any] = cache.layers
    return (
        not cache.offloading
        and {type(layer) for layer in layers} in ({DynamicLayer}, {DynamicSlidingWindowLayer})
        and len({(layer.get_seq_length(), layer.get_max_length()) for layer in layers}) == 1
        and not any(getattr(layer, "record_past", False) for layer in layers)
    )


class FixedCache:
    """A step sees `cache` and `mask`. All else still sees `growing`, which gets views of them.

    So an eager step can take over at any token.
    """

    def __init__(self, growing: Any, room: int) -> None:
        self._layers: list[Any] = list(growing.layers)
        first = self._layers[0]
        rows, _, held, _ = first.keys.shape
        self._window = first.sliding_window if first.is_sliding else None
        # Columns start to end hold tokens. Those that had slid out before the move have no column.
        self._dropped = growing.get_seq_length() - held
        self._start, self._end = 0, held
        length = -(-(held + room) // _LENGTH_STEP) * _LENGTH_STEP
        self.mask = first.keys.new_zeros((rows, length), dtype=torch.bool)
        self._position = first.keys.new_full((), held, dtype=torch.long)
        self._fixed: list[Any] = []
        self._views: list[tuple[torch.Tensor, torch.Tensor]] = []
        for layer in self._layers:  # one by one, so that only one is ever held twice
            self._fixed.append(_FixedLayer(layer.keys, layer.values, length, self._position))
            self._views.append(self._show(layer, self._fixed[-1]))
        self.cache = Cache(layers=self._fixed)

    @property
    def is_full(self) -> bool:
        return bool(self._end == self.mask.shape[1])

    def prepare(self, growing: Any, mask: torch.Tensor | None) -> bool:
        """For the next step. False if `growing` has changed by more than the order of its rows."""
        if growing.layers != self._layers or growing.get_seq_length() != self._dropped + self._end:
            return False
        for layer, views in zip(self._layers, self._views, strict=True):
            for view, states in zip(views, (layer.keys, layer.values), strict=True):
                if states is not view:
                    if (states.shape, states.dtype) != (view.shape, view.dtype):
                        return False
                    view.copy_(states)
        self._position.fill_(self._end)
        visible = self.mask[:, self._start : self._end + 1]
        if mask is None:
            visible.fill_(True)
        else:
            visible.copy_(mask[:, self._dropped + self._start :])
        return True

    def advance(self) -> None:
        """Gives the growing cache the token that a step wrote."""
        self._end += 1
        if self._window is not None:
            if self._end - self._start >= self._window:
                self.mask[:, self._start].fill_(False)
                self._start += 1
            for layer in self._layers:
                layer.cumulative_length += 1
        self._views = list(map(self._show, self._layers, self._fixed))

    def _show(self, layer: Any, fixed: Any) -> tuple[torch.Tensor, torch.Tensor]:
        layer.keys = fixed.keys.narrow(2, self._start, self._end - self._start)
        layer.values = fixed.values.narrow(2, self._start, self._end - self._start)
        return layer.keys, layer.values


class _FixedLayer(CacheLayerMixin):
    """It counts nothing, so a step that is run and then discarded leaves no trace."""

    is_compileable = True  # or Transformers reads the mask on the host
    is_sliding = False
    keys: torch.Tensor
    values: torch.Tensor

    def __init__(
        self, keys: torch.Tensor, values: torch.Tensor, length: int, position: torch.Tensor
    ) -> None:
        super().__init__()
        # Zeros, as a NaN that is masked still spreads.
        padding = 0, 0, 0, length - keys.shape[2]
        self.keys = torch.nn.functional.pad(keys, padding).contiguous()
        self.values = torch.nn.functional.pad(values, padding).contiguous()
        self._position = position
        self.is_initialized = True

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        pass

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self.keys.index_copy_(2, self._position, key_states)
        self.values.index_copy_(2, self._position, value_states)
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_seq_length(self) -> Any:
        return self._position

    def get_max_length(self) -> int:
        return self.keys.shape[2]
