"""A graph cut into partitions, each of which is one call of `linear` or `matmul`."""

from dataclasses import dataclass

import torch

from linfuse import _native
from linfuse._owner import Owner
from linfuse.graph._graph import Graph, Value

_TARGETS = {"native": 0, "cublas": 1, None: 2}


@dataclass(frozen=True)
class Partition:
    pattern: str
    nodes: tuple[Value, ...]
    """Those that it replaces."""
    inputs: tuple[Value, ...]
    """What it is given at run time."""
    constants: tuple[Value, ...]
    """Those that are bound into it."""
    outputs: tuple[Value, ...]


@dataclass(frozen=True)
class Refusal:
    node: Value
    pattern: str
    """Empty if no pattern has the node's form."""
    reason: str


class Program(Owner):
    """The partitions of `graph` as it is now, in its order.

    Args:
        target: "native" for whatever linfuse can run, "cublas" for the decisions of TVM's cuBLAS
            offload, or None for no partitions.
        device: where it is to run; by default, PyTorch's default device.
        bind_constants: keeps constants inside partitions, where weights are packed.

    Attributes:
        refusals: why nodes were not fused, or not further.
        leftovers: the nodes that still run by themselves.
    """

    def __init__(
        self,
        graph: Graph,
        target: str | None = "native",
        *,
        device: torch.device | str | int | None = None,
        bind_constants: bool = True,
    ) -> None:
        name = "partition"
        if not isinstance(graph, Graph):
            raise TypeError(f"{name}: graph is a {type(graph).__name__}, expected a Graph")
        number = _native.enum_value(name, "target", target, _TARGETS)
        chosen = torch.get_default_device() if device is None else device
        self.device = _native.resolve_device(name, chosen)
        self._cuda_index = self.device.index if self.device.type == "cuda" else -1
        self._graph = graph
        handle, count, leftovers = _native.call(
            _native.ops.program_create, graph._handle, number, self._cuda_index, bind_constants
        )
        self._own(handle, _native.ops.program_destroy)

        self.partitions = tuple(self._partition(index) for index in range(count))
        self.leftovers = self._values(leftovers)
        nodes, *texts = _native.ops.program_refusals(self._handle)
        self.refusals = tuple(map(Refusal, self._values(nodes), *texts))

    def graphviz(self) -> str:
        return str(_native.ops.program_text(self._handle, True))

    def __str__(self) -> str:
        return str(_native.ops.program_text(self._handle, False))

    def _partition(self, index: int) -> Partition:
        pattern, *lists = _native.ops.program_partition(self._handle, index)
        return Partition(pattern, *map(self._values, lists))

    def _values(self, indices: list[int]) -> tuple[Value, ...]:
        return tuple(Value(self._graph, index) for index in indices)
