"""SSD's counters on `/metrics`. See docs/metrics.md."""

import asyncio
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from vllm_ssd.compat import server
from vllm_ssd.config.options import METHOD
from vllm_ssd.link.counters import MISS_CAUSES

Stats = Mapping[str, Any]

_COUNTERS = {
    "lookups": "Outcomes looked up in the drafter's tree.",
    "hits": "Look-ups whose outcome the drafter had predicted.",
    "late": "Hits whose draft was not ready at the look-up.",
    "timeouts": "Waits for the drafter that ran out.",
    "wait_seconds": "Time that the worker waited for the drafter.",
    "drafts": "Drafts verified, not counting filler.",
    "drafted_tokens": "Draft tokens verified, not counting filler.",
    "side_tokens": "Draft tokens verified in a tree that a chain would not have held.",
    "accepted_tokens": "Draft tokens accepted, not counting filler.",
    "drafter_rounds": "Steps whose outcomes the drafter took in.",
    "drafter_round_seconds": "Time that the drafter spent in passes.",
    "drafter_tokens": "Tokens through the draft model, unused nodes included.",
    "restarts": "Times that the drafter was started again.",
    "drafter_passes": "Passes of the draft model.",
    "steps": "Steps of the target with no prompt in them.",
    "resting_steps": "Those of the steps that had width 0.",
    "verify_seconds": "Time of those steps in the target.",
    "step_seconds": "Time of those steps with their look-ups and waits.",
    "plain_seconds": "Estimated time of plain decoding for those steps' tokens.",
}
_GAUGES = {
    "draft_kv_usage": "Share of the drafter's KV cache in use; 1 is all of it.",
    "drafter_up": "1 while the drafter answers.",
    "width": "The most draft tokens that a request may have in this step.",
    "estimated_speedup": "Speed over plain decoding, estimated for the last 200 steps.",
}
_METRIC_NAMES = {"late": "late_hits", "draft_kv_usage": "draft_kv_cache_usage_perc"}
# An engine answers between steps. In a longer one, a scrape gets the last figures.
_SCRAPE_SECONDS = 1.0


def add_route(app: Any) -> None:
    """A stat-logger plugin would turn stats on for every engine, and sees no worker."""
    from fastapi import Response

    collector = _Collector()

    @app.get("/metrics", include_in_schema=False)
    async def metrics() -> Response:
        await collector.refresh(getattr(app.state, "engine_client", None))
        text = await asyncio.to_thread(generate_latest, server.vllm_registry())
        text += generate_latest(collector)
        return Response(text, media_type=CONTENT_TYPE_LATEST)


class _Collector:
    """Asks the engines at each scrape, so every API server reports the same totals."""

    def __init__(self) -> None:
        self._stats: dict[tuple[str, str], Stats] = {}  # By model name and engine.
        self._asking: asyncio.Task | None = None

    async def refresh(self, llm: Any) -> None:
        spec = llm and llm.vllm_config.speculative_config
        if spec and spec.custom_method == METHOD and llm.log_stats:
            if self._asking is None or self._asking.done():
                self._asking = asyncio.create_task(self._ask(llm))
            await asyncio.wait([self._asking], timeout=_SCRAPE_SECONDS)

    async def _ask(self, llm: Any) -> None:
        model = llm.model_config.served_model_name
        with suppress(Exception):  # A dead engine is vLLM's to report.
            replies = await server.call_every_worker(llm, "ssd_stats")
            self._stats = {
                (model, str(engine)): next(filter(None, ranks))
                for engine, ranks in replies.items()
            }

    def collect(self) -> Iterator[Metric]:
        if not self._stats:
            return
        labels = ["model_name", "engine"]
        for key, text in (_COUNTERS | _GAUGES).items():
            kind = GaugeMetricFamily if key in _GAUGES else CounterMetricFamily
            family = kind(
                f"vllm:ssd_{_METRIC_NAMES.get(key, key)}", text, labels=labels
            )
            for engine, stats in self._stats.items():
                family.add_metric(
                    engine, math.nan if stats[key] is None else stats[key]
                )
            yield family
        misses = CounterMetricFamily(
            "vllm:ssd_misses", "Look-ups that missed.", labels=[*labels, "cause"]
        )
        for engine, stats in self._stats.items():
            for cause in MISS_CAUSES:
                misses.add_metric([*engine, cause], stats[f"misses_{cause}"])
        yield misses
