"""Linear layers whose weight and adapters are split over the ranks of a process group."""

from linfuse.distributed._layers import ColumnParallelLinear, RowParallelLinear

__all__ = ["ColumnParallelLinear", "RowParallelLinear"]
