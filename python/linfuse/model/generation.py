"""Has Transformers' `generate` replay its decode step, and leaves it the choice of tokens."""

from __future__ import annotations

import functools
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from transformers import MaxLengthCriteria
from transformers.cache_utils import Cache
from transformers.generation.configuration_utils import GenerationMode
from transformers.modeling_outputs import CausalLMOutputWithPast

from linfuse.model.decode_step import GATE, DecodeStep
from linfuse.model.generate_arguments import GenerateArguments
from linfuse.model.idle_steps import IdleSteps
from linfuse.model.layers import RoutedLinear
from linfuse.model.routing import Selection, generating, holding
from linfuse.model.static_cache import CacheShape
from linfuse.model.step_capture import Recorder, recorder_for
from linfuse.weight import Weight

# Their step is tested to decide nothing on the host that changes from one token to the next.
_MODEL_TYPES = ("gemma", "gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3")
_ROPES_THAT_CHANGE = ("dynamic", "longrope")
_MODES = (
    GenerationMode.GREEDY_SEARCH,
    GenerationMode.SAMPLE,
    GenerationMode.BEAM_SEARCH,
    GenerationMode.BEAM_SAMPLE,
)
# A static cache is allocated whole, and read whole by every step, however few tokens are made.
_CACHE_SHARE_OF_MEMORY = 1 / 8


@dataclass
class _Call:
    recorder: Recorder
    may_replay: bool
    step: DecodeStep | None = None
    key: object = None
    cache_name: str = ""


_call: ContextVar[_Call | None] = ContextVar("linfuse_generate_call", default=None)


class _ReplayingModel(torch.nn.Module):
    device: torch.device
    _idle_steps: IdleSteps

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        generate = super().generate  # type: ignore[misc]
        if (recorder := recorder_for(self.device)) is None:
            with holding(_call, None):  # this may be within another model's call
                return generate(*args, **kwargs)
        arguments = GenerateArguments(self, args, kwargs)
        call = _Call(recorder, _model_can_replay(self) and _arguments_can_replay(arguments))
        try:
            with GATE.generating(), holding(_call, call):
                return generate(*args, **kwargs)
        finally:  # servers cancel a call by raising in its streamer
            if call.step is not None:
                recorder.wait()  # the next call may be on another stream
                self._idle_steps.keep(call.key, call.step)
                self._idle_steps.shrink_to(_cache_budget(recorder))

    def _prepare_cache_for_generation(
        self,
        generation_config: Any,
        model_kwargs: dict[str, Any],
        generation_mode: Any,
        batch_size: int,
        max_cache_length: int,
    ) -> None:
        config, call = generation_config, _call.get()
        given = {name for name, value in model_kwargs.items() if value is not None}
        prepare = super()._prepare_cache_for_generation  # type: ignore[misc]
        prepare(config, model_kwargs, generation_mode, batch_size, max_cache_length)
        # By type, as versions of Transformers name the cache differently. It is still empty.
        made = [n for n in model_kwargs.keys() - given if isinstance(model_kwargs[n], Cache)]
        if call is None or not call.may_replay or not made:
            return
        rows = batch_size * max(config.num_beams, config.num_return_sequences)
        if _config_can_replay(config, generation_mode):
            shape = CacheShape.of(self, rows, max_cache_length)
            if shape.nbytes <= _cache_budget(call.recorder):
                call.cache_name = made[0]
                model_kwargs[call.cache_name] = self._begin_step(call, shape).cache
                config.disable_compile = True  # this call's own copy

    def _begin_step(self, call: _Call, shape: CacheShape) -> DecodeStep:
        selection = generating.get()
        layers = _layers_to_adapt(self, selection)
        call.key = shape, layers, _frozen_by_a_graph(self)
        if (step := self._idle_steps.take(call.key)) is None:
            self._idle_steps.shrink_to(_cache_budget(call.recorder) - shape.nbytes)
            step = DecodeStep(shape, layers, call.recorder)
        step.begin(selection)
        call.step = step
        return step


def replay_decode_steps(model: Any) -> None:
    """Changes a Transformers causal language model in place."""
    model.__class__ = _replaying_class(model.__class__)
    model._idle_steps = IdleSteps()


@functools.cache
def _replaying_class(original: Any) -> type:
    # generate reads the signature to choose its arguments, so the original's must show through.
    @functools.wraps(original.forward)
    def forward(self: _ReplayingModel, *args: Any, **kwargs: Any) -> Any:
        if (call := _call.get()) is not None:
            GATE.pause()
            if call.step is not None and not args and call.step.takes(kwargs):
                logits = call.step.run(functools.partial(original.forward, self), kwargs)
                fields: dict[str, Any] = {"logits": logits, call.cache_name: call.step.cache}
                return CausalLMOutputWithPast(**fields)
        return original.forward(self, *args, **kwargs)

    # Transformers looks up a model's loss, attention and more by these two names.
    namespace = {"forward": forward, "__module__": original.__module__}
    return type(original.__name__, (_ReplayingModel, original), namespace)


def _model_can_replay(model: Any) -> bool:
    config = model.config
    rope = getattr(config, "rope_parameters", None) or {}
    return (
        config.model_type in _MODEL_TYPES
        and config._attn_implementation in ("sdpa", "eager")
        and rope.get("rope_type") not in _ROPES_THAT_CHANGE
        and not _has_stray_mask_fields(config)
        and getattr(model, "_process_group", None) is None
        and not model.training
        and not torch.is_autocast_enabled(model.device.type)
    )


def _has_stray_mask_fields(config: Any) -> bool:
    """For a static cache `generate` makes the mask, and heeds fields that the model would not."""
    if config.model_type in ("qwen2", "qwen3"):
        return False  # both go by layer_types
    fields = ["attention_chunk_size", *["sliding_window"] * (config.model_type != "mistral")]
    return hasattr(config, "layer_types") or any(
        getattr(config, field, None) is not None for field in fields
    )


def _arguments_can_replay(arguments: GenerateArguments) -> bool:
    # The criterion overrides the length that the cache is made for.
    return arguments.option("custom_generate") is None and not arguments.has_criterion(
        MaxLengthCriteria
    )


def _config_can_replay(config: Any, mode: Any) -> bool:
    return (
        mode in _MODES
        and config.cache_implementation in (None, "static")
        and not (config.disable_compile or config.is_assistant)
        and not (config.output_attentions or config.output_hidden_states)
        and not config.return_dict_in_generate  # it hands the cache to the caller
    )


def _cache_budget(recorder: Recorder) -> int:
    return int(recorder.memory * _CACHE_SHARE_OF_MEMORY)


def _layers_to_adapt(model: Any, selection: Selection | None) -> frozenset[object]:
    """All of the body, so that one graph serves any adapter. Head and embedding cost too much."""
    if selection is None or not selection.adapted_layers:
        return frozenset()
    linears = {module for module in model.modules() if isinstance(module, RoutedLinear)}
    return selection.adapted_layers | (linears - {model.get_output_embeddings()})


def _frozen_by_a_graph(model: Any) -> object:
    """What a caller can change between calls, as `load_state_dict` replaces quantised weights."""
    weights = (getattr(module, "weight", None) for module in model.modules())
    return (
        [weight for weight in weights if isinstance(weight, Weight)],
        [tensor.data_ptr() for tensor in chain(model.parameters(), model.buffers())],
        model.config._attn_implementation,
        torch.is_inference_mode_enabled(),  # its tensors can't be written outside it
    )
