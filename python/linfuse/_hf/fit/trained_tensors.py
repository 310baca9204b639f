"""An adapter's tensors other than LoRA's: trained biases, norms, whole layers and classifiers."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field

import torch

from linfuse._files.messages import abridged
from linfuse._hf.fit.copies import is_a_copy, is_untrained
from linfuse._hf.fit.names import misfit, no_such_modules
from linfuse._hf.fit.outline import Outline
from linfuse._peft.config import CLASSIFIERS
from linfuse._peft.fields import MERGE_REMEDY
from linfuse._peft.folder import Adapter, ModuleTensors, SavedModule
from linfuse._peft.values import checked_floats, checked_vector

# For each of PEFT's tasks that trains a head: how the names of its classes end.
_TASK_CLASSES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}


@dataclass
class TrainedTensors:
    # Of linear layers whose weights are the base's.
    biases: dict[str, torch.Tensor] = field(default_factory=dict)
    # What other modules compute with in place of their own tensors. A layer's weight is [N, K].
    replaced: dict[str, dict[str, torch.Tensor]] = field(default_factory=dict)
    # It stands in for a language model's head.
    classifier: SavedModule | None = None


def fit_trained_tensors(
    adapter: Adapter, outline: Outline, replaceable: Container[str]
) -> TrainedTensors:
    """For the modules other than the embeddings and the head."""
    tensors = {name: each for name, each in adapter.tensors.items() if name not in outline.ends}
    trained = TrainedTensors(classifier=_take_classifier(adapter, outline, tensors))
    if unknown := [name for name in tensors if name not in outline.names]:
        raise no_such_modules(adapter, outline, unknown)
    for name, stored in tensors.items():
        if stored.tokens:
            raise ValueError(
                f"tokens are trained in {name}, and only those of the input embedding and the "
                f"head are supported; {MERGE_REMEDY}"
            )
        if name in outline.linears:
            _fit_layer(adapter, outline, name, trained)
        elif own := _trained_parts(adapter, outline, name):
            trained.replaced[name] = own
        changed = ["bias"] if name in trained.biases else trained.replaced.get(name)
        if changed and name not in replaceable:
            raise ValueError(
                f"it has its own {abridged([f'{name}.{part}' for part in changed])}, but the model "
                f"reads such tensors itself, so its rows can't differ in them; {MERGE_REMEDY}"
            )
    return trained


def _take_classifier(
    adapter: Adapter, outline: Outline, tensors: dict[str, ModuleTensors]
) -> SavedModule | None:
    """A causal model serves the sequence classifiers of its backbone too."""
    task = adapter.config.task
    saved = (name for name in CLASSIFIERS if name in tensors and tensors[name].is_saved)
    name = next((name for name in saved if name not in outline.names), None)
    head = outline.head
    # Encoders such as BERT have more than a head after their backbone, and pool in other ways.
    parts = [m for m in outline.model.children() if m is not outline.modules.get(head or "")]
    is_causal = outline.model.can_generate() and not outline.model.config.is_encoder_decoder
    is_plain = is_causal and sum(bool(list(part.parameters())) for part in parts) == 1
    if name is None or head is None or not is_plain or task == "TOKEN_CLS":
        ending = _TASK_CLASSES.get(task or "SEQ_CLS" * bool(name))
        is_another = outline.kind.endswith(tuple(_TASK_CLASSES.values())) or not outline.task_layers
        if ending and is_another and not outline.kind.endswith(ending):
            raise ValueError(
                f"it is trained for {task or 'classification'}, which a {outline.kind} can't "
                f"serve; pass AutoModel{ending} as load_model's model_class"
            )
        return None
    stored = tensors.pop(name).parts
    weight, bias = checked_floats(f"{name}.weight", stored["weight"], 2), stored.get("bias")
    if (inputs := weight.shape[1]) != (hidden := outline.linears[head][0]):
        raise misfit(
            adapter, f"the classifier takes {inputs} features, but the model gives {hidden}"
        )
    if bias is not None:
        bias = checked_vector(f"{name}.bias", bias, len(weight))
    return SavedModule(weight, bias)


def _fit_layer(adapter: Adapter, outline: Outline, name: str, trained: TrainedTensors) -> None:
    stored, (inputs, outputs) = adapter.tensors[name], outline.linears[name]
    weight, bias = stored.parts.get("weight"), stored.parts.get("bias")
    base_weight, base_bias = outline.tensor(name, "weight"), outline.tensor(name, "bias")
    if others := stored.parts.keys() - {"weight", "bias"}:
        raise misfit(adapter, f"{name} has no tensor named {min(others)}")
    if bias is not None and base_bias is None:
        raise misfit(adapter, f"{name} has a bias only in the adapter")
    if weight is not None:
        checked_floats(f"{name}.weight", weight, 2)
    may_differ = stored.is_saved or (name in outline.task_layers and name not in adapter.factors)
    if weight is not None and may_differ:
        if not outline.is_whole(name):
            raise ValueError(
                f"modules_to_save has {name}, which is fused with others or split over ranks, and "
                f"can't be replaced; {MERGE_REMEDY}"
            )
        weight = weight.T if outline.is_transposed(name) else weight
        # Each adapter has its own labels.
        labels = len(weight) if name in outline.task_layers[-1:] else outputs
        if weight.shape != (labels, inputs):
            raise misfit(
                adapter,
                f"{name} maps {inputs} features to {outputs}, but the adapter's maps "
                f"{weight.shape[1]} to {len(weight)}",
            )
        trained.replaced[name] = {"weight": weight}
        if base_bias is not None:
            trained.replaced[name]["bias"] = checked_vector(f"{name}.bias", bias, labels)
        return
    if weight is not None and not is_a_copy(weight, base_weight):
        fault = "can't be compared with" if base_weight is None else "is not"
        raise misfit(
            adapter, f"the file's {name}.weight is not in modules_to_save, and {fault} the model's"
        )
    if bias is not None and base_bias is not None:
        bias = checked_vector(f"{name}.bias", bias, outputs)
        if not is_untrained(bias, base_bias):
            trained.biases[name] = bias


def _trained_parts(adapter: Adapter, outline: Outline, name: str) -> dict[str, torch.Tensor]:
    stored, own = adapter.tensors[name], {}
    for part, tensor in stored.parts.items():
        key, base = f"{name}.{part}".lstrip("."), outline.tensor(name, part)
        if base is None:
            raise misfit(adapter, f"{outline.kind} has no tensor named {key}")
        if tensor.shape != base.shape:
            raise misfit(
                adapter, f"{key} is {list(tensor.shape)}, but the model's is {list(base.shape)}"
            )
        is_meant = stored.is_saved or part == "bias"
        if is_untrained(tensor, base) or (not is_meant and is_a_copy(tensor, base)):
            continue
        own[part] = checked_floats(key, tensor, base.dim()) if base.is_floating_point() else tensor
    return own
