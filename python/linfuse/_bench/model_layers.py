"""The shapes of a model's layers, from its config alone."""

from transformers import AutoModelForCausalLM

from linfuse._bench.cases import Layer
from linfuse._hf.checkpoint.skeleton import read_skeleton
from linfuse._hf.linear_layers import body_layers, matrix_shape

_FUSED = {"q": "qkv", "k": "qkv", "v": "qkv", "gate": "gate_up", "up": "gate_up"}


def layers_of(name_or_folder: str) -> list[Layer]:
    """The body's distinct linear calls, with q, k and v as one, and gate and up. No experts."""
    model = read_skeleton("bench", name_or_folder, AutoModelForCausalLM)
    calls: dict[tuple[str, str, int], list[int]] = {}
    for path, *_ in body_layers(model):
        parent, _, name = path.rpartition(".")
        name = name.removesuffix("_proj")
        n, k = matrix_shape(model.get_submodule(path))
        calls.setdefault((parent, _FUSED.get(name, name), k), []).append(n)

    layers: dict[tuple[int, ...], Layer] = {}
    for (parent, name, k), widths in calls.items():
        if (k, *widths) in layers:
            continue
        taken = any(layer.name == name for layer in layers.values())
        has_gate = name == "gate_up" and sum(widths) % 2 == 0
        label = f"{parent}.{name}" if taken else name
        layers[(k, *widths)] = Layer(label, k, tuple(widths), has_gate)
    return list(layers.values())
