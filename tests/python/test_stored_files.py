"""What a release stored opens whole. stored/write.py made each folder, with that release."""

import pickle
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import linfuse

STORED = Path(__file__).with_name("stored")

pytestmark = pytest.mark.parametrize("folder", [STORED / "version_1"], ids=lambda path: path.name)


@pytest.fixture
def expected(folder):
    return torch.load(folder / "expected.pt")


def assert_same_layer(layer, name, expected):
    weight = layer.weight
    quantized = isinstance(weight, linfuse.Weight)
    matrix = weight.dequantize(torch.float32) if quantized else weight.float()
    assert torch.equal(matrix.cpu(), expected["matrices"][name])
    y = layer(expected["x"].to(weight.device, weight.dtype))
    # Devices add in different orders, and tensor cores round scaled weights or cut fp8's sums.
    scale = expected["outputs"][name].abs().max().item()
    exact = weight.device.type == "cpu" and weight.dtype == torch.float32
    torch.testing.assert_close(
        y.cpu(), expected["outputs"][name], rtol=0, atol=(1e-5 if exact else 1e-2) * scale
    )


def test_pickled_weights(folder, expected):
    weights = pickle.loads((folder / "weights.pickle").read_bytes())
    # Version 1 could load its fp8 weights only through torch.save, as in the next test.
    assert weights.keys() | {"fp8"} == expected["described"].keys()
    for name, weight in weights.items():
        assert repr(weight) == expected["described"][name]
        assert torch.equal(weight.dequantize(torch.float32), expected["matrices"][name])


def test_pickled_layers(folder, expected, device):
    layers = torch.load(folder / "layers.pt", map_location=device, weights_only=False)
    assert layers.keys() == expected["outputs"].keys()
    for name, layer in layers.items():
        assert layer.weight.device.type == device
        assert_same_layer(layer, name, expected)


def test_state_dicts_of_layers(folder, expected):
    layers = torch.load(folder / "layers.pt", weights_only=False)
    for name, state in torch.load(folder / "states.pt").items():
        layer = layers[name]
        blanked = ("weight", "weight_codes", "bias")
        blank = {key: torch.zeros_like(state[key]) for key in blanked if key in state}
        layer.load_state_dict(state | blank)
        assert not layer(expected["x"].to(layer.weight.dtype)).equal(expected["outputs"][name])
        layer.load_state_dict(state)
        assert_same_layer(layer, name, expected)


@pytest.mark.parametrize("name", ["int4", "int8", "fp8"])
def test_quantized_folders(folder, expected, name):
    model = linfuse.load_model(folder / name, dtype=torch.float32)
    torch.testing.assert_close(model(expected["tokens"]).logits, expected["logits"][name])


def test_the_state_dict_of_a_model(folder, expected):
    model = linfuse.load_model(folder / "int4", dtype=torch.float32)
    state = torch.load(folder / "int4_state.pt")
    model.load_state_dict({key: torch.ones_like(tensor) for key, tensor in state.items()})
    model.load_state_dict(state)
    torch.testing.assert_close(model(expected["tokens"]).logits, expected["logits"]["int4"])


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "hunyuan_v1_moe", "mamba", "qwen2_moe"])
def test_the_state_dict_of_a_family_whose_layers_have_changed(folder, family):
    fields, state, tokens, logits = torch.load(folder / "families.pt")[family]
    other = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **fields))
    model = linfuse.load_model(other, "int8", device="cpu")
    model.load_state_dict(state)
    torch.testing.assert_close(model(tokens).logits, logits)
