"""Checks and times cases on one device, reusing what they have in common."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass

import torch
from tqdm import tqdm

from linfuse import _native
from linfuse._bench.cases import Case
from linfuse._bench.operands import Operands
from linfuse._bench.timing import GraphTimer, Timer, Timing, WallTimer, least_calls, time_spaced
from linfuse._bench.workload import Rotation, Workload, WrongResult

COLD_BYTES = 200 * 2**20


@dataclass(frozen=True)
class Measurement:
    case: Case
    kernel: str
    """Empty where the planner chose for `add_lora` or `matmul`, which have no `explain`."""
    tiling: str
    timing: Timing


class KernelRefused(ValueError):
    pass


class Workbench:
    """Keeps the operands of the last layer that it saw, so give it cases in order of layer.

    With `between`, each call follows a PyTorch kernel that writes x, whose time is taken off.
    """

    def __init__(
        self, device: torch.device | str, cold_bytes: int = COLD_BYTES, *, between: bool = False
    ) -> None:
        self.device = _native.resolve_device("bench", device)
        if between and self.device.type != "cuda":
            raise ValueError(f"bench: --between is for a GPU, but the device is {self.device}")
        self.between = between
        self.failures: dict[Case, str] = {}
        self.refusals: dict[Case, str] = {}
        self._cold_bytes = cold_bytes
        self._timer: Timer = GraphTimer(self.device) if self.device.type == "cuda" else WallTimer()
        self._operands: dict[torch.dtype, Operands] = {}
        self._baselines: dict[Hashable, float] = {}

    def workload(self, case: Case) -> Workload:
        if any(operands.layer != case.layer for operands in self._operands.values()):
            self._operands.clear()
        dtype = case.op.dtype
        if dtype not in self._operands:
            self._operands[dtype] = Operands(case.layer, dtype, self.device, self._cold_bytes)
        return Workload(case, self._operands[dtype], least_calls(case.is_large))

    def time(self, rotation: Rotation, workload: Workload, between: bool = False) -> Timing:
        large = workload.case.is_large
        if self.between or between:
            return time_spaced(self._timer, rotation, workload.spacer(), large)
        return self._timer(rotation, large)

    def measure(self, case: Case, kernel: str | None = None) -> Measurement:
        """Checks linfuse's result and then times it. Raises WrongResult or KernelRefused."""
        workload = self.workload(case)
        rotation = workload.fused(kernel)
        try:
            result = rotation.call(0)
        except ValueError as error:
            if "cannot run this call" not in str(error):
                raise
            raise KernelRefused(str(error)) from None
        workload.check(result)
        plan = workload.explain(kernel)
        name, tiling = (plan.kernel, plan.tiling) if plan else (kernel or "", "")
        return Measurement(case, name, tiling, self.time(rotation, workload, case.op.between))

    def measure_all(
        self, cases: Iterable[Case], kernel: str | None = None
    ) -> Iterator[Measurement]:
        """Shows progress, and notes in `failures` and `refusals` the cases that it leaves out."""
        for case in tqdm(list(cases), unit="case", leave=False, disable=None):
            try:
                yield self.measure(case, kernel)
            except WrongResult as error:
                self.failures[case] = str(error)
            except KernelRefused as error:
                self.refusals[case] = str(error)

    def base_product_us(self, case: Case) -> float:
        """PyTorch's unquantised product of the case's shape and type."""
        return self._baseline(case, Workload.base_product)

    def read_us(self, case: Case) -> float:
        return self._baseline(case, Workload.plain_read, case.op.format)

    def int8pack_us(self, case: Case) -> float:
        return self._baseline(case, Workload.int8pack_product)

    def unfused_us(self, case: Case) -> float:
        if not case.adapters and not case.gate:
            return self.base_product_us(case)
        form = (case.op.format is None, case.gate, case.adapters, case.rank, case.routing)
        return self._baseline(case, Workload.unfused, form)

    def _baseline(
        self, case: Case, rotation_of: Callable[[Workload], Rotation], form: Hashable = None
    ) -> float:
        key = (rotation_of, case.layer, case.tokens, case.op.dtype, form)
        if key not in self._baselines:
            workload = self.workload(case)
            self._baselines[key] = self.time(rotation_of(workload), workload).median_us
        return self._baselines[key]
