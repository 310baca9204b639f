"""LoRA on experts, from each of the three forms in which it is stored."""

from __future__ import annotations

import re
from collections.abc import Iterator

import torch

from linfuse._peft.config import AdapterConfig
from linfuse._peft.factors import LoraFactors, checked_factors
from linfuse._peft.fields import MERGE_REMEDY
from linfuse._peft.values import checked_floats
from linfuse._peft.variants import EXPERT_PARAMETERS

# By projection, and then by expert. Under None are factors with all the experts as a first axis.
ExpertLoras = dict[str, dict[int | None, LoraFactors]]

PROJECTIONS = {
    **dict.fromkeys(["gate_proj", "w1"], "gate_proj"),
    **dict.fromkeys(["up_proj", "w3"], "up_proj"),
    **dict.fromkeys(["down_proj", "w2"], "down_proj"),
}
_MODULE = re.compile(
    r"(?P<experts>(.+\.)?experts)"
    rf"((?P<wrappers>(\.base_layer)*)|(\.(?P<index>\d{{1,6}}))?\.(?P<name>{'|'.join(PROJECTIONS)}))"
)
_FACTORS = ("lora_A.weight", "lora_B.weight")

_Parts = dict[str, torch.Tensor]


def take_experts(lora: dict[str, _Parts], config: AdapterConfig) -> dict[str, ExpertLoras]:
    """Removes their modules from `lora`."""
    found: dict[str, ExpertLoras] = {}
    for module in [name for name in lora if "experts" in name.split(".")]:
        parts, match = lora.pop(module), _MODULE.fullmatch(module)
        if match is None:
            raise ValueError(
                f"LoRA on experts is not supported in the form of {module}; {MERGE_REMEDY}"
            )
        _refuse_variants(module, parts, config)
        experts, index = match["experts"], int(match["index"]) if match["index"] else None
        if not match["name"]:
            projection = _wrapped_parameter(module, experts, match["wrappers"], config)
            factors = _of_parameter(module, f"{experts}.{projection}", parts, config)
        else:
            projection = PROJECTIONS[match["name"]]
            factors = (_stacked if index is None else checked_factors)(module, parts, config)
        by_expert = found.setdefault(experts, {}).setdefault(projection, {})
        if index in by_expert or None in by_expert or (index is None and by_expert):
            raise ValueError(f"{module} is stored twice, in different forms")
        by_expert[index] = factors
    return found


def targeted_parameters(experts: str, config: AdapterConfig) -> Iterator[str]:
    return (name for name in EXPERT_PARAMETERS if config.targets_parameter(f"{experts}.{name}"))


def _refuse_variants(module: str, parts: _Parts, config: AdapterConfig) -> None:
    variants = {
        "use_dora": config.dora,
        "lora_bias": config.lora_bias,
        "use_bdlora": config.blocks and config.blocks.of(module) != (1, 1),
        "use_qalora": config.pooling > 1,
        **dict.fromkeys(sorted(parts.keys() - {*_FACTORS}), True),
    }
    if variant := next((name for name, is_set in variants.items() if is_set), None):
        raise ValueError(f"{variant} is not supported on experts, as in {module}; {MERGE_REMEDY}")


def _wrapped_parameter(module: str, experts: str, wrappers: str, config: AdapterConfig) -> str:
    """Keys don't name it. PEFT wraps the module once for each, so the last is outermost."""
    targeted, depth = list(targeted_parameters(experts, config)), wrappers.count(".")
    if {"gate_up_proj", "up_proj"} <= {*targeted}:  # a list that serves several families
        targeted.remove("up_proj")
    if depth >= len(targeted):
        raise ValueError(
            f"the file has tensors for {module}, but target_parameters names {len(targeted)} of "
            f"the parameters of {experts}"
        )
    return targeted[-1 - depth]


def _of_parameter(module: str, target: str, parts: _Parts, config: AdapterConfig) -> LoraFactors:
    a, b = (checked_floats(f"{module}.{name}", parts.get(name), 2) for name in _FACTORS)
    rank = int(config.rank.of(target))
    if len(a) != b.shape[1] or len(a) % rank:
        raise _rank_error(module, a, b, rank)
    # An expert's rows of A are consecutive, but its columns of B are a number of experts apart.
    a, b = a.unflatten(0, (-1, rank)), b.unflatten(1, (rank, -1)).permute(2, 0, 1)
    return LoraFactors(a, b, config.scale(target), on_parameter=True)


def _stacked(module: str, parts: _Parts, config: AdapterConfig) -> LoraFactors:
    a, b = (checked_floats(f"{module}.{name}", parts.get(name), 3) for name in _FACTORS)
    if not a.shape[1] == b.shape[2] == (rank := int(config.rank.of(module))):
        raise _rank_error(module, a, b, rank)
    return LoraFactors(a, b, config.scale(module))


def _rank_error(module: str, a: torch.Tensor, b: torch.Tensor, rank: int) -> ValueError:
    return ValueError(
        f"{module} has A {list(a.shape)} and B {list(b.shape)}, but r and rank_pattern give each "
        f"expert rank {rank}"
    )
