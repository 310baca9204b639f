"""Packs a layer's weight from the tensors that vLLM loaded and sharded for its own kernels.

The tensors of experts have one more axis, in front.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import modelopt, mxfp4
from vllm.model_executor.layers.quantization.auto_awq import (
    AutoAWQLinearMethod,
    AutoAWQMarlinLinearMethod,
    AutoAWQMoEMethod,
)
from vllm.model_executor.layers.quantization.auto_gptq import (
    AutoGPTQLinearMethod,
    AutoGPTQMoEMethod,
)
from vllm.model_executor.layers.quantization.compressed_tensors import schemes
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsLinearMethod,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_mxfp4,
    compressed_tensors_moe_w4a4_nvfp4,
    compressed_tensors_moe_w8a8_fp8,
    compressed_tensors_moe_w8a8_int8,
    compressed_tensors_moe_wna16,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8LinearMethod, Fp8MoEMethod
from vllm.model_executor.layers.quantization.utils.quant_utils import kNvfp4Static

import linfuse
from linfuse.integrations.vllm._rounding import RoundingExpertsMethod, RoundingMethod

_SMALLEST_GROUP = 32
_BLOCK = 128
_NVFP4_GROUP = 16
_FP8_METHODS = (
    *(Fp8LinearMethod, Fp8MoEMethod, schemes.CompressedTensorsW8A8Fp8),
    compressed_tensors_moe_w8a8_fp8.CompressedTensorsW8A8Fp8MoEMethod,
)
_MXFP4_METHODS = (
    *(mxfp4.GptOssMxfp4MoEMethod, mxfp4.Mxfp4MoEMethod, mxfp4.PackedMxfp4MoEMethod),
    compressed_tensors_moe_w4a4_mxfp4.CompressedTensorsW4A4Mxfp4MoEMethod,
    schemes.CompressedTensorsW4A4Mxfp4,
)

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
        case kind if kind in (UnquantizedLinearMethod, UnquantizedFusedMoEMethod):
            return Format("dense")
        case kind if kind in (RoundingMethod, RoundingExpertsMethod):
            return Format("int8", _round_to_int8)
        case kind if kind in (AutoGPTQLinearMethod, AutoGPTQMoEMethod):
            config = method.quant_config
            return _weight_only(layer, _gptq, config.weight_bits, config.group_size)
        case kind if kind in (AutoAWQLinearMethod, AutoAWQMarlinLinearMethod, AutoAWQMoEMethod):
            config = method.quant_config
            if not config.zero_point:
                return "AWQ without zero points"
            return _weight_only(layer, _awq, config.weight_bits, config.group_size)
        case (
            schemes.CompressedTensorsWNA16
            | compressed_tensors_moe_wna16.CompressedTensorsWNA16MoEMethod
        ):
            return _weight_only(layer, _compressed_tensors, method.num_bits, method.group_size)
        case schemes.CompressedTensorsW8A8Int8:
            return _w8a8("int8") if method.input_symmetric else "inputs with zero points"
        case compressed_tensors_moe_w8a8_int8.CompressedTensorsW8A8Int8MoEMethod:
            return _w8a8("int8") if method.input_quant.symmetric else "inputs with zero points"
        case kind if kind in _FP8_METHODS:
            if (block := method.weight_block_size) is None:
                return _w8a8("fp8")
            if list(block) != [_BLOCK, _BLOCK]:
                return f"fp8 in blocks of {list(block)}"
            # vLLM then loads one part's scales over another's, unless they are stored as one.
            if any(rows % _BLOCK for rows in layer.output_partition_sizes[:-1]):
                return "fp8 blocks that span two projections, whose scales vLLM may mix up"
            return Format("block fp8 W8A8", _block_fp8, quantizes_inputs=True)
        case kind if kind in _MXFP4_METHODS:
            return _four_bit_floats(layer, "mxfp4", _SMALLEST_GROUP)
        case (
            schemes.CompressedTensorsW4A4Fp4
            | compressed_tensors_moe_w4a4_nvfp4.CompressedTensorsW4A4Nvfp4MoEMethod
        ):
            return _four_bit_floats(
                layer, "nvfp4", _NVFP4_GROUP, global_divisor="weight_global_scale"
            )
        case modelopt.ModelOptLinearMethod if method.spec.weight == kNvfp4Static:
            return _modelopt_nvfp4(layer, method.ctx.group_size)
        case modelopt.ModelOptNvFp4FusedMoE:
            return _modelopt_nvfp4(layer, method.quant_config.group_size)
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
    return linfuse.pack_quantized(
        layer.qweight, layer.scales.mT, words="gptq", gate=gate, **options
    )


def _awq(layer: Any, gate: str | None, **options: Any) -> linfuse.Weight:
    zeros = _unpacked(layer.qzeros, layer.scales.shape[-1], options["format"], "awq")
    return linfuse.pack_quantized(
        layer.qweight, layer.scales.mT, zeros, words="awq", gate=gate, **options
    )


def _compressed_tensors(layer: Any, gate: str | None, **options: Any) -> linfuse.Weight:
    rows, groups = layer.weight_scale.shape[-2:]
    zeros = None
    if not layer.scheme.symmetric:  # a word has the zero points of neighbouring rows
        zeros = _unpacked(layer.weight_zero_point, groups, options["format"], "gptq").mT
        zeros = zeros[..., :rows, :]
    options |= {"words": "compressed-tensors", "k": inputs_of(layer), "gate": gate}
    return linfuse.pack_quantized(layer.weight_packed, layer.weight_scale, zeros, **options)


def _unpacked(packed: torch.Tensor, rows: int, format: str, words: str) -> torch.Tensor:
    """Zero points lie in words just as codes do."""
    ones = torch.ones(*packed.shape[:-2], rows, device=packed.device)
    return linfuse.pack_quantized(packed, ones, format=format, words=words).unpack()[0]


def _block_fp8(layer: Any, gate: str | None) -> linfuse.Weight:
    scales = layer.weight_scale_inv if hasattr(layer, "weight_scale_inv") else layer.weight_scale
    options: dict[str, Any] = {"format": "fp8", "group_size": _BLOCK, "activations": "fp8"}
    return linfuse.pack_quantized(layer.weight, scales.float(), gate=gate, **options)


def _w8a8(format: str) -> Format:
    def pack(layer: Any, gate: str | None) -> linfuse.Weight:
        scales = layer.weight_scale.data
        # One for each of q, k and v, or just one if they are stored as one.
        if scales.ndim < layer.weight.ndim:
            scales = scales.where(scales > torch.finfo(scales.dtype).min, scales.max())
            scales = _for_each_row(layer, scales, layer.weight)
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


def _for_each_row(layer: Any, scales: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    """From a scale for each of the layer's projections."""
    rows = torch.tensor(layer.output_partition_sizes, device=scales.device)
    return scales.reshape(*codes.shape[:-2], -1).repeat_interleave(rows, -1)


def _modelopt_nvfp4(layer: Any, group_size: int) -> Format | str:
    if group_size != _NVFP4_GROUP:
        return f"NVFP4 in groups of {group_size}"
    return _four_bit_floats(layer, "nvfp4", group_size, global_scale="weight_scale_2")


def _four_bit_floats(layer: Any, format: str, group_size: int, **tensors: str) -> Format | str:
    """`tensors` names the layer's global scale. Inputs stay in 16 bits, so theirs go unused."""
    if inputs_of(layer) % group_size:
        return f"groups of {group_size} in rows of {inputs_of(layer)}"

    def pack(layer: Any, gate: str | None) -> linfuse.Weight:
        codes = layer.weight_packed if hasattr(layer, "weight_packed") else layer.weight
        options: dict[str, Any] = {"format": format, "words": "low-first", "gate": gate}
        for option, name in tensors.items():
            options[option] = _for_each_row(layer, getattr(layer, name).data, codes)
        return linfuse.pack_quantized(codes.data, layer.weight_scale.data, **options)

    return Format(format, pack)
