"""What SSD writes to the log: its choices at the start, and then how it is doing."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

from vllm import envs
from vllm.config import VllmConfig

from vllm_ssd.advice import advise, signs
from vllm_ssd.config.placement import Placement
from vllm_ssd.link.counters import MISS_CAUSES, Counters
from vllm_ssd.sources.model.proposer import Proposer

logger = logging.getLogger("vllm.ssd")

_ADVICE_STEPS = 100  # Fewer would judge SSD by one request's first words.


def say_choices(
    config: VllmConfig, where: Placement, proposer: Proposer, has_trees: bool
) -> None:
    """What "auto" means here, for each option that has that value."""
    spec, width = config.speculative_config, config.num_speculative_tokens
    options, steers = spec.ssd_options, spec.speculator_config.steers(config)
    proposer.client.listen()
    chosen = {
        "draft_device": str(where),
        "shape": "tree" if has_trees else "chain",
        "overlap": str(proposer.rule.setting.overlaps).lower(),
        "budget": f"up to {options.most_nodes} nodes",
        "fallback": "waits and rows as they pay" if steers else "waits as they pay",
        "draft_threshold": "none",
        "timeout_ms": f"{1000 * proposer.client.patience(width):.0f} at first",
    }
    autos = [f"{k}: {v}" for k, v in chosen.items() if getattr(options, k) == "auto"]
    choices = "; ".join(autos) or "nothing"
    logger.info("SSD drafts up to %d tokens a step. 'auto' chose %s.", width, choices)


class PeriodicLog:
    """One line at vLLM's own interval while requests decode, and advice when due."""

    def __init__(self) -> None:
        self._interval = envs.VLLM_LOG_STATS_INTERVAL
        self._due = time.monotonic() + self._interval
        self._logged: Mapping[str, Any] = {}
        self._judged: Mapping[str, Any] = {}
        self._advice: str | None = None

    def maybe_write(self, read_stats: Callable[[], Mapping[str, Any]]) -> None:
        if time.monotonic() < self._due:
            return
        stats, self._due = read_stats(), time.monotonic() + self._interval
        new, self._logged = _growth(self._logged, stats), stats
        if new["steps"] or new["lookups"]:
            _write_figures(new, stats)
        if (new := _growth(self._judged, stats))["steps"] >= _ADVICE_STEPS:
            advice, self._judged = advise(signs(new)), stats
            if advice and advice != self._advice:
                logger.warning("%s", advice)
            self._advice = advice


def _growth(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, float]:
    return {f.name: new[f.name] - old.get(f.name, 0) for f in fields(Counters)}


def _write_figures(new: Mapping[str, float], stats: Mapping[str, Any]) -> None:
    speedup = stats["estimated_speedup"]
    logger.info(
        "SSD metrics: Look-ups: %d, Hit rate: %.1f%%, Late hits: %d, Misses: %s, "
        "Waited: %.0f ms, Drafter round: %.1f ms, Draft KV usage: %.1f%%, Restarts: "
        "%d, Drafter: %s, Width: %d, Verification: %.1f ms, Estimated speed-up: %s",
        new["lookups"],
        100 * new["hits"] / max(1, new["lookups"]),
        new["late"],
        ", ".join(f"{new[f'misses_{cause}']} {cause}" for cause in MISS_CAUSES),
        1000 * new["wait_seconds"],
        1000 * new["drafter_round_seconds"] / max(1, new["drafter_rounds"]),
        100 * stats["draft_kv_usage"],
        stats["restarts"],
        "up" if stats["drafter_up"] else "down",
        stats["width"],
        1000 * new["verify_seconds"] / max(1, new["steps"]),
        f"{speedup:.2f}x" if speedup else "unknown",
    )
