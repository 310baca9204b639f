"""A checkpoint matched with its model, before any large tensor is read."""

from __future__ import annotations

import copy
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedModel

from linfuse._checkpoint.methods import SETTINGS_FILES, read_method
from linfuse._checkpoint.source import CONFIG_FILE, Source
from linfuse._checkpoint.stored_experts import QuantizedExperts
from linfuse._checkpoint.stored_layers import (
    DenseLayer,
    LayerTensors,
    QuantizedLayer,
    StoredLayer,
    pack_stacked,
)
from linfuse._checkpoint.tensor_files import StoredTensor, open_tensors
from linfuse._files.hub import DEFAULT_HUB, HubOptions
from linfuse._files.messages import abridged
from linfuse._files.reading import read_json
from linfuse._hf.checkpoint.config import blaming_config, check_needs_no_own_code, read_config
from linfuse._hf.checkpoint.dropped_tensors import check_none_dropped, is_inert
from linfuse._hf.checkpoint.experts import A_LINEAR, ExpertsReader
from linfuse._hf.checkpoint.key_map import KeyMap
from linfuse._hf.checkpoint.missing_weights import (
    find_missing_weights,
    holds_only_the_language_model,
    refuse_missing,
)
from linfuse._hf.checkpoint.skeleton import build_skeleton
from linfuse._hf.experts.routers import find_routers
from linfuse._hf.linear_layers import body_layers, head_name, matrix_shape
from linfuse._native import FLOAT_DTYPES

GENERATION_FILE = "generation_config.json"
# Ignoring one of these, as Transformers does a tensor it has no place for, would change the result.
_QUANTIZATION_SUFFIX = re.compile(
    r"qweight|qzeros|scales|g_idx|(weight|input|output|activation)_(packed|g_idx|zero_point|\w*scale\w*)"
    r"|weight\..+"
)
# bitsandbytes stores what belongs to a weight under that weight's name.
_BELOW_A_WEIGHT = re.compile(
    r"(.*)\.(weight\.(?:(?:nested_)?(?:absmax|quant_map)|quant_state\.\w+))"
)
_MOST_VALUES_PER_BYTE = 2
# Masks and tables of positions are computed, not stored, so the files say nothing of their size.
_MOST_BUFFER_BYTES = 2**32


