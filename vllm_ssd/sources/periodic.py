"""The line that SSD logs at vLLM's own interval while requests decode."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

from vllm import envs

from vllm_ssd.link.counters import Counters

logger = logging.getLogger("vllm.ssd")

Stats = Mapping[str, Any]


class PeriodicLog:
    def __init__(self) -> None:
        self._interval = envs.VLLM_LOG_STATS_INTERVAL
        self._due = time.monotonic() + self._interval
        self._logged: Stats = {}

    def maybe_write(self, read_stats: Callable[[], Stats]) -> None:
        if time.monotonic() >= self._due:
            stats, self._due = read_stats(), time.monotonic() + self._interval
            self._write(growth(self._logged, stats), stats)
            self._logged = stats

    def _write(self, new: Stats, stats: Stats) -> None:
        if new["steps"] or new["lookups"]:
            speedup = stats["estimated_speedup"]
            logger.info(
                "SSD metrics: %s, Width: %d, Verification: %.1f ms, "
                "Estimated speed-up: %s",
                self._of_the_source(new, stats),
                stats["width"],
                1000 * new["verify_seconds"] / max(1, new["steps"]),
                f"{speedup:.2f}x" if speedup else "unknown",
            )

    def _of_the_source(self, new: Stats, stats: Stats) -> str:
        return f"Drafted: {new['drafted_tokens']}, Accepted: {new['accepted_tokens']}"


def growth(old: Stats, new: Stats) -> dict[str, float]:
    return {f.name: new[f.name] - old.get(f.name, 0) for f in fields(Counters)}
