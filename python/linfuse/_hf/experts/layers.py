"""The module that takes the place of a layer's experts."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import torch

from linfuse._hf.experts.kinds import DOWN, ExpertsKind
from linfuse._hf.layer_options import LayerOptions
from linfuse._hf.layers import Adaptable, refuse_conversion
from linfuse._hf.routing import running_ids
from linfuse._hf.stored_forms import StoredForms
from linfuse._moe import moe
from linfuse._pool import AdapterPool
from linfuse._slices import SliceFactors
from linfuse._weight_state import quantized_state, read_weight
from linfuse.weight import Weight


class ExpertAdapters(Adaptable):
    """Those of one parameter. Its sources are projections within the module of experts."""

    def __init__(self, module: str, projections: Sequence[str], pool: AdapterPool) -> None:
        self.sources = [f"{module}.{projection}" for projection in projections]
        self.pool = pool

    def module_of(self, source: str) -> str:
        return source.rpartition(".")[0]

    def base_weight(self) -> Weight | torch.Tensor:
        raise ValueError("DoRA is not supported on experts")

    def squared_norms(self, slices: Sequence[SliceFactors | None]) -> torch.Tensor:
        raise ValueError("DoRA is not supported on experts")


class RoutedExperts(torch.nn.Module):
    """Dense weights and biases keep the names and shapes that they have in Transformers."""

    def __init__(
        self,
        kind: ExpertsKind,
        weights: Mapping[str, Weight | torch.Tensor],
        biases: Mapping[str, torch.Tensor],
        adapters: tuple[ExpertAdapters, ExpertAdapters],
        options: LayerOptions,
    ) -> None:
        """`weights` are [E, N, K], and they and `biases` are by the names of the parameters."""
        super().__init__()
        self.kind = kind
        self.num_experts = kind.count
        self.adapters = adapters
        self.batch_invariant = options.batch_invariant
        self._gate = asdict(kind.gate)
        self._forms = {
            name: StoredForms(name, each, kind.layout_of(name), options.scheme, kind.is_transposed)
            for name, each in weights.items()
        }
        for name, weight in weights.items():
            own = weight if isinstance(weight, Weight) else _frozen(kind.as_matrices(weight))
            setattr(self, name, own)
            self.register_parameter(f"{name}_bias", _frozen(biases[name]) if biases else None)

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        first, down = self.adapters
        first_ids, down_ids = running_ids(first, hidden_states), running_ids(down, hidden_states)
        ids = down_ids if first_ids is None else first_ids
        pools = None if first_ids is None else first.pool, None if down_ids is None else down.pool
        gate_up = self._matrices(self.kind.first)
        return moe(
            hidden_states.to(first.pool.dtype),
            gate_up,
            self._matrices(DOWN),
            top_k_index,
            top_k_weights,
            gate=None if isinstance(gate_up, Weight) else self.kind.layout,
            gate_up_bias=getattr(self, f"{self.kind.first}_bias"),
            down_bias=getattr(self, f"{DOWN}_bias"),
            adapters=pools,
            adapter_ids=ids,
            batch_invariant=self.batch_invariant,
            **self._gate,
        ).to(hidden_states.dtype)

    def packed_weights(self) -> dict[str, Weight]:
        return {name: each for name, each in vars(self).items() if isinstance(each, Weight)}

    def extra_repr(self) -> str:
        kind, formats = self.kind, {each.format for each in self.packed_weights().values()}
        return (
            f"experts={kind.count}, hidden={kind.hidden}, width={kind.width}, "
            f"format={'+'.join(sorted(formats)) or 'dense'}, activation={kind.gate.activation}"
        )

    def _matrices(self, name: str) -> Weight | torch.Tensor:
        weight = getattr(self, name)
        return weight if isinstance(weight, Weight) else self.kind.as_matrices(weight)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        refuse_conversion("a layer of experts", (each.pool for each in self.adapters), fn)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        for name, weight in self.packed_weights().items():
            destination.update(quantized_state(weight, f"{prefix}{name}."))
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        rest, loaded, known_errors = dict(state_dict), {}, len(error_msgs)
        with ExitStack() as stack:
            for name, forms in self._forms.items():
                keys = prefix + name, f"{prefix}{name}."
                stack.enter_context(forms.following(self, rest, keys, error_msgs))
                try:
                    loaded[name] = read_weight(getattr(self, name), rest, *keys, missing_keys)
                except (TypeError, ValueError) as error:
                    error_msgs.append(str(error))
            if len(error_msgs) > known_errors:
                return
            super()._load_from_state_dict(
                rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
            )
        if len(error_msgs) == known_errors:
            vars(self).update({name: each for name, each in loaded.items() if each is not None})


def _frozen(tensor: torch.Tensor) -> torch.nn.Parameter:
    return torch.nn.Parameter(tensor, requires_grad=False)
