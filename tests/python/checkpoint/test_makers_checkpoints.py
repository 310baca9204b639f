"""Checkpoints written by compressed-tensors, GPTQModel and AutoAWQ, with adapters on top.

The last two are large, and are not among the development requirements.
"""

import json
from functools import partial

import pytest
import torch
from makers import STATIC_INPUT_RANGE, dense_model, write_awq, write_compressed_tensors, write_gptq
from real_model import mixed_batch
from stored_checkpoints import assert_weights_equal, calls_in_a_block, quantised_layers
from tiny_models import MIXED, Checkpoint, assert_logits_close, random_tokens

INT4, INT8, FP8 = {"num_bits": 4}, {"num_bits": 8}, {"num_bits": 8, "type": "float"}
CHANNEL, TENSOR = {"strategy": "channel"}, {"strategy": "tensor"}
BLOCKS = {"strategy": "block", "block_structure": [128, 128]}
PER_TOKEN = {"strategy": "token", "dynamic": True}
ZEROS = {"symmetric": False}


def scheme(weights, inputs=None, targets=("Linear",)):
    return {"targets": list(targets), "weights": weights, "input_activations": inputs}


def compressed(*schemes, **options):
    groups = {f"group_{index}": each for index, each in enumerate(schemes)}
    return partial(write_compressed_tensors, groups=groups, **options)


def peft_with(base, weights, device):
    peft = base.peft(device)
    for name, weight in weights.items():
        module = peft.base_model.model.get_submodule(name)
        getattr(module, "base_layer", module).weight.copy_(weight)
    return peft


def layout_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]["format"]


@pytest.mark.parametrize(
    ("layout", "weights"),
    [
        ("pack-quantized", INT4 | {"group_size": 32}),
        ("pack-quantized", INT4 | CHANNEL | ZEROS),
        ("pack-quantized", INT8 | {"group_size": 32} | ZEROS),
        ("pack-quantized", INT8 | TENSOR | ZEROS),
        ("naive-quantized", INT4 | {"group_size": 32} | ZEROS),
        ("naive-quantized", FP8 | TENSOR),
        ("naive-quantized", FP8 | {"group_size": 32}),
        ("int-quantized", INT8 | CHANNEL),
        ("float-quantized", FP8 | BLOCKS),
    ],
    ids=str,
)
def test_compressed_tensors_layouts(grouped, tmp_path, layout, weights, device):
    write = compressed(scheme(weights), layout=layout, dtype=torch.float32)
    expected = write(grouped.folder, tmp_path)
    assert layout_of(tmp_path) == layout
    model = Checkpoint(tmp_path, grouped.adapters).load(device=device)
    assert_weights_equal(model, expected)
    batch = {"input_ids": random_tokens(device=device), "adapter_names": MIXED}
    assert_logits_close(model(**batch).logits, peft_with(grouped, expected, device)(**batch).logits)


def test_a_name_beats_a_pattern_which_beats_a_class(grouped, tmp_path):
    expected = compressed(
        scheme(FP8 | CHANNEL, targets=["model.layers.0.self_attn.v_proj"]),
        scheme(INT4 | {"group_size": 32}),
        scheme(INT8 | CHANNEL, targets=["re:.*self_attn"]),
    )(grouped.folder, tmp_path)
    assert layout_of(tmp_path) == "mixed-precision"
    model = Checkpoint(tmp_path, {}).load()
    assert_weights_equal(model, expected)
    assert "v_proj" in calls_in_a_block(model, 0) - calls_in_a_block(model, 1)


@pytest.mark.parametrize("inputs", [PER_TOKEN, TENSOR], ids=["dynamic", "static"])
@pytest.mark.parametrize(
    ("numbers", "format", "top"), [(INT8, "int8", 127.5), (FP8, "fp8", 448)], ids=["int8", "fp8"]
)
def test_compressed_tensors_w8a8(grouped, tmp_path, numbers, format, top, inputs, device):
    write = compressed(scheme(numbers | CHANNEL, numbers | inputs), dtype=torch.float32)
    expected = write(grouped.folder, tmp_path)
    model = Checkpoint(tmp_path, {}).load(device=device)
    assert_weights_equal(model, expected)
    scale = None if inputs is PER_TOKEN else pytest.approx(STATIC_INPUT_RANGE / top)
    for layer in quantised_layers(model):
        assert (layer.weight.activations, layer.weight.activation_scale) == (format, scale)

    # The two round activations differently, so only the sizes of their errors can agree.
    tokens = random_tokens()
    unrounded = peft_with(grouped, expected, "cpu")(tokens, adapter_names=["__base__"] * 4).logits
    ours = (model(tokens.to(device)).logits.cpu() - unrounded).norm()
    theirs = (dense_model(tmp_path, torch.float32)(tokens).logits - unrounded).norm()
    assert 0.8 < ours / theirs < 1.25


REAL = {
    "pack-quantized": compressed(scheme(INT4 | {"group_size": 64} | ZEROS)),
    "int-quantized": compressed(scheme(INT8 | CHANNEL), layout="int-quantized"),
    "float-quantized": compressed(scheme(FP8 | BLOCKS)),
    "naive-quantized": compressed(scheme(FP8 | TENSOR)),
    "gptq-4-v1": partial(write_gptq, bits=4, group_size=128, sym=False, desc_act=True),
    "gptq-8-v2": partial(write_gptq, bits=8, group_size=32, desc_act=False, format="gptq_v2"),
    "awq": partial(write_awq, group_size=64),
}


@pytest.mark.parametrize("name", REAL)
def test_the_real_model(real, tmp_path, name, device):
    expected = REAL[name](real.folder, tmp_path)
    model = Checkpoint(tmp_path, real.adapters).load(device=device)
    assert_weights_equal(model, expected)
    batch = mixed_batch(real, device)
    unpadded = batch["attention_mask"].bool()
    ours, theirs = (m(**batch).logits[unpadded] for m in (model, peft_with(real, expected, device)))
    print(
        f"{name}: logits differ by {(ours - theirs).abs().max() / theirs.abs().max():.1e} of scale"
    )
    assert_logits_close(ours, theirs)
