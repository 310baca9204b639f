"""Decides what linfuse does for each layer of a new model, and says so in one line."""

from collections import Counter
from typing import Any

from vllm import envs
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.platforms import current_platform

from linfuse.integrations.vllm._call import LayerCall
from linfuse.integrations.vllm._experts import format_of_experts, projections_of, why_not_plain
from linfuse.integrations.vllm._experts_call import ExpertsCall
from linfuse.integrations.vllm._experts_method import fused_experts_method
from linfuse.integrations.vllm._formats import Format, format_of
from linfuse.integrations.vllm._method import FusedDenseMethod, FusedMethod
from linfuse.integrations.vllm._rounding import RoundingExpertsMethod, RoundingMethod
from linfuse.integrations.vllm._targets import is_target, take_activation

_HOPPER = 90
_SPECIAL_MODELS = "vllm.models."  # they hand their weights to kernels of their own
_PLAIN_BLOCKS = ("vllm.model_executor.models.", "transformers")
_READS_WEIGHTS = "a model that may read their weights itself"


def take_layers(model: Any, config: Any, is_draft: bool, mode: str) -> str:
    """Gives `linfuse_call` to each layer that linfuse has a part in. Returns the account."""
    outcomes: Counter[str] = Counter()
    seen = set()  # a router has two parents
    for parent in list(model.modules()):
        for name, layer in list(parent.named_children()):
            is_new = layer not in seen and not hasattr(layer, "linfuse_call")
            if isinstance(layer, LinearBase) and is_new:
                seen.add(layer)
                reason = _why_stock(model, parent, layer, config, is_draft)
                outcome = (
                    f"stock ({reason})" if reason else _take(parent, name, layer, config, mode)
                )
                outcomes[outcome] += 1
    experts = [layer for layer in model.modules() if isinstance(layer, RoutedExperts)]
    of_experts = Counter(
        _take_experts(model, layer, config, is_draft, mode)
        for layer in experts
        if not hasattr(layer, "linfuse_call")
    )
    account = f"linfuse, on the linear layers of {type(model).__name__}: {_listed(outcomes)}"
    return account + (f". On its expert layers: {_listed(of_experts)}" if of_experts else "")


def needs_direct_reload(config: Any) -> bool:
    """That writes a checkpoint into the kernels' own memory, so nothing may be packed."""
    backend = getattr(config.weight_transfer_config, "backend", None)
    return bool(envs.VLLM_RELOAD_MODE == "direct" or backend == "sharded_rdt")


def _listed(outcomes: Counter[str]) -> str:
    listed = "; ".join(f"{count} {outcome}" for outcome, count in sorted(outcomes.items()))
    return listed or "there are none"


def _take(parent: Any, name: str, layer: Any, config: Any, mode: str) -> str:
    must_fuse = isinstance(layer.quant_method, RoundingMethod)
    lora = config.lora_config
    stock_adapters = lora and _why_stock_adapters(lora, layer)
    format = format_of(layer)
    reason = _why_impossible(format, layer, config)
    if reason and must_fuse:
        raise ValueError(f"--quantization linfuse can't be used with this: {reason}")
    if not (reason or must_fuse):
        reason = _why_slower(format, takes_adapters=bool(lora and not stock_adapters), mode=mode)
    if reason or isinstance(format, str):
        # add_lora's bits depend on the batch.
        if not lora or stock_adapters or envs.VLLM_BATCH_INVARIANT:
            return f"stock ({stock_adapters or reason})"
        layer.linfuse_call, layer.linfuse_adapters = LayerCall(layer, None), True
        return f"with vLLM's base kernel and add_lora ({reason})"

    # vLLM's own adapters are added after the product, which is too late for a gate.
    has_gate = name == "gate_up_proj" and not stock_adapters
    activation = take_activation(parent) if has_gate else None
    layer.linfuse_call, layer.linfuse_adapters = LayerCall(layer, activation), not stock_adapters
    method = FusedMethod if format.pack else FusedDenseMethod
    layer.quant_method = method(layer.linfuse_call, format.pack, layer.quant_method)
    layer.requires_unquantized_input = True
    outcome = f"fused in {format.name}" + (f" with the {activation} gate" if activation else "")
    return outcome + (f" beside vLLM's adapters ({stock_adapters})" if stock_adapters else "")


def _take_experts(model: Any, layer: Any, config: Any, is_draft: bool, mode: str) -> str:
    """Their adapters come between the two products, so linfuse takes all of the layer or none."""
    reason = _why_stock_engine(config) or _why_stock_model(model, is_draft) or why_not_plain(layer)
    if reason:
        return f"stock ({reason})"
    lora = config.lora_config if layer.moe_config.is_lora_enabled else None
    format = format_of_experts(layer)
    reason = _why_stock_adapters(lora, layer) if lora else None
    reason = reason or _why_impossible(format, projections_of(layer)[0], config)
    if not (reason or isinstance(layer.quant_method, RoundingExpertsMethod)):
        reason = _why_slower(format, takes_adapters=bool(lora), mode=mode)
    if reason or isinstance(format, str):
        return f"stock ({reason})"
    layer.linfuse_call = ExpertsCall(layer)
    layer.quant_method = fused_experts_method(layer.linfuse_call, format.pack, layer.quant_method)
    return f"fused in {format.name}"


def _why_stock(model: Any, parent: Any, layer: Any, config: Any, is_draft: bool) -> str | None:
    if reason := _why_stock_engine(config):
        return reason
    if not is_target(layer):
        return "no plain q, k, v, o, gate, up or down projection"
    if not type(parent).__module__.startswith(_PLAIN_BLOCKS):
        return _READS_WEIGHTS
    return _why_stock_model(model, is_draft)


def _why_stock_engine(config: Any) -> str | None:
    if not isinstance(config.additional_config, dict):
        return "an additional_config that can't key the compile cache"
    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        return "neither CUDA nor a CPU"
    return None


def _why_stock_model(model: Any, is_draft: bool) -> str | None:
    is_special = any(kind.__module__.startswith(_SPECIAL_MODELS) for kind in type(model).__mro__)
    return _READS_WEIGHTS if is_draft or is_special else None


def _why_stock_adapters(lora: Any, layer: Any) -> str | None:
    if lora.fully_sharded_loras:
        return "fully sharded adapters"
    if lora.lora_dtype != layer.params_dtype:
        return "adapters of another type than the model"
    return None


def _why_impossible(format: Format | str, layer: Any, config: Any) -> str | None:
    if isinstance(format, str):
        return format
    offload = config.offload_config
    if offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0:
        return "offloaded weights"
    if format.pack and needs_direct_reload(config):
        return "weights that reload directly"
    has_static_scale = format.quantizes_inputs and getattr(layer, "input_scale", None) is not None
    if has_static_scale and config.load_config.load_format == "dummy":
        return "input scales that a reload would change"
    return None


def _why_slower(format: Any, takes_adapters: bool, mode: str) -> str | None:
    if mode != "1":
        return "LINFUSE_VLLM is lora" if mode == "lora" else None
    if current_platform.is_cuda() and not current_platform.is_device_capability(_HOPPER):
        return "not a Hopper card"
    if takes_adapters or envs.VLLM_BATCH_INVARIANT:
        return None
    if format.pack is None:
        return "dense, with no adapters to fuse"
    # On an H100, fp8's step is then a little slower at batch 128: see docs/performance.md.
    return "W8A8, with no adapters to fuse" if format.quantizes_inputs else None
