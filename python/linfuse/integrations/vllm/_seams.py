"""Every patch of vLLM, and every private name of it that the plugin uses."""

import functools
from typing import Any

import torch
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.lora import layers as lora_layers
from vllm.lora import utils as lora_utils
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.lora.layers.fused_moe import FusedMoE3DWithLoRA, FusedMoEWithLoRA
from vllm.lora.model_manager import LoRAModelManager
from vllm.lora.punica_wrapper.punica_base import PunicaWrapperBase
from vllm.model_executor.layers.fused_moe import MoERunner, RoutedExperts
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.reload import direct
from vllm.model_executor.model_loader.sharded_state_loader import ShardedStateLoader

import linfuse
from linfuse.integrations.vllm._adapters import set_adapter
from linfuse.integrations.vllm._call import Routing
from linfuse.integrations.vllm._experts import width_of
from linfuse.integrations.vllm._experts_adapters import expert_pools, set_expert_adapter
from linfuse.integrations.vllm._method import FusedMethod
from linfuse.integrations.vllm._namesake import namesake
from linfuse.integrations.vllm._norms import NormFusion
from linfuse.integrations.vllm._policy import needs_direct_reload, take_layers
from linfuse.integrations.vllm._rounding import RoundingConfig

# Only loggers under vLLM's name have its handler.
_LOGGER = init_logger("vllm.linfuse")

_LORA_LAYERS = tuple(
    f"{kind}LinearWithLoRA"
    for kind in (
        *("ColumnParallel", "MergedColumnParallel", "QKVParallel", "MergedQKVParallel"),
        *("RowParallel", "Replicated"),
    )
)
# Each owner's attributes, with the variables that their code must still name.
_SEAMS: list[tuple[Any, str, set[str]]] = [
    (BaseModelLoader, "create_model", {"vllm_config", "model_config"}),
    (lora_utils, "_all_lora_classes", set()),
    (lora_utils, "from_layer", {"_all_lora_classes"}),
    *((lora_layers, name, set()) for name in _LORA_LAYERS),
    (BaseLinearLayerWithLoRA, "apply", {"_apply_sync", "_enable_aux_cuda_stream"}),
    (BaseLinearLayerWithLoRA, "_apply_sync", {"_apply_lora_to_output"}),
    (BaseLinearLayerWithLoRA, "_apply_base_forward", {"_apply_lora_to_output"}),
    (FusedMoEWithLoRA, "__init__", {"_shared_experts", "_ep_check", "_w13_slices", "n_slices"}),
    (FusedMoEWithLoRA, "create_lora_weights", {"device", "lora_a_stacked", "lora_b_stacked"}),
    (FusedMoEWithLoRA, "_verify_lora_config", {"expert_lora_slot_rank"}),
    (LoRAModelManager, "create_dummy_lora", {"__name__", "lora_a_stacked", "lora_slots"}),
    (RoutedExperts, "weight_loader", {"quant_method", "__name__"}),
    (RoutedExperts, "forward_modular", {"quant_method", "apply"}),
    (MoERunner, "_apply_quant_method", {"is_monolithic", "forward_modular"}),
    (MoERunner, "_maybe_pad_hidden_states", {"skip_forward_padding"}),
    (PunicaWrapperBase, "_update_base_metadata", {"mapping", "_token_lora_indices"}),
    (direct, "direct_reload_enabled", {"direct_reload_refusal"}),
    (ShardedStateLoader, "save_model", {"model"}),
    (PostGradPassManager, "configure", {"passes", "ir_lowering"}),
    (VllmConfig, "compile_factors", {"additional_config"}),
]


@functools.cache  # vLLM may load a plugin twice in one process
def install(mode: str) -> None:
    check_seams()
    register_quantization_config("linfuse")(RoundingConfig)
    _reload_by_layer(mode)
    _refuse_to_save_packed_weights()
    _take_new_models(mode)
    _add_lora_layers()
    _follow_the_routing()
    _fuse_norms()


def check_seams() -> None:
    for owner, name, variables in _SEAMS:
        found = getattr(owner, name, None)
        code = getattr(found, "__code__", None)
        named = {*code.co_names, *code.co_varnames} if code else set()
        if found is None or not variables <= named:
            raise RuntimeError(
                f"LINFUSE_VLLM is set, but vLLM's {owner.__name__}.{name} is missing or changed. "
                "Use the makers' own build, or unset it"
            )