class Checkpoint:
    """Opening one checks its config and the names, shapes and types of its tensors."""

    def __init__(
        self,
        name: str | os.PathLike[str],
        dtype: torch.dtype | None = None,
        model_class: type | None = None,
        hub: HubOptions = DEFAULT_HUB,
    ) -> None:
        self.source = Source(name, hub)
        try:
            check_needs_no_own_code(self.source)
            self.method = read_method(self.source)
            config = read_config(self.source)
            self._generation_config = self._read_generation_config()
            self.tensors = open_tensors(self.source)
        finally:
            # A file that is being written also looks damaged, and this is the better error.
            self.source.check_unchanged()
        _check_depth(config, len(self.tensors))
        self.dtype = dtype or self._own_dtype(config)
        self.skeleton = build_skeleton(config, self.dtype, model_class)
        self._keys = KeyMap(self.skeleton)
        if model_class is None and holds_only_the_language_model(
            self.skeleton, [self._keys[key] for key in self.tensors]
        ):
            self.skeleton = build_skeleton(config, self.dtype, AutoModelForCausalLM)
            self._keys = KeyMap(self.skeleton)
        self.head = head_name(self.skeleton)

        # The linear layers that can be read one at a time, by their names in the model.
        self.layers: dict[str, StoredLayer] = {}
        # The other tensors, which Transformers loads, and stand-ins for those layers' weights.
        self._for_transformers: dict[str, StoredTensor | torch.Tensor] = {}
        experts = ExpertsReader(self.skeleton, self._keys, self.method)
        self._sort_tensors(experts)
        # Likewise the parameters of experts.
        self.experts = experts.finish()
        for each in self.experts:
            stand_in = _stand_in(self.skeleton.get_parameter(each))
            self._for_transformers[experts.stored_names.get(each, each)] = stand_in
        self._check_merged_sizes()
        self._check_size()
        places = [self._keys[key] for key in self._for_transformers]
        self.missing = find_missing_weights(
            self.skeleton, places, is_chosen=model_class is not None
        )
        check_none_dropped(self.skeleton, self._keys, self._unplaced_tensors())

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        """Closes the files, and raises unless what was read is one version of them."""
        for tensor in self.tensors.values():
            tensor.file.close()
        if error is None:
            self.source.check_one_version()

    def load_without_layers(self, attn_implementation: str | None = None) -> PreTrainedModel:
        """The frozen model on the host. `layers` and `experts` are shapes without memory."""
        config = copy.deepcopy(self.skeleton.config)
        if self.head in self.layers:
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        chosen: Any = {"attn_implementation": attn_implementation} if attn_implementation else {}
        with torch.device("cpu"), _without_reading_ahead():
            loaded: Any = type(self.skeleton).from_pretrained(
                None,
                config=config,
                state_dict=self._for_transformers | self.missing.stand_ins,
                dtype=self.dtype,
                generation_config=self._generation_config,
                output_loading_info=True,
                **chosen,
            )
        model, report = loaded
        refuse_missing(model, sorted(report["missing_keys"]))
        if self.head in self.layers:
            # Adapters were trained with the tie that a quantised head has lost.
            model.head_was_tied = f"{self.head}.weight" in self.skeleton.all_tied_weights_keys
        if self.missing.has_no_pooler:
            model.pooler = None
        model.name_or_path = model.config.name_or_path = self.source.name
        frozen: PreTrainedModel = model.requires_grad_(False)
        return frozen

    @property
    def names(self) -> list[str]:
        """Its own, and that of the model that it says it was made from."""
        origin = self.source.fields.get("_name_or_path")
        own = [self.source.name, str(self.source.folder.resolve())]
        return [*own, origin] if isinstance(origin, str) else own

    def quantized_layers(self) -> list[QuantizedLayer]:
        """With each projection of each expert."""
        stacks = (each for each in self.experts.values() if isinstance(each, QuantizedExperts))
        layers = [x for x in self.layers.values() if isinstance(x, QuantizedLayer)]
        return layers + [layer for each in stacks for own in each.parts for layer in own]

    def _rearranged_tensors(self) -> list[str]:
        """Those that Transformers merges or splits while loading them."""
        stored = (k for k, x in self._for_transformers.items() if isinstance(x, StoredTensor))
        return [key for key in stored if not self._keys[key].is_direct]

    def _unplaced_tensors(self) -> list[StoredTensor]:
        stored = (x for x in self._for_transformers.values() if isinstance(x, StoredTensor))
        return [tensor for tensor in stored if self._keys[tensor.name].name not in self._keys.state]

    def _own_dtype(self, config: Any) -> torch.dtype:
        stored = (tensor.dtype for tensor in self.tensors.values() if tensor.dtype in FLOAT_DTYPES)
        dtype: torch.dtype = config.dtype or next(stored, torch.float32)
        if dtype not in FLOAT_DTYPES:
            raise ValueError(f"its type is {dtype}; pass one of {FLOAT_DTYPES} as dtype")
        return dtype

    def _read_generation_config(self) -> GenerationConfig:
        path = self.source.find(GENERATION_FILE)
        if path is None:
            with blaming_config():
                return GenerationConfig.from_model_config(dict(self.source.fields))
        fields = read_json(path)
        with blaming_config(GENERATION_FILE):
            return GenerationConfig.from_dict(fields)

    def _sort_tensors(self, experts: ExpertsReader) -> None:
        by_module: defaultdict[str, dict[str, StoredTensor]] = defaultdict(dict)
        for key, tensor in self.tensors.items():
            if is_inert(key) and self._keys[key].name not in self._keys.state:
                continue
            below = _BELOW_A_WEIGHT.fullmatch(key)
            module, suffix = below.groups() if below else key.rpartition(".")[::2]
            by_module[module][suffix] = tensor

        ties = self.skeleton.all_tied_weights_keys
        tied = {*ties, *ties.values()}
        names = [name for name, *aliases in body_layers(self.skeleton) if not aliases]
        layers = {f"{name}.weight": name for name in names if f"{name}.weight" not in tied}
        if self.head:
            layers[f"{self.head}.weight"] = self.head
        modules = {name for name, _ in self.skeleton.named_modules(remove_duplicate=False)}
        routers = {f"{name}.weight": name for name in find_routers(self.skeleton)}

        for stored_name, tensors in by_module.items():
            weight = self._keys[f"{stored_name}.weight"]
            if weight.is_direct and weight.name in layers:
                tensors = self._take_layer(stored_name, layers[weight.name], tensors)
            elif weight.is_direct and weight.name in routers:
                tensors = self._take_router(stored_name, routers[weight.name], tensors)
            elif weight.name in self._keys.state or weight.name.rpartition(".")[0] in modules:
                tensors = experts.take(stored_name, weight, tensors)
                self._refuse_quantized(stored_name, tensors)
            for tensor in tensors.values():
                self._check_fits(tensor)
                self._for_transformers[tensor.name] = tensor

    def _take_layer(
        self, stored_name: str, name: str, tensors: dict[str, StoredTensor]
    ) -> dict[str, StoredTensor]:
        """Returns the layer's tensors that are left to Transformers."""
        if tensors.keys() == {"bias"}:
            return tensors
        module: Any = self.skeleton.get_submodule(name)
        is_head = name == self.head
        found = LayerTensors((stored_name, name), module, matrix_shape(module), tensors)
        # Floats without scales have one meaning, whatever the config lists and however it is read.
        is_plain = "weight" in tensors and tensors["weight"].dtype in FLOAT_DTYPES
        is_plain = is_plain and not self._quantization_tensors(tensors)
        layer = self.method.read_layer(found) if self.method and not is_plain else None
        rest = found.remaining
        if layer is None:
            if unused := self._quantization_tensors(rest):
                if self.method is None:
                    self.source.check_surely_absent(*SETTINGS_FILES)
                raise ValueError(
                    f"the config does not have {stored_name} quantised, but the files hold "
                    f"{abridged(unused)}"
                )
            # A dense head is loaded whole, because it may be tied to the embedding.
            if is_head or "weight" not in rest:
                return rest
            self._check_fits(rest["weight"])
            self.layers[name] = DenseLayer(rest.pop("weight"))
        else:
            # Early GPTQ packers gave every layer a bias.
            if module.bias is None and "bias" in rest and not rest["bias"].read().any():
                del rest["bias"]
            expected = set() if module.bias is None else {"bias"}
            if unused := [rest[suffix].name for suffix in rest.keys() - expected]:
                raise ValueError(f"{layer.scheme} has no use for {abridged(sorted(unused))}")
            self.layers[name] = layer
        self._for_transformers[f"{stored_name}.weight"] = _stand_in(module.weight)
        return rest

    def _take_router(
        self, stored_name: str, name: str, tensors: dict[str, StoredTensor]
    ) -> dict[str, StoredTensor]:
        """Tools quantised it while it was a linear layer. Now it needs its weight as a tensor."""
        if not self._quantization_tensors(tensors):
            return tensors
        module = self.skeleton.get_submodule(name)
        found = LayerTensors((stored_name, name), A_LINEAR, matrix_shape(module), tensors)
        layer = self.method.read_layer(found) if self.method else None
        if layer is not None:
            weight = pack_stacked([layer], None, torch.float32, torch.device("cpu"))
            self._for_transformers[f"{stored_name}.weight"] = weight.dequantize()
        self._refuse_quantized(stored_name, found.remaining)
        return found.remaining

    def _quantization_tensors(self, tensors: dict[str, StoredTensor]) -> list[str]:
        keys = [t.name for suffix, t in tensors.items() if _QUANTIZATION_SUFFIX.fullmatch(suffix)]
        return [key for key in keys if self._keys[key].name not in self._keys.state]

    def _refuse_quantized(self, stored_name: str, tensors: dict[str, StoredTensor]) -> None:
        if found := self._quantization_tensors(tensors):
            raise ValueError(
                f"the files hold {abridged(found)}, but only plain linear layers can be quantised, "
                f"and {stored_name} is not one: embeddings, activations and the experts that "
                "linfuse leaves to Transformers can't"
            )

    def _check_fits(self, tensor: StoredTensor) -> None:
        place = self._keys[tensor.name]
        expected = self._keys.state.get(place.name)
        if not isinstance(expected, torch.Tensor):
            return
        if place.is_direct and tensor.shape != expected.shape:
            raise ValueError(
                f"{tensor.name} has shape {list(tensor.shape)}, but {CONFIG_FILE} gives "
                f"{list(expected.shape)}"
            )
        is_code = tensor.dtype.itemsize == 1 or not tensor.dtype.is_floating_point
        if (
            is_code
            and expected.is_floating_point()
            and (tensor.name.endswith("weight") or expected.dim() == 3)
        ):
            raise ValueError(
                f"{tensor.name} is {tensor.dtype} and has no scale, expected one of {FLOAT_DTYPES}"
            )

    def _check_merged_sizes(self) -> None:
        """Transformers would notice a missing or misshapen expert only after reading them all."""
        counts: Counter[str] = Counter()
        for key in self._rearranged_tensors():
            place = self._keys[key]
            if place.is_whole and place.name in self._keys.state:
                counts[place.name] += math.prod(self.tensors[key].shape)
        for name, count in counts.items():
            expected = self._keys.state[name]
            if count != expected.numel():
                raise ValueError(
                    f"the tensors that make up {name} hold {count:,} values, but {CONFIG_FILE} "
                    f"gives it the shape {list(expected.shape)}"
                )

    def _check_size(self) -> None:
        """Transformers would fill what is missing with noise before reporting it."""
        described = sum(parameter.numel() for parameter in self.skeleton.parameters())
        stored = sum(tensor.nbytes for tensor in self.tensors.values())
        if described > _MOST_VALUES_PER_BYTE * stored:
            raise ValueError(
                f"{CONFIG_FILE} describes {described:,} parameters, but the files hold only "
                f"{stored:,} bytes"
            )
        for name, buffer in self.skeleton.named_buffers():
            if buffer.nbytes > max(stored, _MOST_BUFFER_BYTES):
                raise ValueError(f"{CONFIG_FILE} makes {name} take {buffer.nbytes:,} bytes")


def _stand_in(weight: torch.Tensor) -> torch.Tensor:
    return torch.full((), torch.nan, dtype=weight.dtype, device="cpu").expand(weight.shape)


def _check_depth(config: Any, tensors: int) -> None:
    """Building thousands of layers takes seconds, even without their weights."""
    depth = getattr(config.get_text_config(), "num_hidden_layers", None)
    if isinstance(depth, int) and not 0 < depth <= tensors:
        raise ValueError(
            f"{CONFIG_FILE} gives {depth} layers, and the files hold {tensors} tensors"
        )


@contextmanager
def _without_reading_ahead() -> Iterator[None]:
    """Transformers' threads read all experts before it merges them, which nearly doubles the peak.

    This variable is its only switch.
    """
    name = "HF_DEACTIVATE_ASYNC_LOAD"
    was_set = name in os.environ
    os.environ.setdefault(name, "1")
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop(name, None)
