"""Random MXFP4 and NVFP4 layers as their checkpoints hold them, for `Stored`."""

from dataclasses import dataclass

import torch

_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@dataclass
class Floats:
    codes: torch.Tensor  # [..., K]
    scales: torch.Tensor  # [..., groups]

    def weight(self):
        values = _MAGNITUDES[self.codes % 8] * (1 - 2 * (self.codes // 8))
        return (values.unflatten(-1, (self.scales.shape[-1], -1)) * self.scales[..., None]).flatten(
            -2
        )

    def octets(self):
        return (self.codes[..., ::2] + 16 * self.codes[..., 1::2]).to(torch.uint8)


def random_mxfp4(*shape):
    """Also gives the stored exponents."""
    exponents = torch.randint(-7, -4, (*shape[:-1], shape[-1] // 32))
    return Floats(torch.randint(16, shape), 2.0**exponents), (exponents + 127).to(torch.uint8)


def random_nvfp4(n, k):
    """Also gives the stored scales, and the global one, in which no two projections agree."""
    scales = (64 + 128 * torch.rand(n, k // 16)).to(torch.float8_e4m3fn)
    whole = (0.5 + torch.rand(())) * 1.5e-4
    return Floats(torch.randint(16, (n, k)), scales.float() * whole), scales, whole


def _compressed_tensors(format, has_inputs, **fields):
    weights = {"num_bits": 4, "type": "float", "symmetric": True, **fields}
    dynamic = "local" if format == "nvfp4" else True
    inputs = weights | {"dynamic": dynamic} if has_inputs else None
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    config = {"quant_method": "compressed-tensors", "format": f"{format}-pack-quantized"}
    return config | {"config_groups": {"group_0": scheme}, "ignore": ["lm_head"]}


def mxfp4(has_inputs=False):
    def make(n, k):
        layer, exponents = random_mxfp4(n, k)
        return layer, {"weight_packed": layer.octets(), "weight_scale": exponents}

    fields = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
    return _compressed_tensors("mxfp4", has_inputs, **fields), make


def nvfp4():
    def make(n, k):
        layer, scales, whole = random_nvfp4(n, k)
        tensors = {"weight_packed": layer.octets(), "weight_scale": scales}
        return layer, tensors | {"weight_global_scale": 1 / whole[None]}

    return _compressed_tensors("nvfp4", False, strategy="tensor_group", group_size=16), make


def modelopt_nvfp4():
    def make(n, k):
        layer, scales, whole = random_nvfp4(n, k)
        tensors = {"weight": layer.octets(), "weight_scale": scales, "weight_scale_2": whole}
        return layer, tensors | {"input_scale": torch.tensor(0.01)}

    config = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
    return config | {"ignore": ["lm_head"]}, make
