"""Keeps a CPU target off the drafter's cores, except when it has more use for them."""

from collections.abc import Callable
from functools import cache

from vllm_ssd.config.placement import Placement
from vllm_ssd.portable.cores import Cores, CoreSwitch, current_cores
from vllm_ssd.portable.linear import pacers


@cache
def _unpinned() -> Cores:
    """The cores and thread count from before any engine in this process split them."""
    return current_cores()


class TargetCores:
    def __init__(self, placement: Placement, ranks: int, borrows: bool = True) -> None:
        own = set(placement.target_cores)
        self._before = _unpinned()
        threads = min(self._before[1], max(1, placement.target_threads // ranks))
        self._split = (own, threads) if own else None
        self._whole = own | set(placement.cores), self._before[1]
        self._borrows = borrows
        self._switch = CoreSwitch()
        self._pacer: Callable[[], None] | None = None

    def borrow(self, borrowed: bool) -> None:
        if self._split:
            self._switch.use(self._whole if borrowed and self._borrows else self._split)

    def borrow_when(self, drafter_is_idle: Callable[[], bool]) -> None:
        """On the portable platform, take them in mid-pass once the drafter rests."""

        def pace() -> None:
            if self._switch.current == self._split and drafter_is_idle():
                self._switch.use(self._whole)

        if self._split and self._borrows:
            self._pacer = pace
            pacers.append(pace)

    def restore(self) -> None:
        if self._pacer in pacers:
            pacers.remove(self._pacer)
        self._switch.use(self._before)
