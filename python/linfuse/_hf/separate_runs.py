"""A mixed batch through an encoder whose inner tokens can't be traced to rows.

Its outputs do come by rows. So it runs once for each adapter, which gives that adapter's rows.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from linfuse._hf.own_tensors import rows_of_either
from linfuse._hf.routing import ForwardPass, holding, running


def run_encoder(run: Callable[[], Any], call: ForwardPass, path: str = "") -> Any:
    """`run` keeps no state between calls, and runs the modules whose names start with `path`."""
    selection = call.selection
    if selection is None or selection.is_uniform or not selection.has_untraced_layers(path):
        with holding(running, call):
            return run()
    row_slots = selection.row_slots.repeat_interleave(call.rows // len(selection.row_slots))
    output = None
    for slot in selection.layers_by_slot:
        with holding(running, ForwardPass(selection.only(slot), call.rows, call.length)):
            own = run()
        output = own if output is None else _merged("the output", row_slots == slot, own, output)
    return output


def _merged(name: str, chosen: torch.Tensor, own: Any, rest: Any) -> Any:
    if isinstance(own, Mapping):
        fields = {key: _merged(key, chosen, value, rest[key]) for key, value in own.items()}
        return type(own)(**fields)
    if isinstance(own, tuple | list):
        return type(own)(_merged(name, chosen, *pair) for pair in zip(own, rest, strict=True))
    if isinstance(own, torch.Tensor) and own.shape[:1] == chosen.shape:
        return rows_of_either(chosen.view(-1, *[1] * (own.dim() - 1)), own, rest)
    if own is None:
        return None
    raise RuntimeError(
        f"{name} does not come by rows, and this model runs once for each adapter of a mixed "
        "batch; make one call for each adapter"
    )
