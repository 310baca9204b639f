"""Which adapters have a slot on the device: those in use, and then the most recently used."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar


@dataclass(eq=False)
class Tenant:
    slot: int | None = None
    filled: bool = False
    """Whether its slot holds its tensors yet."""
    users: int = 0


_Tenants = TypeVar("_Tenants", bound=Collection[Tenant])


class SlotTable:
    """`tenants` and `option` are what an error calls its tenants and its size."""

    def __init__(self, slots: int, tenants: str, option: str) -> None:
        self.lock = threading.Condition()
        self._slots = slots
        self._tenants = tenants
        self._option = option
        self._free = list(reversed(range(slots)))
        self._placed: list[Tenant] = []  # the least recently used first
        self._holders: list[int] = []  # the thread of each `holding` that is open
        self._waiting: list[int] = []  # threads, in order of arrival

    @contextmanager
    def holding(self, find: Callable[[], _Tenants], *, in_turn: bool = True) -> Iterator[_Tenants]:
        """Gives a slot to each tenant that `find` returns under the lock, and keeps it there.

        It takes all of them at once, when other threads have left enough room and, if `in_turn`,
        those that came earlier have theirs.
        """
        thread = threading.get_ident()
        with self.lock:
            self._waiting.append(thread)
            try:
                while not self._admits(thread, tenants := find(), in_turn):
                    self.lock.wait()
            finally:
                self._waiting.remove(thread)
                self.lock.notify_all()
            for tenant in tenants:
                tenant.users += 1
            for tenant in tenants:
                self._place(tenant)
            self._holders.append(thread)
        try:
            yield tenants
        finally:
            with self.lock:
                for tenant in tenants:
                    tenant.users -= 1
                self._holders.remove(thread)
                self.lock.notify_all()

    def has_free_slot(self) -> bool:
        return bool(self._free)

    def vacate(self, tenant: Tenant) -> int | None:
        """Returns the slot that an idle tenant had. The caller has the lock."""
        slot, tenant.slot, tenant.filled = tenant.slot, None, False
        if slot is not None:
            self._placed.remove(tenant)
            self._free.append(slot)
        return slot

    def _admits(self, thread: int, tenants: Collection[Tenant], in_turn: bool) -> bool:
        # Within a call of its own, a thread could wait for itself, or for one that waits for it.
        is_nested = thread in self._holders
        busy = self._busy_beside(tenants)
        if busy + len(tenants) <= self._slots:
            # Even sharing slots that are held must wait, or such batches could hold them forever.
            return self._waiting[0] == thread or is_nested or not tenants or not in_turn
        if len(tenants) > self._slots or is_nested:
            held = f", and running batches hold {busy}" * (len(tenants) <= self._slots)
            raise ValueError(
                f"the batch uses {len(tenants)} {self._tenants}{held}, but the model has "
                f"{self._slots} {self._option}; split the batch or raise load_model's "
                f"{self._option}"
            )
        return False

    def _busy_beside(self, tenants: Collection[Tenant]) -> int:
        return sum(other.users > 0 and other not in tenants for other in self._placed)

    def _place(self, tenant: Tenant) -> None:
        if tenant.slot is not None:
            self._placed.remove(tenant)
        else:
            if not self._free:
                self.vacate(next(other for other in self._placed if other.users == 0))
            tenant.slot = self._free.pop()
        self._placed.append(tenant)
