"""What one of vLLM's expert layers computes on this rank, and whether `moe` computes the same."""

from typing import Any

from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4MoEMethod

from linfuse.integrations.vllm._formats import Format, format_of
from linfuse.integrations.vllm._targets import is_gpt_oss, is_plain_experts

_GPT_OSS_GATE = {"swiglu_limit": 7.0, "swiglu_alpha": 1.702, "swiglu_beta": 1.0}
_MX_BLOCK = 32


class Projection:
    """The w13 or w2 of all experts, with the names that a linear layer has for its tensors."""

    def __init__(self, layer: Any, prefix: str, inputs: int, widths: list[int]) -> None:
        self.layer, self.prefix = layer, prefix
        self.input_size, self.output_partition_sizes = inputs, widths
        self.quant_method = self.scheme = layer.quant_method

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, self.prefix + name)


def projections_of(layer: Any) -> tuple[Projection, Projection]:
    hidden, width = layer.moe_config.hidden_dim_unpadded, width_of(layer)
    return Projection(layer, "w13_", hidden, [width] * 2), Projection(layer, "w2_", width, [hidden])


def width_of(layer: Any) -> int:
    """This rank's share of an expert's hidden state. Ranks share GPT-OSS's MXFP4 by blocks."""
    width: int = layer.moe_config.intermediate_size // layer.moe_config.tp_size
    return width + -width % _MX_BLOCK * isinstance(layer.quant_method, GptOssMxfp4MoEMethod)


def gate_of(layer: Any) -> str:
    return "interleaved" if is_gpt_oss(layer) else "stacked"


def activation_of(layer: Any) -> dict[str, Any] | None:
    """As options of `moe`."""
    config, name = layer.moe_config, layer.activation.value
    if any(getattr(config, option) is not None for option in _GPT_OSS_GATE):
        return None
    if is_gpt_oss(layer):
        return {"activation": "silu", **_GPT_OSS_GATE} if name == "swigluoai" else None
    return {"activation": name} if name in ("silu", "gelu", "gelu_tanh") else None


def why_not_plain(layer: Any) -> str | None:
    config = layer.moe_config
    if not is_plain_experts(layer) or layer.expert_map_manager.num_fused_shared_experts:
        return "no plain routed experts"
    if activation_of(layer) is None:
        return f"a gate that linfuse lacks, {layer.activation.value}"
    if layer.apply_router_weight_on_input:
        return "routing weights on the inputs"
    # A rank then gets other ranks' tokens, whose adapters it doesn't know.
    if max(config.dp_size, config.pcp_size, config.sp_size) > 1:
        return "tokens that move between ranks"
    if config.moe_parallel_config.enable_eplb:
        return "experts that move between ranks"
    if config.is_lora_enabled and config.num_experts % config.ep_size:
        return "uneven shares of experts, whose adapters vLLM may mix up"
    return None


def format_of_experts(layer: Any) -> Format | str:
    method = layer.quant_method
    if getattr(method, "weight_scale_refine", None) or layer.moe_config.tp_shard_with_padding:
        return "fp8 blocks that span two ranks or projections"
    # vLLM's other loaders for GPT-OSS don't all interleave the gate.
    is_known = isinstance(method, UnquantizedFusedMoEMethod | GptOssMxfp4MoEMethod)
    if is_gpt_oss(layer) and not is_known:
        return f"GPT-OSS in {type(method).__name__}"
    up, down = map(format_of, projections_of(layer))
    if isinstance(up, str) or isinstance(down, str):
        return up if isinstance(up, str) else down
    return "padded weights" if _is_padded(layer) and up.name != "mxfp4" else up


def remove_padding(layer: Any) -> None:
    """vLLM makes room for the tiles of its own MXFP4 kernels."""
    if not _is_padded(layer):
        return
    config, width = layer.moe_config, width_of(layer)
    hidden, padded_width = config.hidden_dim_unpadded, config.intermediate_size_per_partition
    for name, parameter in layer.named_parameters(recurse=False):
        values = parameter.data
        if name.startswith("w2_"):
            values, inputs, padded_inputs = values[:, :hidden], width, padded_width
        elif name.startswith("w13_"):
            runs = 2 if gate_of(layer) == "stacked" else 1
            values = values.unflatten(1, (runs, -1))[:, :, : 2 * width // runs].flatten(1, 2)
            inputs, padded_inputs = hidden, config.hidden_dim
        else:
            continue
        if values.ndim == 3:
            values = values[..., : values.shape[-1] * inputs // padded_inputs]
        parameter.data = values.contiguous()


def _is_padded(layer: Any) -> bool:
    config = layer.moe_config
    padded = config.hidden_dim, config.intermediate_size_per_partition
    return bool(padded != (config.hidden_dim_unpadded, width_of(layer)))
