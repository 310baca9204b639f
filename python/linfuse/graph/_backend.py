"""The back end of `torch.compile(module, backend="linfuse")`."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from linfuse import _native, _torch_private
from linfuse.graph import _fx_nodes, _report
from linfuse.graph._fx_rewrite import can_rewrite, rewrite
from linfuse.graph._fx_translate import NEEDS_GRADIENTS, PRODUCTS, Translation
from linfuse.graph._graph import Value
from linfuse.graph._program import Program


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    """Fuses the linear layers, and gives Inductor the rest with its own `mode` and `options`."""
    settings = {**(_torch_private.inductor_options(mode) if mode else {}), **(options or {})}
    report = fuse(module)
    compiled = _torch_private.compile_with_inductor(module, example_inputs, settings)
    _report.reports.append(report)  # not before, as Inductor may make Dynamo start again
    return compiled


def fuse(module: fx.GraphModule) -> _report.CompileReport:
    """Changes `module`, which Dynamo traced, in place."""
    products = [node for node in module.graph.nodes if _fx_nodes.operation_of(node) in PRODUCTS]
    devices = {t.device for t in map(_fx_nodes.float_tensor, products) if t is not None}
    gpus = [d for d in devices if d.type == "cuda" and _native.default_device() == "cuda"]
    device = min(gpus, key=str, default=torch.device("cpu"))

    translation = Translation(module.graph, device)
    if NEEDS_GRADIENTS in translation.skipped.values():
        warnings.warn(f"linfuse leaves linear layers unfused, as {NEEDS_GRADIENTS}", stacklevel=2)
    program = Program(translation.graph, device=device)
    rewrite(module.graph, translation, program)
    module.recompile()
    return _report_of(translation, program)


def _report_of(translation: Translation, program: Program) -> _report.CompileReport:
    def name(value: Value) -> str:
        return _fx_nodes.describe(translation.nodes[value.index])

    def in_fx_terms(reason: str) -> str:
        return re.sub(r"%(\d+) \(.*?\)", lambda m: translation.nodes[int(m[1])].name, reason)

    fused = []
    refused = [(_fx_nodes.describe(node), why) for node, why in translation.skipped.items()]
    for partition in program.partitions:
        if can_rewrite(translation, partition):
            fused.append((partition.pattern, tuple(dict.fromkeys(map(name, partition.nodes)))))
        else:
            refused.append((name(partition.outputs[0]), "only a part of this node could be fused"))
    for refusal in program.refusals:
        form = f"not as {refusal.pattern}: " if refusal.pattern else ""
        refused.append((name(refusal.node), form + in_fx_terms(refusal.reason)))
    return _report.CompileReport(tuple(fused), tuple(dict.fromkeys(refused)))
