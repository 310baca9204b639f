"""Checks and times the kernels beside PyTorch and the recorded peers.

To time a case from a script:

    bench = Workbench("cuda")
    case = Case(OPS["layer_w8a16"], LLAMA_3_8B["qkv"], tokens=16, adapters=8, rank=16)
    print(bench.measure(case, kernel=None).timing.median_us / case.floor_us)

A `Workbench` keeps the operands of the last layer that it saw, so order cases by layer.
"""

from linfuse.bench.cases import LLAMA_3_8B, OPS, Case, Layer
from linfuse.bench.recorded import recorded_peers
from linfuse.bench.workbench import Measurement, Workbench

__all__ = ["LLAMA_3_8B", "OPS", "Case", "Layer", "Measurement", "Workbench", "recorded_peers"]
