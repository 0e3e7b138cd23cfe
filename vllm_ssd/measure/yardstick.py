"""How fast the machine is just now, whatever engine is about to run on it."""

import hashlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import numpy as np

_SECONDS = 0.2  # Long enough for the kernel to share the cores out.
_BLOCK = bytes(1 << 16)
_MEBIBYTES = 256  # More than a CPU's caches hold.


class Speeds(NamedTuple):
    """Those of the slowest thread, which sets an engine's pace too."""

    machine: float  # Blocks hashed a second.
    # MiB read a second. Other tenants change this alone, and decoding is bound by it.
    memory: float


def machine_speeds(threads: int) -> Speeds:
    rows = _memory()

    def read(thread: int, count: int) -> object:
        return rows[(thread * len(rows) // threads + count) % len(rows)].max()

    return Speeds(
        _rate(lambda *_: hashlib.blake2b(_BLOCK), threads), _rate(read, threads)
    )


@cache
def _memory() -> np.ndarray:
    return np.ones((_MEBIBYTES, 1 << 18), np.int32)


def _rate(work: Callable[[int, int], object], threads: int) -> float:
    """`work` gets a thread's number and count, and must release the GIL."""
    end = time.perf_counter() + _SECONDS

    def count_calls(thread: int) -> int:
        count = 0
        while time.perf_counter() < end:
            work(thread, count)
            count += 1
        return count

    with ThreadPoolExecutor(threads) as pool:
        return max(1, min(pool.map(count_calls, range(threads)))) / _SECONDS
