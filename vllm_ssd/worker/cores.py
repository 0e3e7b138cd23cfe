"""Keeps a CPU target off the drafter's cores, except when it has more use for them."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache

import torch

from vllm_ssd.portable.linear import pacers
from vllm_ssd.worker.placement import Placement


@cache
def _unpinned() -> tuple[set[int], int]:
    """The cores and thread count from before any engine in this process split them."""
    return os.sched_getaffinity(0), torch.get_num_threads()


class TargetCores:
    def __init__(self, placement: Placement, ranks: int, borrows: bool = True) -> None:
        own = set(placement.target_cores)
        self._before = _unpinned()
        threads = min(self._before[1], max(1, placement.target_threads // ranks))
        self._split = (own, threads) if own else None
        self._whole = own | set(placement.cores), self._before[1]
        self._borrows = borrows
        self._current = os.sched_getaffinity(0), torch.get_num_threads()
        self._pacer: Callable[[], None] | None = None

    def borrow(self, borrowed: bool) -> None:
        if self._split:
            self._use(self._whole if borrowed and self._borrows else self._split)

    def borrow_when(self, drafter_is_idle: Callable[[], bool]) -> None:
        """On the portable platform, take them in mid-pass once the table is full."""

        def pace() -> None:
            if self._current == self._split and drafter_is_idle():
                self._use(self._whole)

        if self._split and self._borrows:
            self._pacer = pace
            pacers.append(pace)

    def restore(self) -> None:
        if self._pacer in pacers:
            pacers.remove(self._pacer)
        self._use(self._before)

    def _use(self, setting: tuple[set[int], int]) -> None:
        if setting != self._current:
            cores, threads = self._current = setting
            for thread in os.listdir("/proc/self/task"):
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread), cores)
            torch._C.set_num_threads(threads)  # vLLM's CPU worker disables the alias.
