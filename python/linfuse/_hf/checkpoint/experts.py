"""Finding a layer's experts in a checkpoint: a module for each, or all in one tensor."""

from __future__ import annotations

import re
from collections import defaultdict

import torch
from transformers import PreTrainedModel

from linfuse._checkpoint.stored_experts import StoredExperts, join_experts, read_expert
from linfuse._checkpoint.stored_layers import LayerTensors, Method, StoredLayer
from linfuse._checkpoint.tensor_files import StoredTensor
from linfuse._files.messages import abridged
from linfuse._hf.checkpoint.key_map import Destination, KeyMap
from linfuse._hf.experts.kinds import ExpertsKind, find_experts

_EXPERT = re.compile(r"(?P<before>.*\.)(?P<index>\d{1,9})(?P<after>\.\w+)")
# Configs name a class, and to the tools that write them each projection is a linear layer.
A_LINEAR = torch.nn.Linear(1, 1, device="meta")

_Tensors = dict[str, StoredTensor]


class ExpertsReader:
    """For the experts that linfuse runs. What it doesn't take is left to Transformers."""

    def __init__(self, model: PreTrainedModel, keys: KeyMap, method: Method | None) -> None:
        self._keys = keys
        self._method = method
        self._kinds = {
            f"{module}.{parameter}": kind
            for module, kind in find_experts(model).items()
            for parameter in kind.shapes()
        }
        # For each parameter: its layers, by expert and by place among that expert's rows.
        self._apart: defaultdict[str, dict[tuple[int, int], StoredLayer]] = defaultdict(dict)
        self._together: defaultdict[str, _Tensors] = defaultdict(dict)
        # The key by which Transformers gets each parameter's stand-in, if not by its own name.
        self.stored_names: dict[str, str] = {}

    def take(self, stored_name: str, weight: Destination, tensors: _Tensors) -> _Tensors:
        """`weight` is where a weight of that module would go. Returns the rest of its tensors."""
        kind, match = self._kinds.get(weight.name), _EXPERT.fullmatch(stored_name)
        if kind and match and weight.part and not kind.is_transposed:
            module, _, parameter = weight.name.rpartition(".")
            (place, count), (n, k) = weight.part, kind.shapes()[parameter]
            if count == len(kind.slices(parameter)):
                found = LayerTensors((stored_name, module), A_LINEAR, (n // count, k), tensors)
                own, key = self._apart[weight.name], (int(match["index"]), place)
                if key in own or key[0] >= kind.count:
                    raise ValueError(f"{stored_name} is beyond the config's {kind.count} experts")
                own[key] = read_expert(self._method, found, False)
                return {}
        return {suffix: t for suffix, t in tensors.items() if not self._take_for_all(t)}

    def finish(self) -> dict[str, StoredExperts]:
        """By the names of the parameters."""
        if twice := self._apart.keys() & self._together.keys():
            raise ValueError(f"{abridged(list(twice))} is stored twice, in different forms")
        apart = {name: self._join_apart(name) for name in self._apart}
        return apart | {name: self._split(name) for name in self._together}

    def _take_for_all(self, tensor: StoredTensor) -> bool:
        """A parameter, or a tensor whose name extends the parameter's, as gate_up_proj_scales."""
        if not self._kinds or not (place := self._keys[tensor.name]).is_direct:
            return False
        name, separator, suffix = place.name.rpartition("_proj")
        if (name := name + separator) not in self._kinds or suffix == "_bias":
            return False
        is_of_inputs = suffix == "_activation_scale"
        self._together[name]["activation_scale" if is_of_inputs else f"weight{suffix}"] = tensor
        if not suffix:
            self.stored_names[name] = tensor.name
        return True

    def _join_apart(self, name: str) -> StoredExperts:
        kind, layers = self._kinds[name], self._apart[name]
        projections = list(kind.slices(name.rpartition(".")[2]))
        for expert in range(kind.count):
            for place, projection in enumerate(projections):
                if (expert, place) not in layers:
                    raise ValueError(f"the files have no {projection} of expert {expert} in {name}")
        parts = [[layers[e, p] for p in range(len(projections))] for e in range(kind.count)]
        return join_experts(name, parts, is_apart=True)

    def _split(self, name: str) -> StoredExperts:
        kind, tensors = self._kinds[name], self._together[name]
        for tensor in tensors.values():
            if tensor.shape[:1] != (kind.count,):
                raise ValueError(
                    f"{tensor.name} has shape {list(tensor.shape)}, expected a first axis of the "
                    f"config's {kind.count} experts"
                )
        parts = [[self._one_of(name, kind, expert)] for expert in range(kind.count)]
        return join_experts(name, parts, is_apart=False)

    def _one_of(self, name: str, kind: ExpertsKind, expert: int) -> StoredLayer:
        module, _, parameter = name.rpartition(".")
        own = {suffix: tensor.part(expert) for suffix, tensor in self._together[name].items()}
        names = self.stored_names.get(name, name), module
        found = LayerTensors(names, A_LINEAR, kind.shapes()[parameter], own)
        return read_expert(self._method, found, kind.is_transposed)
