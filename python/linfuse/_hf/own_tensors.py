"""Modules in which an adapter has tensors of its own: norms, classifiers and other whole layers.

Such a module runs once more for each of those adapters in a batch, and gives that adapter's rows.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.functional import pad

from linfuse._hf.embedding import input_of
from linfuse._hf.layers import RoutedLinear
from linfuse._hf.model_class import Forward, extend_class
from linfuse._hf.routing import Place, RowLayout, running, running_ids
from linfuse._ops import linear

_CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)


class _Replaceable(torch.nn.Module):
    _place: Place


def is_replaceable(module: torch.nn.Module) -> bool:
    """Whether it is of a kind that models call, rather than read the tensors of."""
    if isinstance(module, _CONVOLUTIONS):
        # Recurrent layers step through their causal convolutions themselves.
        return not (isinstance(module, torch.nn.Conv1d) and module.groups == module.in_channels > 1)
    return "Norm" in type(module).__name__ or isinstance(module, torch.nn.Embedding)


def place_of(module: Any, name: str, layout: RowLayout | None) -> Place:
    """From now on, the module heeds the tensors that a call's adapters have for it."""
    if not isinstance(module, _Replaceable):
        module._place = Place([name], layout)
        # One assignment, as other threads may be running it.
        extend_class(module, _Replaceable, _replacing_forward)
    place: Place = module._place
    return place


def _replacing_forward(original: Any) -> Forward:
    def run_with(module: Any, own: Mapping[str, torch.Tensor], args: Any, kwargs: Any) -> Any:
        if isinstance(module, RoutedLinear):
            x = input_of(args, kwargs).to(own["weight"].dtype)
            return linear(x, own["weight"], own.get("bias"), batch_invariant=module.batch_invariant)
        # An attribute hides the parameter of its name.
        double = object.__new__(type(module))
        vars(double).update(vars(module), **own)
        return original.forward(double, *args, **kwargs)

    def forward(self: _Replaceable, *args: Any, **kwargs: Any) -> Any:
        output = original.forward(self, *args, **kwargs)
        ids, call = running_ids(self._place, output), running.get()
        if ids is None or call is None or call.selection is None:
            return output
        owners = call.selection.own_tensors(self._place)
        results = {slot: run_with(self, own, args, kwargs) for slot, own in owners.items()}
        # Classifiers have their own labels, and the base's count only if a row has those.
        if len(results) == len(call.selection.layers_by_slot):
            _, output = results.popitem()
        slots = ids.view(*output.shape[:-1], 1)
        for slot, result in results.items():
            output = rows_of_either(slots == slot, result, output)
        return output

    return forward


def rows_of_either(chosen: torch.Tensor, own: torch.Tensor, rest: torch.Tensor) -> torch.Tensor:
    """The narrower of the two ends in -inf."""
    if extra := own.shape[-1] - rest.shape[-1]:
        own = pad(own, (0, max(0, -extra)), value=-torch.inf)
        rest = pad(rest, (0, max(0, extra)), value=-torch.inf)
    return torch.where(chosen, own, rest)
