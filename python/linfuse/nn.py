"""The fused layer as a PyTorch module."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from linfuse._ops import linear
from linfuse._pool import AdapterPool
from linfuse._weight_state import quantized_state, read_weight
from linfuse.weight import Weight, pack

__all__ = ["Linear"]


class Linear(torch.nn.Module):
    """`linfuse.linear` with its weight, bias, activation and adapter pool, for inference.

    A dense weight becomes a frozen parameter. A quantised one stays a `Weight`, and appears in
    `state_dict` as its codes and scales. The pool belongs to the caller and is not part of the
    module's state.
    """

    weight: torch.nn.Parameter | Weight
    bias: torch.nn.Parameter | None
    # For pickles from before the option.
    batch_invariant = False

    def __init__(
        self,
        weight: Weight | torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        activation: str | None = None,
        adapters: AdapterPool | None = None,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(weight, Weight):
            self.gate = None
            self.weight = _frozen("weight", weight)
        else:
            self.gate = weight.gate
            dense = weight.format == "dense"
            self.weight = _frozen("weight", weight._arrays.values) if dense else weight
        self.register_parameter("bias", None if bias is None else _frozen("bias", bias))
        self.activation = activation
        self.adapters = adapters
        self.batch_invariant = batch_invariant

        if len(weight.shape) != 2:
            raise ValueError(f"Linear: weight has shape {tuple(weight.shape)}, expected [N, K]")
        rows, self.in_features = weight.shape
        self.out_features = rows if self.gate is None else rows // 2
        # A call with no tokens has the op check the arguments now, not at the first forward.
        no_ids = torch.empty(0, dtype=torch.int32, device=weight.device)
        self._run(self._no_tokens(), adapters, None if adapters is None else no_ids)

    @classmethod
    def from_linear(
        cls,
        module: torch.nn.Linear,
        format: str = "dense",
        *,
        group_size: int | None = None,
        zero_point: bool = False,
        activations: str | None = None,
        gate: str | None = None,
        activation: str | None = None,
        adapters: AdapterPool | None = None,
        batch_invariant: bool = False,
    ) -> Linear:
        """Convert a `torch.nn.Linear`, which is left as it was. Packing is as in `pack`."""
        if not isinstance(module, torch.nn.Linear):
            raise TypeError(
                f"Linear.from_linear: module is a {type(module).__name__}, "
                "expected a torch.nn.Linear"
            )
        weight = pack(
            module.weight.detach(),
            format,
            group_size=group_size,
            zero_point=zero_point,
            activations=activations,
            gate=gate,
        )
        return cls(
            weight,
            module.bias,
            activation=activation,
            adapters=adapters,
            batch_invariant=batch_invariant,
        )

    def forward(
        self,
        x: torch.Tensor,
        adapter_ids: torch.Tensor | None = None,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Apply the layer. Without `adapter_ids`, every token gets the base layer."""
        return self._run(x, None if adapter_ids is None else self.adapters, adapter_ids, residual)

    def extra_repr(self) -> str:
        fields = {
            "in_features": self.in_features,
            "out_features": self.out_features,
            "bias": self.bias is not None,
            "format": self.weight.format if isinstance(self.weight, Weight) else "dense",
            "gate": self.gate,
            "activation": self.activation,
            "batch_invariant": self.batch_invariant or None,
        }
        return ", ".join(f"{name}={value}" for name, value in fields.items() if value is not None)

    def _run(
        self,
        x: torch.Tensor,
        adapters: AdapterPool | None,
        adapter_ids: torch.Tensor | None,
        residual: torch.Tensor | None = None,
        norm_weight: torch.Tensor | None = None,
        norm_eps: float = 0.0,
    ) -> torch.Tensor:
        weight = self.weight
        return linear(
            x,
            weight,
            self.bias,
            activation=self.activation,
            adapters=adapters,
            adapter_ids=adapter_ids,
            residual=residual,
            gate=None if isinstance(weight, Weight) else self.gate,
            norm_weight=norm_weight,
            norm_eps=norm_eps,
            batch_invariant=self.batch_invariant,
        )

    def _no_tokens(self) -> torch.Tensor:
        return torch.empty(0, self.in_features, dtype=self.weight.dtype, device=self.weight.device)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Linear:
        # to(), half(), cuda() and the rest arrive here as a function of one tensor.
        weight = self.weight
        target = fn(self._no_tokens())
        if (target.dtype, target.device) != (weight.dtype, weight.device):
            if self.adapters is not None:
                raise RuntimeError(
                    f"Linear: can't convert to {target.dtype} on {target.device}, because its "
                    f"AdapterPool is fixed to {weight.dtype} on {weight.device}; set .adapters to "
                    "None, convert, and attach a new pool"
                )
            if isinstance(weight, Weight):
                self.weight = weight.to(target.device)._of_dtype(target.dtype)
        super()._apply(fn, recurse)
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        if isinstance(self.weight, Weight):
            destination.update(quantized_state(self.weight, prefix))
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
        rest = dict(state_dict)
        # Another format is an error even with strict=False, which would keep the old weight.
        try:
            weight = read_weight(self.weight, rest, prefix + "weight", prefix, missing_keys)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"Linear: {error}")
            return
        known_errors = len(error_msgs)
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if weight is not None and len(error_msgs) == known_errors:
            self.weight = weight


def _frozen(name: str, tensor: torch.Tensor) -> torch.nn.Parameter:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"Linear: {name} is a {type(tensor).__name__}, expected a tensor")
    if isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad:
        return tensor  # The same object, so that tied weights stay tied.
    return torch.nn.Parameter(tensor.detach(), requires_grad=False)
