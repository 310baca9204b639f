"""Which of a model's layers are plain projections, and which of those feed a plain gate."""

from contextlib import ExitStack
from typing import Any

import torch
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul

_CLASSES = (
    *(linear.ColumnParallelLinear, linear.MergedColumnParallelLinear, linear.QKVParallelLinear),
    *(linear.RowParallelLinear, linear.ReplicatedLinear),
)
_NAMES = {f"{name}_proj" for name in ("q", "k", "v", "qkv", "o", "gate", "up", "gate_up", "down")}
# By name, since importing a model takes time.
_GPT_OSS = "GptOssRoutedExperts"
_EXPERT_CLASSES = ("RoutedExperts", "TransformersRoutedExperts", _GPT_OSS)


def is_target(layer: Any) -> bool:
    """Other linear layers, and subclasses, often have their weights read by other kernels."""
    return type(layer) in _CLASSES and layer.prefix.rpartition(".")[2] in _NAMES


def is_plain_experts(layer: Any) -> bool:
    return type(layer).__name__ in _EXPERT_CLASSES


def is_gpt_oss(experts: Any) -> bool:
    return type(experts).__name__ == _GPT_OSS


class AlreadyActivated(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x


def take_activation(mlp: Any) -> str | None:
    """Takes the activation out of down(act(gate_up(x))), and returns linfuse's name for it.

    It leaves any other MLP as it is.
    """
    gate_up = mlp.gate_up_proj
    found = [
        (path, name) for path, module in mlp.named_modules() if (name := _activation_name(module))
    ]
    if len(found) != 1 or not isinstance(getattr(mlp, "down_proj", None), linear.LinearBase):
        return None
    [(path, name)] = found
    halves = gate_up.output_partition_sizes
    is_plain = len(halves) == 2 and halves[0] == halves[1] and not gate_up.skip_bias_add
    if not is_plain or gate_up.gather_output or not _only_chains(mlp, path):
        return None
    mlp.set_submodule(path, AlreadyActivated())
    return name


def _activation_name(module: Any) -> str | None:
    if type(module) is GeluAndMul:
        return "gelu_tanh" if module.approximate == "tanh" else "gelu"
    return "silu" if type(module) is SiluAndMul else None


class _Step(torch.nn.Module):
    """Stands in for a module, and passes on a token with which nothing can be computed."""

    def __init__(self, takes: object, as_pair: bool = False) -> None:
        super().__init__()
        self.takes, self.gives, self.as_pair = takes, object(), as_pair
        self.was_reached = False

    def forward(self, x: object) -> object:
        self.was_reached = x is self.takes
        return (self.gives, None) if self.as_pair else self.gives


def _only_chains(mlp: Any, activation_path: str) -> bool:
    """Runs `forward` on stand-ins: some MLPs scale, clamp or split the product before the gate."""
    x = object()
    gate_up = _Step(x, mlp.gate_up_proj.return_bias)
    activation = _Step(gate_up.gives)
    down = _Step(activation.gives, mlp.down_proj.return_bias)
    steps = {"gate_up_proj": gate_up, activation_path: activation, "down_proj": down}
    with ExitStack() as undo:
        for path, step in steps.items():
            undo.callback(mlp.set_submodule, path, mlp.get_submodule(path))
            mlp.set_submodule(path, step)
        try:
            mlp.forward(x)
        except Exception:  # each operation refuses a token in its own way
            return False
    return all(step.was_reached for step in steps.values())
