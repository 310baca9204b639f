"""What `torch.compile(..., backend="linfuse")` fused, and what it did not and why."""

from collections import deque
from dataclasses import dataclass

_MOST_GRAPHS = 256


@dataclass(frozen=True)
class CompileReport:
    """Nodes go by their names in the FX graph, after the module that made them."""

    fused: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """The pattern and the nodes of each fused call."""
    refused: tuple[tuple[str, str], ...] = ()
    """A node, and why it was not fused, or not further."""

    def __str__(self) -> str:
        return "\n".join(
            [
                f"{len(self.fused)} fused calls",
                *(f"  {pattern}: {', '.join(nodes)}" for pattern, nodes in self.fused),
                f"{len(self.refused)} refusals",
                *(f"  {node}: {reason}" for node, reason in self.refused),
            ]
        )


reports: deque[CompileReport] = deque(maxlen=_MOST_GRAPHS)


def compile_report() -> CompileReport:
    """Covers the graphs compiled since the last report, up to the latest 256.

    PyTorch compiles when a module is first called, so ask after that.
    """
    taken = [reports.popleft() for _ in range(len(reports))]
    return CompileReport(
        tuple(fused for report in taken for fused in report.fused),
        tuple(refused for report in taken for refused in report.refused),
    )
