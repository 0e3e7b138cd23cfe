"""What SSD writes to the log: its choices at the start, and then how it is doing."""

import logging

from vllm.config import VllmConfig

from vllm_ssd.advice import advise, signs
from vllm_ssd.config.placement import Placement
from vllm_ssd.link.counters import MISS_CAUSES
from vllm_ssd.sources.model.proposer import Proposer
from vllm_ssd.sources.periodic import PeriodicLog, Stats, growth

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


class DrafterLog(PeriodicLog):
    """Adds the drafter's figures, and advice when that is due."""

    def __init__(self) -> None:
        super().__init__()
        self._judged: Stats = {}
        self._advice: str | None = None

    def _write(self, new: Stats, stats: Stats) -> None:
        super()._write(new, stats)
        if (unjudged := growth(self._judged, stats))["steps"] >= _ADVICE_STEPS:
            found = signs(unjudged)
            if not stats["drafter_up"]:  # At width 0 no look-up would show it.
                found["down_share"] = 1.0
            advice, self._judged = advise(found), stats
            if advice and advice != self._advice:
                logger.warning("%s", advice)
            self._advice = advice

    def _of_the_source(self, new: Stats, stats: Stats) -> str:
        misses = ", ".join(f"{new[f'misses_{cause}']} {cause}" for cause in MISS_CAUSES)
        round_seconds = new["drafter_round_seconds"] / max(1, new["drafter_rounds"])
        return (
            f"Look-ups: {new['lookups']}, "
            f"Hit rate: {new['hits'] / max(1, new['lookups']):.1%}, "
            f"Late hits: {new['late']}, Misses: {misses}, "
            f"Waited: {1000 * new['wait_seconds']:.0f} ms, "
            f"Drafter round: {1000 * round_seconds:.1f} ms, "
            f"Draft KV usage: {stats['draft_kv_usage']:.1%}, "
            f"Restarts: {stats['restarts']}, "
            f"Drafter: {'up' if stats['drafter_up'] else 'down'}"
        )
