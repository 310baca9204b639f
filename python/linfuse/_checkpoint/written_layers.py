"""How each format is stored: NF4 as bitsandbytes does, and the others as compressed-tensors."""

from __future__ import annotations

import json
from typing import Any

import torch

from linfuse._checkpoint.bit_fields import pack_nibbles, pack_words
from linfuse._checkpoint.bitsandbytes import STATE, nf4_values
from linfuse._checkpoint.four_bit_floats import E2M1_FORMATS
from linfuse._checkpoint.stored_layers import PackScheme
from linfuse._formats import FORMATS
from linfuse.weight import Weight

# Bits and a type don't say what a code means, so a format that is not listed is refused.
_CODE_TYPES = {"int8": "int", "int4": "int", **dict.fromkeys(["fp8", *E2M1_FORMATS], "float")}
_NF4_BLOCKS = [2**power for power in range(5, 13)]

_Tensors = dict[str, torch.Tensor]


def check_writable(scheme: PackScheme) -> None:
    if scheme.format not in (known := [*_CODE_TYPES, "nf4"]):
        raise ValueError(
            f"quantize: {scheme.format} can't be written as compressed-tensors, expected one of "
            f"{', '.join(known)}; quantise while loading, with load_model's "
            f"weights={scheme.format!r}"
        )
    if scheme.format == "nf4" and scheme.group_size not in _NF4_BLOCKS:
        raise ValueError(
            f"quantize: the group size is {scheme.group_size}, but bitsandbytes takes only a power "
            f"of two from {_NF4_BLOCKS[0]} to {_NF4_BLOCKS[-1]}"
        )


def method_of(scheme: PackScheme) -> str:
    return "bitsandbytes" if scheme.format == "nf4" else "compressed-tensors"


def is_packed(scheme: PackScheme) -> bool:
    """Whether a layer then has no tensor named weight."""
    return scheme.format != "nf4" and _layout(scheme).endswith("pack-quantized")


def config_for(scheme: PackScheme, ignored: list[str], dtype: torch.dtype) -> dict[str, Any]:
    if scheme.format == "nf4":
        return {
            "quant_method": "bitsandbytes",
            "load_in_4bit": True,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_compute_dtype": _name_of(dtype),
            "llm_int8_skip_modules": ignored,
        }
    numbers = {"num_bits": FORMATS[scheme.format].bits, "type": _CODE_TYPES[scheme.format]}
    weights = {
        **numbers,
        "symmetric": not scheme.zero_point,
        "strategy": "group" if scheme.group_size else "channel",
        "group_size": scheme.group_size,
        "dynamic": False,
    }
    if scheme.format == "mxfp4":
        weights |= {"scale_dtype": str(torch.uint8)}
    elif scheme.format == "nvfp4":
        weights |= {"scale_dtype": str(torch.float8_e4m3fn), "strategy": "tensor_group"}
    inputs = {**numbers, "symmetric": True, "strategy": "token", "dynamic": True}
    if scheme.group_size:
        inputs |= {"strategy": "group", "group_size": scheme.group_size}
    group = {
        "targets": ["Linear"],
        "format": _layout(scheme),
        "weights": weights,
        "input_activations": inputs if scheme.activations else None,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": _layout(scheme),
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ignored,
    }


def tensors_of(weight: Weight, scheme: PackScheme, widths: list[int]) -> list[_Tensors]:
    """By suffix, for each of the layers whose rows it stacks."""
    codes, scales, zeros = weight.unpack()
    ends = torch.tensor(widths, device="cpu").cumsum(0).tolist()
    layers = []
    for rows in map(slice, [0, *ends], ends):
        if scheme.format == "nf4":
            layers.append(_as_nf4(codes[rows], scales[rows], weight))
        elif scheme.format in E2M1_FORMATS:
            layers.append(_as_e2m1(codes[rows], scales[rows], weight))
        elif is_packed(scheme):
            own_zeros = None if zeros is None else zeros[rows]
            layers.append(_as_words(codes[rows], scales[rows], own_zeros, weight))
        else:
            layers.append({"weight": codes[rows], "weight_scale": scales[rows]})
    return layers


def gpt_oss_tensors(weight: Weight) -> _Tensors:
    """Of MXFP4 experts, by what follows the parameter's name."""
    codes, scales, _ = weight.unpack()
    blocks = pack_nibbles(codes.flatten(0, 1)).view(*scales.shape, -1)
    return {"_blocks": blocks, "_scales": _exponents(scales)}


def _layout(scheme: PackScheme) -> str:
    if scheme.format in E2M1_FORMATS:
        return f"{scheme.format}-pack-quantized"
    if _CODE_TYPES[scheme.format] == "float":
        return "float-quantized" if scheme.activations else "naive-quantized"
    return "int-quantized" if scheme.activations else "pack-quantized"


def _as_words(
    codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None, weight: Weight
) -> _Tensors:
    bits = FORMATS[weight.format].bits
    parts = {
        "weight_packed": pack_words(codes, bits),
        "weight_scale": scales,
        "weight_shape": torch.tensor(codes.shape, device="cpu"),
    }
    if zeros is not None:
        parts["weight_zero_point"] = pack_words(zeros.T.to(torch.int8), bits).T
    return parts


def _as_e2m1(codes: torch.Tensor, scales: torch.Tensor, weight: Weight) -> _Tensors:
    if (divisors := weight.global_divisor) is None:
        return {"weight_packed": pack_nibbles(codes), "weight_scale": _exponents(scales)}
    return {
        "weight_packed": pack_nibbles(codes),
        "weight_scale": scales.to(torch.float8_e4m3fn),
        "weight_global_scale": divisors[:1].clone(),  # `pack` gives a matrix one
    }


def _as_nf4(codes: torch.Tensor, scales: torch.Tensor, weight: Weight) -> _Tensors:
    state = {
        "quant_type": "nf4",
        "blocksize": weight.group_size,
        "dtype": _name_of(weight.dtype),
        "shape": list(codes.shape),
    }
    return {
        "weight": pack_nibbles(codes, high_first=True).view(-1, 1),
        "weight.absmax": scales.float().flatten(),
        "weight.quant_map": nf4_values().clone(),
        STATE: torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8, device="cpu"),
    }


def _exponents(scales: torch.Tensor) -> torch.Tensor:
    """Of powers of two in fp32, whose bias is that of MXFP4's."""
    return (scales.view(torch.int32) >> 23).to(torch.uint8)


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
