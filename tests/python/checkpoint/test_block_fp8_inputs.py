"""Block fp8 checkpoints quantise their inputs in groups of 128, as their makers do."""

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp
from makers import write_compressed_tensors
from stored_checkpoints import assert_weights_equal, fp8, quantised_layers
from tiny_models import Checkpoint
from torch.nn.functional import pad

import linfuse
from linfuse.distributed._shards import take_columns

FP8 = {"num_bits": 8, "type": "float"}
GROUPS = FP8 | {"strategy": "group", "group_size": 128, "dynamic": True}


def as_the_makers_round(x):
    """By compressed-tensors, which takes only whole groups."""
    whole, numbers = pad(x, (0, -x.shape[-1] % 128)), QuantizationArgs(**GROUPS)
    scale, zero = compute_dynamic_scales_and_zp(value=whole, args=numbers, module=None)
    return fake_quantize(whole, scale, zero, numbers)[..., : x.shape[-1]]


def assert_rounds_as_the_makers(model):
    assert {layer.weight.activations for layer in quantised_layers(model)} == {"fp8"}
    block = model.model.layers[0]
    for layer in block.self_attn.qkv_proj, block.mlp.down_proj:
        torch.manual_seed(0)
        x = torch.randn(1, 5, layer.in_features)
        x[..., 128:] *= 3
        weight = layer.weight.dequantize(torch.float32).cpu()
        actual = linfuse.linear(x.to(model.device), layer.weight).cpu()
        expected = as_the_makers_round(x) @ weight.T
        # Hopper's tensor cores keep about 14 bits of a group's sum.
        limit = (1e-5 if model.device.type == "cpu" else 2e-3) * expected.abs().max()
        assert (actual - expected).abs().max() <= limit
        assert (x @ weight.T - expected).abs().max() > 4 * limit


@pytest.mark.parametrize("config", [fp8(128)[0], {"quant_method": "fp8"}], ids=["128", "default"])
def test_transformers_blocks(stored, config, device):
    checkpoint = stored((config, fp8(128)[1]))
    model = checkpoint.load(device=device)
    checkpoint.assert_weights_match(model)
    assert_rounds_as_the_makers(model)


@pytest.mark.parametrize("size", [128, 64])
def test_compressed_tensors_blocks(grouped, tmp_path, size, device):
    weights = FP8 | {"strategy": "block", "block_structure": [128, 128]}
    inputs = GROUPS | {"group_size": size}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}}
    expected = write_compressed_tensors(grouped.folder, tmp_path, groups=groups)
    model = Checkpoint(tmp_path, grouped.adapters).load(device=device)
    assert_weights_equal(model, expected)
    if size == 128:
        assert_rounds_as_the_makers(model)
    else:
        assert {layer.weight.activations for layer in quantised_layers(model)} == {None}


def test_scales_that_are_powers_of_two_leave_inputs_unquantised(stored):
    checkpoint = stored(fp8(128))
    checkpoint.settings["scale_fmt"] = "ue8m0"
    checkpoint.assert_logits_match(checkpoint.load())


@pytest.mark.parametrize(("start", "activations"), [(128, "fp8"), (96, None), (100, None)])
def test_a_rank_quantises_inputs_only_if_its_groups_are_whole(start, activations):
    codes = torch.randn(8, 384).to(torch.float8_e4m3fn)
    options = {"format": "fp8", "group_size": 128, "activations": "fp8"}
    whole = linfuse.pack_quantized(codes, torch.rand(8, 3), **options, dtype=torch.float32)
    part = take_columns(whole, range(start, 384), whole.device)
    assert part.activations == activations
    assert torch.equal(part.dequantize(), whole.dequantize()[:, start:])
