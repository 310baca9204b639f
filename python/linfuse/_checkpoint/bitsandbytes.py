"""bitsandbytes' NF4, whose blocks run through the flattened matrix."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable

import torch

from linfuse._checkpoint import inert_fields
from linfuse._checkpoint.bit_fields import copy_nibbles
from linfuse._checkpoint.settings import GROUP_STEP, OTHER_FORMAT_REMEDY, Settings
from linfuse._checkpoint.stored_layers import LayerTensors, PackScheme, QuantizedLayer
from linfuse._native import FLOAT_DTYPES
from linfuse.weight import pack_quantized

STATE = "weight.quant_state.bitsandbytes__nf4"
_LONGEST_STATE = 4096
_STORAGE_TYPES = (torch.uint8, torch.int8, *FLOAT_DTYPES)


class BitsAndBytes:
    def __init__(self, settings: Settings) -> None:
        for key in "load_in_8bit", "_load_in_8bit":
            settings.choice(key, [False], False, OTHER_FORMAT_REMEDY)
        settings.choice("bnb_4bit_quant_type", ["nf4"], "fp4", OTHER_FORMAT_REMEDY)
        settings.refuse_unknown("quant_method", "bnb_4bit_quant_type", *inert_fields.BITSANDBYTES)

    def read_layer(self, layer: LayerTensors) -> QuantizedLayer:
        n, k, state = layer.n, layer.k, _take_state(layer)
        state.choice("quant_type", ["nf4"])
        state.choice("shape", [[n, k]])
        block = _positive(state, "blocksize")
        # A block that passes the end of a row is several groups with one scale.
        group = math.gcd(block, k)
        if group % GROUP_STEP:
            raise ValueError(
                f"{layer.names[0]} has {k} inputs in blocks of {block}, expected multiples of "
                f"{GROUP_STEP}; open the original model with weights='nf4'"
            )
        table = layer.take("weight.quant_map", [torch.float32], (16,))
        if not torch.equal(table.read(), nf4_values()):
            raise ValueError(f"{table.name} does not hold the values of NF4")
        read_blocks = _take_scales(layer, state, -(-n * k // block))
        width = layer.remaining["weight"].dtype.itemsize if "weight" in layer else 1
        packed = layer.take("weight", _STORAGE_TYPES, (n * k // 2 // width, 1))

        def copy_codes_to(out: torch.Tensor) -> None:
            for rows, pairs in packed.slabs():
                part = out.view(1, -1)[:, 2 * width * rows.start : 2 * width * rows.stop]
                copy_nibbles(pairs.view(torch.uint8).view(1, -1), part, high_first=True)

        def read_scales() -> torch.Tensor:
            return read_blocks()[torch.arange(0, n * k, group, device="cpu") // block].view(n, -1)

        return QuantizedLayer(PackScheme("nf4", group), (n, k), copy_codes_to, read_scales)


@functools.cache
def nf4_values() -> torch.Tensor:
    """What the library makes of each code."""
    codes = torch.arange(16, dtype=torch.int8, device="cpu")[None]
    one = torch.ones(1, 1, dtype=torch.float32, device="cpu")
    return pack_quantized(codes, one, format="nf4").dequantize()[0]


def _take_state(layer: LayerTensors) -> Settings:
    size = math.prod(layer.remaining[STATE].shape) if STATE in layer else 0
    tensor = layer.take(STATE, [torch.uint8], (min(size, _LONGEST_STATE),))
    try:
        fields = json.loads(tensor.read().numpy().tobytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{tensor.name} is not valid JSON: {error}") from error
    return Settings(fields, tensor.name)


def _take_scales(layer: LayerTensors, state: Settings, blocks: int) -> Callable[[], torch.Tensor]:
    if "nested_blocksize" not in state.fields:
        return layer.take("weight.absmax", [torch.float32], (blocks,)).read
    run, offset = _positive(state, "nested_blocksize"), state.fields.get("nested_offset")
    if not isinstance(offset, float):
        state.refuse("nested_offset", "a number")
    codes = layer.take("weight.absmax", [torch.uint8], (blocks,))
    table = layer.take("weight.nested_quant_map", [torch.float32], (256,))
    scales = layer.take("weight.nested_absmax", [torch.float32], (-(-blocks // run),))

    def read() -> torch.Tensor:
        runs = torch.arange(blocks, device="cpu") // run
        return table.read()[codes.read().long()] * scales.read()[runs] + offset

    return read


def _positive(state: Settings, key: str) -> int:
    size = state.fields.get(key)
    if type(size) is not int or not 0 < size < 2**31:
        state.refuse(key, "a positive integer")
    return size
