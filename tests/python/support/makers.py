"""Checkpoints written by each format's own library, and the weights that it reads back.

Scales come from each row's or group's range, without the calibration of the real recipes.
"""

import copy
import json
from types import SimpleNamespace

import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from stored_checkpoints import save
from transformers import AutoModelForCausalLM

STATIC_INPUT_RANGE = 8.0


def dense_model(source, dtype):
    return AutoModelForCausalLM.from_pretrained(source, dtype=dtype).requires_grad_(False)


def projections(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def tile_ranges(weight, rows, columns):
    """The lowest and highest value in each tile. Those at the edges may be partial."""

    def highest(values):
        return torch.nn.functional.max_pool2d(values[None], (rows, columns), ceil_mode=True)[0]

    return -highest(-weight), highest(weight)


def write_compressed_tensors(source, folder, groups, layout=None, dtype=torch.bfloat16):
    model = dense_model(source, dtype)
    config = QuantizationConfig(config_groups=copy.deepcopy(groups), ignore=["lm_head"])
    apply_quantization_config(model, config)
    for module in projections(model).values():
        scheme = module.quantization_scheme
        weights, inputs = scheme.weights, scheme.input_activations
        n, k = module.weight.shape
        tiles = {"tensor": (n, k), "channel": (1, k), "group": (1, weights.group_size)}
        tile = weights.block_structure or tiles[weights.strategy]
        _set_scales(module, "weight", tile_ranges(module.weight, *tile), weights)
        if inputs and not inputs.dynamic:
            limit = torch.tensor([STATIC_INPUT_RANGE], dtype=dtype)
            _set_scales(module, "input", (-limit, limit), inputs)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=layout)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)

    theirs = dense_model(folder, torch.float32)
    theirs.hf_quantizer.compressor.decompress_model(theirs)
    return {name: module.weight.detach() for name, module in projections(theirs).items()}


def _set_scales(module, kind, limits, arguments):
    parts = zip(("scale", "zero_point"), calculate_qparams(*limits, arguments), strict=True)
    for name, values in parts:
        parameter = getattr(module, f"{kind}_{name}")
        parameter.data = values.to(parameter.dtype).view_as(parameter)


def _write_layers(source, folder, settings, pack_layer):
    model = dense_model(source, torch.float16)
    tensors, weights = dict(model.named_parameters()), {}
    for name, module in projections(model).items():
        stored, weights[name] = pack_layer(module)
        del tensors[f"{name}.weight"]
        tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in stored.items()}
    config = json.loads(model.config.to_json_string()) | {"quantization_config": settings}
    save(folder, config, tensors)
    return weights


def write_gptq(source, folder, **options):
    pytest.importorskip("gptqmodel")
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization.quantizer import Quantizer
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    config = QuantizeConfig(**options, offload_to_disk=False)
    quantizer = Quantizer(config)
    quantizer.configure(perchannel=True)

    def pack_layer(module):
        n, k = module.weight.shape
        order = torch.randperm(k) if config.desc_act else torch.arange(k)
        found = []
        for columns in order.split(config.group_size):
            quantizer.find_params(module.weight[:, columns].float(), weight=True)
            found.append((quantizer.scale, quantizer.zero))
        scales, zeros = (torch.cat(parts, dim=1) for parts in zip(*found, strict=True))
        packed = TorchLinear(config.bits, config.group_size, config.sym, config.desc_act, k, n)
        packed.pack_original(module, scales, zeros, (order.argsort() // config.group_size).int())
        # With fp32 scales it multiplies without rounding.
        weight = copy.deepcopy(packed).float().dequantize_weight().T
        if config.format == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, config)
        return packed.state_dict(), weight

    return _write_layers(source, folder, config.to_dict(), pack_layer)


def write_awq(source, folder, group_size):
    pytest.importorskip("awq")
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    options = SimpleNamespace(w_bit=4, group_size=group_size, zero_point=True)

    def pack_layer(module):
        module.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(
            options, module.weight
        )
        packed = WQLinear_GEMM.from_linear(module, 4, group_size, False, scales.T, zeros.T)
        weight = dequantize_gemm(
            packed.qweight, packed.qzeros, packed.scales.float(), 4, group_size
        )
        return packed.state_dict(), weight.T

    settings = AwqConfig(q_group_size=group_size).to_transformers_dict()
    return _write_layers(source, folder, settings, pack_layer)
