"""Packs a layer's weight from the tensors that vLLM loaded and sharded for its own kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.auto_awq import (
    AutoAWQLinearMethod,
    AutoAWQMarlinLinearMethod,
)
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQLinearMethod
from vllm.model_executor.layers.quantization.compressed_tensors import schemes
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsLinearMethod,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8LinearMethod

import linfuse
from linfuse.integrations.vllm._rounding import RoundingMethod

_SMALLEST_GROUP = 32
_BLOCK = 128

Pack = Callable[[Any, str | None], linfuse.Weight]


@dataclass(frozen=True)
class Format:
    name: str
    pack: Pack | None = None  # of a layer and its gate; a plain weight is read in place
    quantizes_inputs: bool = False


def format_of(layer: Any) -> Format | str:
    """A layer's format, or why linfuse can't read it. A subclass may mean something else."""
    method = layer.quant_method
    if type(method) is CompressedTensorsLinearMethod:
        method = layer.scheme
    match type(method):
        case kind if kind is UnquantizedLinearMethod:
            return Format("dense")
        case kind if kind is RoundingMethod:
            return Format("int8", _round_to_int8)
        case kind if kind is AutoGPTQLinearMethod:
            config = method.quant_config
            return _weight_only(layer, _gptq, config.weight_bits, config.group_size)
        case kind if kind in (AutoAWQLinearMethod, AutoAWQMarlinLinearMethod):
            config = method.quant_config
            if not config.zero_point:
                return "AWQ without zero points"
            return _weight_only(layer, _awq, config.weight_bits, config.group_size)
        case schemes.CompressedTensorsWNA16:
            return _weight_only(layer, _compressed_tensors, method.num_bits, method.group_size)
        case schemes.CompressedTensorsW8A8Int8:
            return _w8a8("int8") if method.input_symmetric else "inputs with zero points"
        case kind if kind in (Fp8LinearMethod, schemes.CompressedTensorsW8A8Fp8):
            if (block := method.weight_block_size) is None:
                return _w8a8("fp8")
            if list(block) != [_BLOCK, _BLOCK]:
                return f"fp8 in blocks of {list(block)}"
            # vLLM then loads one part's scales over another's, unless they are stored as one.
            if any(rows % _BLOCK for rows in layer.output_partition_sizes[:-1]):
                return "fp8 blocks that span two projections, whose scales vLLM may mix up"
            return Format("block fp8 W8A8", _block_fp8, quantizes_inputs=True)
    return f"a format that linfuse lacks, {type(method).__name__}"


def _round_to_int8(layer: Any, gate: str | None) -> linfuse.Weight:
    return linfuse.pack(layer.weight, "int8", gate=gate)


def _weight_only(
    layer: Any, read: Callable[..., linfuse.Weight], bits: int, group_size: int
) -> Format | str:
    if bits not in (4, 8):
        return f"{bits}-bit weights"
    if group_size > 0 and (group_size % _SMALLEST_GROUP or inputs_of(layer) % group_size):
        return f"groups of {group_size} in rows of {inputs_of(layer)}"
    options = {"format": f"int{bits}", "group_size": group_size if group_size > 0 else None}
    return Format(f"int{bits}", partial(read, **options))


def inputs_of(layer: Any) -> int:
    return int(getattr(layer, "input_size_per_partition", layer.input_size))


def _gptq(layer: Any, gate: str | None, **options: Any) -> linfuse.Weight:
    """vLLM takes only symmetric ones, with their inputs in order."""
    return linfuse.pack_quantized(layer.qweight, layer.scales.T, words="gptq", gate=gate, **options)


def _awq(layer: Any, gate: str | None, **options: Any) -> linfuse.Weight:
    zeros = _unpacked(layer.qzeros, layer.scales.shape[1], options["format"], "awq")
    return linfuse.pack_quantized(
        layer.qweight, layer.scales.T, zeros, words="awq", gate=gate, **options
    )


def _compressed_tensors(layer: Any, gate: str | None, **options: Any) -> linfuse.Weight:
    rows, groups = layer.weight_scale.shape
    zeros = None
    if not layer.scheme.symmetric:  # a word has the zero points of neighbouring rows
        zeros = _unpacked(layer.weight_zero_point, groups, options["format"], "gptq").T[:rows]
    options |= {"words": "compressed-tensors", "k": inputs_of(layer), "gate": gate}
    return linfuse.pack_quantized(layer.weight_packed, layer.weight_scale, zeros, **options)


def _unpacked(packed: torch.Tensor, rows: int, format: str, words: str) -> torch.Tensor:
    """Zero points lie in words just as codes do."""
    ones = torch.ones(rows, device=packed.device)
    return linfuse.pack_quantized(packed, ones, format=format, words=words).unpack()[0]


def _block_fp8(layer: Any, gate: str | None) -> linfuse.Weight:
    scales = layer.weight_scale_inv if hasattr(layer, "weight_scale_inv") else layer.weight_scale
    options: dict[str, Any] = {"format": "fp8", "group_size": _BLOCK, "activations": "fp8"}
    return linfuse.pack_quantized(layer.weight, scales.float(), gate=gate, **options)


def _w8a8(format: str) -> Format:
    def pack(layer: Any, gate: str | None) -> linfuse.Weight:
        scales = layer.weight_scale.data
        if scales.ndim == 1:  # one for each of q, k and v, or just one if they are stored as one
            scales = scales.where(scales > torch.finfo(scales.dtype).min, scales.max())
            rows = torch.tensor(layer.output_partition_sizes, device=scales.device)
            scales = scales.repeat_interleave(rows)
        static = getattr(layer, "input_scale", None)
        return linfuse.pack_quantized(
            layer.weight,
            scales,
            format=format,
            activations=format,
            activation_scale=None if static is None else static.max(),
            gate=gate,
        )

    return Format(f"{format} W8A8", pack, quantizes_inputs=True)
