"""`--quantization linfuse`, which rounds a 16-bit checkpoint to int8 a layer at a time."""

from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing

from linfuse.integrations.vllm._targets import is_target


class RoundingMethod(UnquantizedLinearMethod):  # type: ignore[misc]
    """The weight takes memory only while it loads. FusedMethod does the rest."""

    uses_meta_device = True

    def create_weights(self, layer: torch.nn.Module, *arguments: Any, **options: Any) -> None:
        with torch.device("meta"):
            super().create_weights(layer, *arguments, **options)
        initialize_online_processing(layer)


class RoundingConfig(QuantizationConfig):  # type: ignore[misc]
    @classmethod
    def get_name(cls) -> str:
        return "linfuse"

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "RoundingConfig":
        return cls()

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if not isinstance(layer, LinearBase):
            return None
        return RoundingMethod() if is_target(layer) else UnquantizedLinearMethod()
