"""How fast the machine is just now, whatever engine is about to run on it."""

import hashlib
import time
from concurrent.futures import ThreadPoolExecutor

_SECONDS = 0.2  # Long enough for the kernel to share the cores out.
_BLOCK = bytes(1 << 16)


def machine_speed(threads: int) -> float:
    """Blocks hashed a second by the slowest thread, which sets an engine's pace too."""
    end = time.perf_counter() + _SECONDS

    def count_blocks(_: int) -> int:
        count = 0
        while time.perf_counter() < end:
            hashlib.blake2b(_BLOCK)  # This releases the GIL.
            count += 1
        return count

    with ThreadPoolExecutor(threads) as pool:
        return max(1, min(pool.map(count_blocks, range(threads)))) / _SECONDS
