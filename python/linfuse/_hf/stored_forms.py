"""Loading a `state_dict` that has a weight in another form than the model holds it in.

Releases differ in what `weights=` quantises, and in int4's default groups. The model takes the
state's form, so that it computes what the saved one did.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import torch

from linfuse._checkpoint.stored_layers import PackScheme
from linfuse._weight_state import CODES, SCALES, pack_state
from linfuse.weight import Weight


class StoredForms:
    """Those that one weight of a module can take."""

    def __init__(
        self,
        name: str,
        weight: Weight | torch.Tensor,
        gate: str | None,
        scheme: PackScheme,
        is_transposed: bool = False,
    ) -> None:
        """`weight` is [..., N, K]. `scheme` is the model's, whether or not this weight has it."""
        self._name = name
        self._shape = weight.shape
        self._is_transposed = is_transposed
        # Codes don't say what they mean, so only this format's can be read.
        self._options: dict[str, Any] | None = None
        if isinstance(weight, Weight) and weight.format != "dense":
            self._options = weight._options()
        elif scheme.format != "dense":
            self._options = asdict(scheme) | {"gate": gate, "dtype": weight.dtype}
            del self._options["zero_point"]

    @contextmanager
    def following(
        self,
        module: torch.nn.Module,
        state: Mapping[str, Any],
        keys: tuple[str, str],
        errors: list[str],
    ) -> Iterator[None]:
        """For the module's own load, and undone if that fails. `keys` are as in `read_weight`."""
        held, known_errors, is_loaded = getattr(module, self._name), len(errors), False
        try:
            self._hold(module, self._in_form_of(state, *keys, held))
        except (TypeError, ValueError) as error:
            errors.append(f"{keys[0]}: {error}")
        try:
            yield
            is_loaded = len(errors) == known_errors
        finally:
            if not is_loaded:
                self._hold(module, held)

    def _in_form_of(
        self, state: Mapping[str, Any], key: str, prefix: str, held: Weight | torch.Tensor
    ) -> Weight | torch.Tensor:
        if prefix + CODES not in state:
            dense = state.get(key)
            is_given = isinstance(dense, torch.Tensor) and dense.is_floating_point()
            return self._blank(held) if is_given and isinstance(held, Weight) else held
        if self._options is None:
            raise ValueError(
                "the state has it quantised, but the model is dense; pass load_model the weights= "
                "that the state was saved with"
            )
        options = dict(self._options)
        has_one_group = getattr(state.get(prefix + SCALES), "shape", ())[-1:] == (1,)
        group_size = options["group_size"] or self._shape[-1]
        if options["format"] == "int4" and has_one_group and group_size < self._shape[-1]:
            options["group_size"] = None
        if isinstance(held, Weight) and held.group_size == options["group_size"]:
            return held
        weight = pack_state(state, prefix, options, held.device)
        if weight.shape != self._shape:
            raise ValueError(f"it has shape {tuple(weight.shape)}, expected {tuple(self._shape)}")
        return weight

    @torch.inference_mode(False)  # as in load_model
    def _blank(self, held: Weight) -> torch.nn.Parameter:
        matrices = torch.empty(self._shape, dtype=held.dtype, device=held.device)
        own = matrices.mT if self._is_transposed else matrices
        return torch.nn.Parameter(own, requires_grad=False)

    def _hold(self, module: torch.nn.Module, weight: Weight | torch.Tensor) -> None:
        if weight is not getattr(module, self._name):
            delattr(module, self._name)  # only a parameter can take a parameter's place
            setattr(module, self._name, weight)
