"""One expert layer's call. On a CPU vLLM would trace into it, so it too is behind an op."""

from typing import Any

import torch
from torch import Tensor
from vllm.utils.torch_utils import direct_register_custom_op

import linfuse
from linfuse.integrations.vllm._call import Call, call_of
from linfuse.integrations.vllm._experts import activation_of, gate_of


class ExpertsCall(Call):
    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self.gate, self.activation = gate_of(layer), activation_of(layer) or {}
        self.weights: list[linfuse.Weight] = []  # or else the layer's own plain ones
        self.pools: list[linfuse.AdapterPool] = []

    @property
    def is_packed(self) -> bool:
        return bool(self.weights)

    def moe(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        y: Tensor = torch.ops.vllm.linfuse_moe(x, expert_ids, expert_weights, self.handle)
        return y


def _moe(x: Tensor, expert_ids: Tensor, expert_weights: Tensor, handle: Tensor) -> Tensor:
    call: ExpertsCall = call_of(handle)
    layer, ids = call.layer(), call.ids_of(x)
    if layer.expert_map is not None:  # it has -1 for another rank's, as a router has for padding
        expert_ids = layer.expert_map[expert_ids].where(expert_ids >= 0, -1)
    gate_up, down = call.weights or (layer.w13_weight, layer.w2_weight)
    return linfuse.moe(
        x,
        gate_up,
        down,
        expert_ids,
        expert_weights,
        gate=None if call.weights else call.gate,
        gate_up_bias=getattr(layer, "w13_bias", None),
        down_bias=getattr(layer, "w2_bias", None),
        adapters=None if ids is None else call.pools,
        adapter_ids=ids,
        batch_invariant=call.batch_invariant,
        **call.activation,
    )


direct_register_custom_op("linfuse_moe", _moe, fake_impl=lambda x, *_: x.new_empty(x.shape))
