"""Quantised checkpoints of random codes, laid out one value at a time from each format's rules."""

import json
import re
from dataclasses import dataclass

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tiny_models import (
    FAMILIES,
    MIXED,
    Checkpoint,
    assert_logits_close,
    random_tokens,
    save_adapter,
    save_model,
)

import linfuse

# Neither is a multiple of 128, and the second leaves a short last group of 64.
WIDTHS = {"hidden_size": 192, "intermediate_size": 160}
Q, K, V = (f"model.layers.0.self_attn.{letter}_proj" for letter in "qkv")
UP = "model.layers.1.mlp.up_proj"
_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


@dataclass
class Codes:
    codes: torch.Tensor  # [N, K]
    scales: torch.Tensor  # [row blocks, groups]
    zeros: torch.Tensor
    rows: int
    g_idx: torch.Tensor

    def weight(self):
        def spread(values):
            return values.float()[torch.arange(len(self.codes)) // self.rows][:, self.g_idx]

        return (self.codes.float() - spread(self.zeros)) * spread(self.scales)


def random_codes(n, k, format, *, rows=1, group=None, zeros=False, shuffle=False, dtype=torch.half):
    """`rows` and `group` say how many outputs and inputs share a scale; None is all."""
    rows, group = rows or n, group or k
    tiles = (-(-n // rows), -(-k // group))
    limit = {"int4": 8, "int8": 128, "fp8": 448}[format]
    codes = torch.randint(-limit, limit, (n, k))
    g_idx = torch.arange(k) // group
    return Codes(
        codes.to(torch.float8_e4m3fn if format == "fp8" else torch.int8),
        ((torch.rand(tiles) + 0.5) * 0.1 / limit).to(dtype),
        torch.randint(-limit, limit, tiles) if zeros else torch.zeros(tiles, dtype=torch.int64),
        rows,
        g_idx[torch.randperm(k)] if shuffle else g_idx,
    )


def words(values, bits, order=None):
    """Packs each row, stored plus 2^(bits - 1), with the first value in the lowest bits."""
    per_word = 32 // bits
    unsigned = (values.numpy().astype(np.int64) + 2 ** (bits - 1)).astype(np.uint32)
    packed = np.zeros((len(values), -(-values.shape[1] // per_word)), np.uint32)
    for column in range(values.shape[1]):
        word, place = divmod(column, per_word)
        packed[:, word] |= unsigned[:, column] << bits * (order.index(place) if order else place)
    return torch.from_numpy(packed.view(np.int32))


def gptq_tensors(layer, bits, version=1):
    qzeros = words(layer.zeros.T, bits)
    return {
        "qweight": words(layer.codes, bits).T,
        "qzeros": qzeros - {4: 0x11111111, 8: 0x01010101}[bits] * (version == 1),
        "scales": layer.scales.T,
        "g_idx": layer.g_idx.int(),
    }


def awq_tensors(layer):
    return {
        "qweight": words(layer.codes.T, 4, _AWQ_ORDER),
        "qzeros": words(layer.zeros.T, 4, _AWQ_ORDER),
        "scales": layer.scales.T,
    }


def packed_tensors(layer, bits):
    tensors = {
        "weight_packed": words(layer.codes, bits),
        "weight_scale": layer.scales,
        "weight_shape": torch.tensor(layer.codes.shape),
    }
    if layer.zeros.any():
        tensors["weight_zero_point"] = words(layer.zeros.T, bits).T
    return tensors


def gptq(bits=4, group=64, version=1, **options):
    """Like the three below, it gives a config and a function from a shape to codes and tensors."""

    def make(n, k):
        layer = random_codes(n, k, f"int{bits}", group=group, **options)
        return layer, gptq_tensors(layer, bits, version)

    config = {"quant_method": "gptq", "bits": bits, "group_size": group or -1}
    config |= {"sym": not options.get("zeros"), "desc_act": bool(options.get("shuffle"))}
    return config | ({"checkpoint_format": "gptq_v2"} if version == 2 else {}), make


def awq(group=32):
    def make(n, k):
        layer = random_codes(n, k, "int4", group=group, zeros=True)
        return layer, awq_tensors(layer)

    return {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM"}, make


def fp8(block=None):
    def make(n, k):
        layer = random_codes(n, k, "fp8", rows=block, group=block, dtype=torch.float32)
        scale = (
            {"weight_scale_inv": layer.scales} if block else {"weight_scale": layer.scales[0, 0]}
        )
        return layer, {"weight": layer.codes, **scale}

    sizes = {"weight_block_size": [block, block]} if block else {}
    return {"quant_method": "fp8", "activation_scheme": "dynamic", **sizes}, make


def compressed(bits=4, group=64, zeros=False, shuffle=False, inputs=None):
    def make(n, k):
        options = {"zeros": zeros, "shuffle": shuffle, "dtype": torch.bfloat16}
        layer = random_codes(n, k, f"int{bits}", group=group, **options)
        order = {"weight_g_idx": layer.g_idx.int()} if shuffle else {}
        return layer, packed_tensors(layer, bits) | order

    weights = {"num_bits": bits, "symmetric": not zeros, "group_size": group or -1}
    weights["actorder"] = "group" if shuffle else None
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return config | {"config_groups": {"group_0": scheme}, "ignore": ["lm_head"]}, make


def save(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


class Stored:
    """A quantised checkpoint in memory, for a test to edit, and the weights that it stands for."""

    def __init__(self, base, root, method, layers=r".*_proj"):
        settings, make = method
        self.root, self.adapters = root, base.adapters
        self.dense_config = json.loads((base.folder / "config.json").read_text())
        self.dense = load_file(base.folder / "model.safetensors")
        self.settings = json.loads(json.dumps(settings))
        self.config = {**self.dense_config, "quantization_config": self.settings}
        self.tensors, self.codes = dict(self.dense), {}
        for key in list(self.dense):
            if re.fullmatch(rf"({layers})\.weight", key):
                self.put(key.removesuffix(".weight"), make)

    def put(self, name, make):
        is_conv1d = self.config["model_type"] == "gpt2"
        shape = self.dense[f"{name}.weight"].shape
        self.codes[name], tensors = make(*(shape[::-1] if is_conv1d else shape))
        weight = self.codes[name].weight()
        self._replace(name, tensors)
        self.dense[f"{name}.weight"] = weight.T if is_conv1d else weight

    def leave_dense(self, name):
        self._replace(name, {"weight": self.dense[f"{name}.weight"]})
        del self.codes[name]

    def save(self):
        return save(self.root / "quantised", self.config, self.tensors)

    def load(self, **options):
        return Checkpoint(self.save(), self.adapters).load(**options)

    def assert_logits_match(self, model, fraction=1e-4):
        folder = save(self.root / "dequantised", self.dense_config, self.dense)
        peft = Checkpoint(folder, self.adapters).peft(model.device)
        batch = {"input_ids": random_tokens(device=model.device), "adapter_names": MIXED}
        assert_logits_close(model(**batch).logits, peft(**batch).logits, fraction)

    def assert_weights_match(self, model):
        assert_weights_equal(model, {name: codes.weight() for name, codes in self.codes.items()})

    def _replace(self, name, tensors):
        for key in [k for k in self.tensors if k.startswith(f"{name}.") and k != f"{name}.bias"]:
            del self.tensors[key]
        self.tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in tensors.items()}


def quantised_layers(model):
    return [m for m in model.modules() if isinstance(getattr(m, "weight", None), linfuse.Weight)]


def dequantised_weights(model):
    """By the names of the original model's layers."""
    return {
        name: rows
        for layer in quantised_layers(model)
        for name, rows in zip(
            layer.sources,
            layer.weight.dequantize(torch.float32).cpu().split(list(layer.pool.widths)),
            strict=True,
        )
    }


def assert_weights_equal(model, expected):
    actual = dequantised_weights(model)
    assert expected
    assert actual.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(actual[name], expected[name])] == []


def calls_in_a_block(model, index=0):
    modules = model.model.layers[index].named_modules()
    return {name.split(".")[-1] for name, m in modules if isinstance(m, linfuse.nn.Linear)}


def wide_model(root, family, **fields):
    """A dense model that is wide enough for several groups, with the adapters that MIXED names."""
    folder = save_model(root / "base", family, **{**WIDTHS, "initializer_range": 0.05, **fields})
    narrow = {"r": 3, "target_modules": FAMILIES[family][1]}
    adapters = {
        "narrow": save_adapter(folder, root / "narrow", **narrow),
        "wide": save_adapter(folder, root / "wide", r=8, target_modules="all-linear"),
    }
    return Checkpoint(folder, adapters)
