"""Whether a model can serve an adapter in full."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from linfuse.model.adapter_folder import Adapter, abridged


def check_factors_fit(adapter: Adapter, layers: Mapping[str, tuple[int, int]]) -> None:
    """`layers` has the inputs and outputs of each adaptable layer."""
    if unknown := [module for module in adapter.factors if module not in layers]:
        raise ValueError(
            f"the model has no adaptable layer named {abridged(unknown)}; "
            "was the adapter trained for another model?"
        )
    # An expert sees a subset of the tokens, which can't be traced back to their rows.
    if experts := [module for module in adapter.factors if "experts" in module.split(".")]:
        raise ValueError(f"adapters on experts are not supported: {abridged(experts)}")
    for module, factors in adapter.factors.items():
        k, n = factors.a.shape[1], len(factors.b)
        if (k, n) != layers[module]:
            raise ValueError(
                f"{module} maps {layers[module][0]} features to {layers[module][1]}, but its "
                f"adapter maps {k} to {n}; was it trained for another model?"
            )


def check_nothing_is_left_over(adapter: Adapter, model: torch.nn.Module) -> None:
    """PEFT saves copies of the head and the embedding beside an adapter on either.

    A model on the meta device can only show that their shapes agree.
    """
    parameters = dict(model.named_parameters(remove_duplicate=False))

    def repeats_the_base(key: str, tensor: torch.Tensor) -> bool:
        base = parameters.get(key.replace(".base_layer.", "."))
        if base is None or base.shape != tensor.shape:
            return False
        return base.is_meta or torch.equal(tensor.to(base), base)

    others = adapter.other_tensors.items()
    if unused := [key for key, tensor in others if not repeats_the_base(key, tensor)]:
        raise ValueError(
            "only lora_A and lora_B weights of linear layers are supported, and these "
            f"tensors would be left unused: {abridged(unused)}"
        )
