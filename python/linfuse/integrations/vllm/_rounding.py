"""`--quantization linfuse`, which rounds a 16-bit checkpoint to int8 a layer at a time."""

from contextlib import nullcontext
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing

from linfuse.integrations.vllm._targets import is_gpt_oss, is_target


class RoundingMethod(UnquantizedLinearMethod):  # type: ignore[misc]
    """The weight takes memory only while it loads. FusedMethod does the rest."""

    uses_meta_device = True

    def create_weights(self, layer: torch.nn.Module, *arguments: Any, **options: Any) -> None:
        with torch.device("meta"):
            super().create_weights(layer, *arguments, **options)
        initialize_online_processing(layer)


class RoundingExpertsMethod(UnquantizedFusedMoEMethod):  # type: ignore[misc]
    """Likewise. If linfuse doesn't take the layer, it stays in 16 bits."""

    def create_weights(self, layer: Any, *arguments: Any, **options: Any) -> None:
        # GPT-OSS copies straight into its parameters, so they must exist.
        self.uses_meta_device = not is_gpt_oss(layer)
        with torch.device("meta") if self.uses_meta_device else nullcontext():
            super().create_weights(layer, *arguments, **options)
        if self.uses_meta_device:
            initialize_online_processing(layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        """vLLM calls it after the layer and after the model, and its kernels reorder in place."""
        if not hasattr(layer.w13_weight, "linfuse_is_processed"):
            super().process_weights_after_loading(layer)
            layer.w13_weight.linfuse_is_processed = True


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
        if isinstance(layer, RoutedExperts):
            return RoundingExpertsMethod(layer.moe_config)
        if not isinstance(layer, LinearBase):
            return None
        return RoundingMethod() if is_target(layer) else UnquantizedLinearMethod()
