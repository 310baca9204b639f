"""The quantisation method of a layer whose base product runs on linfuse."""

from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearMethodBase, UnquantizedLinearMethod

from linfuse.integrations.vllm._call import LayerCall
from linfuse.integrations.vllm._formats import Pack

_PREFIX = "linfuse_"


class FusedMethod(LinearMethodBase):  # type: ignore[misc]
    """Takes the place of the method that made the layer's parameters, before they are loaded."""

    supports_pre_processed_weights = False

    def __init__(self, call: LayerCall, pack: Pack | None, stock: Any) -> None:
        self.call = call
        self.pack = pack
        self.uses_meta_device = stock.uses_meta_device

    def create_weights(self, *arguments: Any, **options: Any) -> None:
        raise RuntimeError("linfuse: this layer already has its parameters")

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        """vLLM calls it again for a reload, with the checkpoint's parameters back in place."""
        stored = [name for name, _ in layer.named_parameters(recurse=False) if name != "bias"]
        if self.pack is None or any(name.startswith(_PREFIX) for name in stored):
            return
        call, weight = self.call, self.pack(layer, self.call.gate)
        # CUDA graphs hold the first one's addresses.
        call.weight = weight if call.weight is None else call.weight.copy_(weight)
        for name in stored:
            delattr(layer, name)
        # As parameters, they are vLLM's to drop in its sleep and to check in a reload.
        buffers = {_PREFIX + name: each for name, each in call.weight.buffers().items()}
        # vLLM's LoRA layers ask `weight` for the device.
        for name, values in (buffers | {"weight": torch.empty(0, device=weight.device)}).items():
            layer.register_parameter(name, torch.nn.Parameter(values, requires_grad=False))

    def apply(
        self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return self.call.linear(x, bias)


class FusedDenseMethod(FusedMethod, UnquantizedLinearMethod):  # type: ignore[misc]
    """vLLM asks by this class whether it may convert a layer's tensors as they load."""