def _reload_by_layer(mode: str) -> None:
    """Where vLLM is free to choose, and layers may be packed."""
    refusal = direct.direct_reload_refusal

    def refuse(config: Any) -> str | None:
        method = getattr(config.model_config, "quantization", None)
        packs = method == "linfuse" or (method is not None and mode != "lora")
        may_pack = packs and not needs_direct_reload(config)
        return refusal(config) or ("linfuse's packed weights" if may_pack else None)

    direct.direct_reload_refusal = refuse


def _refuse_to_save_packed_weights() -> None:
    save = ShardedStateLoader.save_model

    def save_model(model: Any, *arguments: Any, **options: Any) -> None:
        calls = (getattr(module, "linfuse_call", None) for module in model.modules())
        if any(call is not None and call.is_packed for call in calls):
            raise RuntimeError(
                "save_sharded_state: linfuse has packed these weights in a layout that is never "
                "stored. Save them without LINFUSE_VLLM"
            )
        save(model, *arguments, **options)

    ShardedStateLoader.save_model = staticmethod(save_model)


def _take_new_models(mode: str) -> None:
    create = BaseModelLoader.create_model

    def create_model(self: Any, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        model = create(self, vllm_config, model_config, prefix)
        is_draft = model_config is not vllm_config.model_config
        account = take_layers(model, vllm_config, is_draft, mode)
        _LOGGER.info("%s", account)
        _key_the_compile_cache(model, vllm_config, account)
        return model

    BaseModelLoader.create_model = create_model


def _key_the_compile_cache(model: Any, config: Any, account: str) -> None:
    """A multimodal model compiles its language model under a copy of the config."""
    key = {f"linfuse {linfuse.__version__} {type(model).__name__}": account}
    for each in config, *(getattr(module, "vllm_config", None) for module in model.modules()):
        if isinstance(each, VllmConfig) and isinstance(each.additional_config, dict):
            each.additional_config = each.additional_config | key


def _add_lora_layers() -> None:
    """Each goes in front of the stock class that it extends, which keeps the layers it refuses."""
    stock = [getattr(lora_layers, name) for name in _LORA_LAYERS]
    classes = []
    for kind in lora_utils._all_lora_classes:
        if kind in stock:
            name = f"Linfuse{kind.__name__}"
            # The compile cache pickles classes by name.
            globals()[name] = type(name, (_WithPool, kind), {"__module__": __name__})
            classes.append(globals()[name])
        elif kind in (FusedMoEWithLoRA, FusedMoE3DWithLoRA):
            classes.append(namesake(_ExpertsWithPools, kind))
        classes.append(kind)
    lora_utils._all_lora_classes = tuple(classes)


def _follow_the_routing() -> None:
    update = PunicaWrapperBase._update_base_metadata

    def update_metadata(self: Any, mapping: Any, *arguments: Any, **options: Any) -> None:
        update(self, mapping, *arguments, **options)
        routing = _routing_of(self)
        routing.has_adapters = max(mapping.index_mapping, default=0) > 0
        if routing.has_adapters:  # a CUDA graph's padding would read old ids
            routing.ids[len(mapping.index_mapping) :].fill_(-1)

    PunicaWrapperBase._update_base_metadata = update_metadata


def _fuse_norms() -> None:
    """After vLLM's own fusions. Its hook for a pass holds only one, which stays the user's."""
    configure = PostGradPassManager.configure

    def configure_passes(self: Any, config: Any) -> None:
        configure(self, config)
        self.add(NormFusion())

    PostGradPassManager.configure = configure_passes


def _routing_of(wrapper: Any) -> Routing:
    if not hasattr(wrapper, "linfuse_routing"):
        wrapper.linfuse_routing = Routing(wrapper._token_lora_indices)
    routing: Routing = wrapper.linfuse_routing
    return routing


class _WithPool(BaseLinearLayerWithLoRA):  # type: ignore[misc]
    """Keeps a stock layer's `forward` and its slicing for tensor parallelism."""

    @classmethod
    def can_replace_layer(cls, source_layer: Any, **options: Any) -> bool:
        is_ours = getattr(source_layer, "linfuse_adapters", False)
        return bool(is_ours and super().can_replace_layer(source_layer=source_layer, **options))

    def create_lora_weights(self, max_loras: int, lora_config: Any, *rest: Any) -> None:
        super().create_lora_weights(0, lora_config, *rest)  # vLLM reads the empty stacks' shapes
        self._enable_aux_cuda_stream = False
        self.call = self.base_layer.linfuse_call
        self.is_fused = isinstance(self.base_layer.quant_method, FusedMethod)
        self.call.pool = linfuse.AdapterPool(
            self.input_size,
            self.output_slices,
            slots=max_loras,
            max_rank=lora_config.max_lora_rank,
            dtype=lora_config.lora_dtype,
            device=self.device,
            reserve=True,
        )

    def set_mapping(self, punica_wrapper: Any) -> None:
        super().set_mapping(punica_wrapper)
        self.call.routing = _routing_of(punica_wrapper)

    def reset_lora(self, index: int) -> None:
        self.call.pool.set(index, None, None)  # not empty: the adapter skips this layer

    def set_lora(self, index: int, lora_a: Any, lora_b: Any) -> None:
        is_packed = isinstance(lora_b, list)
        if is_packed and len(lora_b) != self.n_slices:
            lora_a, lora_b = self.expand_packed_lora(lora_a, lora_b)
        if self.tp_size > 1:
            lora_a, lora_b = self.slice_lora_a(lora_a), self.slice_lora_b(lora_b)
        a, b = (lora_a, lora_b) if is_packed else ([lora_a], [lora_b])
        set_adapter(self.call.pool, index, a, b)

    def _apply_lora_to_output(self, x: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        if not self.is_fused:  # a fused product has its adapters already
            self.call.add_lora(output, x)
        return output


class _ExpertsWithPools(lora_layers.BaseLayerWithLoRA):  # type: ignore[misc]
    """Goes in front of a stock layer, so that vLLM reads adapters and picks this rank's experts."""

    @classmethod
    def can_replace_layer(cls, source_layer: Any, **options: Any) -> bool:
        is_ours = hasattr(getattr(source_layer, "routed_experts", None), "linfuse_call")
        return bool(is_ours and super().can_replace_layer(source_layer=source_layer, **options))

    def __init__(self, base_layer: Any) -> None:
        torch.nn.Module.__init__(self)  # the stock one needs a kernel of vLLM's
        self.base_layer, self.moe_config = base_layer, base_layer.moe_config
        self._shared_experts = base_layer._shared_experts
        self._ep_check()
        self.tp_size, self.tp_rank = self.moe_config.tp_size, self.moe_config.tp_rank
        self._w13_slices = 1 if isinstance(self, FusedMoE3DWithLoRA) else 2
        self.enable_moe_shared_loras = False
        self.n_slices = 3 * self.local_num_experts
        self.call = base_layer.routed_experts.linfuse_call

    def __setattr__(self, name: str, value: Any) -> None:
        """vLLM hands over the router's LoRA layer here, where nothing would ever call it."""
        if isinstance(value, lora_layers.BaseLayerWithLoRA):
            setattr(self.base_layer, name, value)
        else:
            super().__setattr__(name, value)

    # vLLM warms up with an adapter of these sizes, which for its own kernels have padding.
    @property
    def hidden_size(self) -> int:
        return int(self.moe_config.hidden_dim_unpadded)

    @property
    def intermediate_size_per_partition(self) -> int:
        return width_of(self.base_layer.routed_experts)

    def create_lora_weights(self, max_loras: int, lora_config: Any, *rest: Any) -> None:
        self.device = torch.device("meta")  # vLLM reads only the stacks' shapes and number
        super().create_lora_weights(1, lora_config, *rest)
        if self._w13_slices == 2:
            self.lora_a_stacked *= max_loras
            self.lora_b_stacked *= max_loras
        layer = self.base_layer.routed_experts
        self.device = next(layer.parameters()).device
        self.call.pools = expert_pools(
            layer, self._w13_slices, max_loras, self.expert_lora_slot_rank
        )

    def set_mapping(self, punica_wrapper: Any) -> None:
        self.punica_wrapper = punica_wrapper
        self.call.routing = _routing_of(punica_wrapper)

    def reset_lora(self, index: int) -> None:
        for pool in self.call.pools:
            pool.set(index, None, None)

    def set_lora(self, index: int, lora_a: Any, lora_b: Any) -> None:
        set_expert_adapter(self.call, index, lora_a, lora_b)
