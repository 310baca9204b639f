"""One module's LoRA, and the compact forms in which PEFT's variants store it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from linfuse._peft.config import AdapterConfig
from linfuse._peft.fields import MERGE_REMEDY
from linfuse._peft.values import checked_floats, checked_vector

_LINEAR_FACTORS = ("lora_A.weight", "lora_B.weight")
_EMBEDDING_FACTORS = ("lora_embedding_A", "lora_embedding_B")
_MAGNITUDE = "lora_magnitude_vector"
_LORA_BIAS = "lora_B.bias"


@dataclass(frozen=True)
class LoraFactors:
    """An embedding's inputs are the tokens of the vocabulary. Experts are a first axis."""

    a: torch.Tensor
    b: torch.Tensor
    scale: float
    on_embedding: bool = False
    magnitude: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    # Through target_parameters, whose update has the stored weight's orientation.
    on_parameter: bool = False
    # A block-diagonal factor holds only its blocks, stacked by rows.
    a_blocks: int = 1
    b_blocks: int = 1
    # QA-LoRA averages runs of this many inputs, but only where the base was GPTQ's.
    pooling: int = 1

    @property
    def inputs(self) -> int:
        return self.a.shape[-1] * self.a_blocks

    @property
    def outputs(self) -> int:
        return self.b.shape[-2]

    @property
    def rank(self) -> int:
        return self.a.shape[-2]

    @property
    def is_idle(self) -> bool:
        """Whether it is as PEFT starts it, which a module that never ran in training stays."""
        is_zero = not (self.a.any() and self.b.any())
        return is_zero and self.magnitude is None and (self.bias is None or not self.bias.any())

    def fits(self, inputs: int, outputs: int) -> bool:
        return self.outputs == outputs and inputs in (self.inputs, self.inputs * self.pooling)

    def written_out(self, inputs: int) -> LoraFactors:
        """As plain factors, for a layer that it fits."""
        a, b, scale = self.a, self.b, self.scale
        if self.a_blocks > 1:
            a = torch.block_diag(*a.chunk(self.a_blocks))
        if self.b_blocks > 1:
            b = torch.block_diag(*b.chunk(self.b_blocks))
        if (groups := a.shape[-1]) != inputs:
            # PEFT multiplies each mean by the number of groups.
            a, scale = a.repeat_interleave(self.pooling, 1), scale * groups / self.pooling
        return replace(self, a=a, b=b, scale=scale, a_blocks=1, b_blocks=1, pooling=1)


def checked_factors(
    module: str, parts: dict[str, torch.Tensor], config: AdapterConfig
) -> LoraFactors:
    on_embedding = not parts.keys().isdisjoint(_EMBEDDING_FACTORS)
    a_name, b_name = _EMBEDDING_FACTORS if on_embedding else _LINEAR_FACTORS
    if on_embedding and not parts.keys().isdisjoint(_LINEAR_FACTORS):
        raise ValueError(f"{module} has the factors of both an embedding and a linear layer")
    if a_name in parts and parts[a_name].dim() > 2:
        raise ValueError(f"LoRA on a convolution, {module}, is not supported; {MERGE_REMEDY}")
    stored_b = parts.get(b_name)
    # Early PEFT had a grouped convolution for B.
    is_merged = bool(config.merged_parts) and stored_b is not None and stored_b.dim() == 3
    a = checked_floats(f"{module}.{a_name}", parts.get(a_name), 2)
    b = checked_floats(f"{module}.{b_name}", stored_b, 2 + is_merged).flatten(1)
    if field := config.field_that_omits(module):
        raise ValueError(f"the file has tensors for {module}, but {field} leaves that module out")
    on_parameter = config.targets_weight_of(module)
    target = f"{module}.weight" if on_parameter else module
    rank = int(config.rank.of(target))
    a_blocks, b_blocks = config.blocks.of(module) if config.blocks else (1, 1)
    groups = sum(config.merged_parts) if is_merged else 1
    splits = len(a) % a_blocks == 0 and len(b) % (b_blocks * groups) == 0
    if len(a) != rank * groups or b.shape[1] * b_blocks != rank or not splits:
        raise ValueError(
            f"{module} has A {list(a.shape)} and B {list(b.shape)}, but r and rank_pattern give "
            f"it rank {rank}"
        )
    if is_merged:
        blocks = iter(b.chunk(groups))
        skipped = b.new_zeros(len(b) // groups, 0)
        b = torch.block_diag(*(next(blocks) if on else skipped for on in config.merged_parts))

    def vector(name: str, field: str, wanted: bool) -> torch.Tensor | None:
        if not wanted and name in parts:
            raise ValueError(f"the file has {module}.{name}, but {field} is not set")
        return checked_vector(f"{module}.{name}", parts.get(name), len(b)) if wanted else None

    return LoraFactors(
        a,
        b,
        config.scale(target),
        on_embedding,
        magnitude=vector(_MAGNITUDE, "use_dora", config.dora),
        bias=vector(_LORA_BIAS, "lora_bias", config.lora_bias),
        on_parameter=on_parameter,
        a_blocks=a_blocks,
        b_blocks=b_blocks,
        pooling=config.pooling,
    )
