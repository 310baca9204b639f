"""The quantisation method of an expert layer that runs on linfuse."""

from typing import Any

import torch

from linfuse.integrations.vllm._experts import projections_of, remove_padding
from linfuse.integrations.vllm._experts_call import ExpertsCall
from linfuse.integrations.vllm._formats import Pack
from linfuse.integrations.vllm._namesake import namesake

_PREFIX = "linfuse_"
_BIASES = ("w13_bias", "w2_bias")


def fused_experts_method(call: ExpertsCall, pack: Pack | None, stock: Any) -> Any:
    """A copy of the stock method, since vLLM's loaders go on reading that."""
    kind: type = type(stock)
    method: Any = object.__new__(namesake(FusedExpertsMethod, kind))
    vars(method).update(vars(stock), call=call, pack=pack, supports_pre_processed_weights=False)
    method.experts_cls = FusedExpertsMethod  # or vLLM's log would name the kernel that it chose
    return method


class FusedExpertsMethod:
    """vLLM keeps the router, the shared experts and the sum over ranks."""

    call: ExpertsCall
    pack: Pack | None

    is_monolithic = False  # or the router would be ours too
    skip_forward_padding = True
    has_unpadded_output = False

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        """vLLM calls it again for a reload, with the checkpoint's parameters back in place."""
        names = [name for name, _ in layer.named_parameters(recurse=False)]
        if self.pack is None or any(name.startswith(_PREFIX) for name in names):
            return
        remove_padding(layer)
        call, (up, down) = self.call, projections_of(layer)
        weights = [self.pack(up, call.gate), self.pack(down, None)]
        if call.weights:  # CUDA graphs hold the first ones' addresses
            weights = [old.copy_(new) for old, new in zip(call.weights, weights, strict=True)]
        call.weights = weights
        for name in names:
            if name.startswith((up.prefix, down.prefix)) and not _is_bias(layer, name):
                delattr(layer, name)
        # As parameters, they are vLLM's to drop in its sleep and to check in a reload.
        for part, weight in zip((up, down), weights, strict=True):
            for name, values in weight.buffers().items():
                parameter = torch.nn.Parameter(values, requires_grad=False)
                layer.register_parameter(_PREFIX + part.prefix + name, parameter)

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        return self.call.moe(x, topk_ids, topk_weights)


def _is_bias(layer: Any, name: str) -> bool:
    """GPTQ's layers get biases of zeros, in case the checkpoint has some."""
    return name in _BIASES and bool(layer.moe_config.has_bias or getattr(layer, name).any())
