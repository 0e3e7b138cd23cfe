"""A standalone drafter's `/health` and `/metrics`."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from vllm_ssd.drafter.door import Door

if TYPE_CHECKING:
    from vllm_ssd.drafter.loop import Drafter

_PREFIX = "vllm:ssd_shared_"
_TOTALS = {
    "rounds": "Steps whose outcomes were taken in.",
    "passes": "Passes of the draft model.",
    "rows": "Tokens through the draft model.",
    "busy_seconds": "Time at work, on passes and on messages.",
    "model_seconds": "The part of that time that the model took.",
}
_CAUSES = ("mismatch", "full", "message", "silence")
# This port has no key, so a peer gets little memory and little time.
_HEAD_BYTES, _ANSWER_SECONDS = 8192, 5


class Figures:
    def __init__(self) -> None:
        self.sources: tuple[Drafter, Door] | None = None  # Once it has loaded.

    def collect(self) -> Iterator[Metric]:
        if not self.sources:
            return
        drafter, door = self.sources
        for name, text, value in (
            ("clients", "Engines that are connected.", len(door.guests)),
            ("requests", "Requests that are followed.", len(drafter.roster.by_tree)),
            ("kv_cache_usage_perc", "From 0 to 1.", drafter.roster.pool.usage),
        ):
            yield GaugeMetricFamily(_PREFIX + name, text, value)
        for name, text in _TOTALS.items():
            yield CounterMetricFamily(_PREFIX + name, text, drafter.totals[name])
        text = "Times that an engine was turned away."
        refusals = CounterMetricFamily(_PREFIX + "refusals", text, labels=["cause"])
        for cause in _CAUSES:
            refusals.add_metric([cause], door.refusals[cause])
        yield refusals


def serve(host: str, port: int, state: Callable[[], str], figures: Any) -> None:
    """In a thread, until the process ends. Only the state "ok" is healthy."""

    def page(path: bytes) -> tuple[HTTPStatus, str, bytes]:
        if path == b"/metrics":
            return HTTPStatus.OK, CONTENT_TYPE_LATEST, generate_latest(figures)
        if path != b"/health":
            return HTTPStatus.NOT_FOUND, "text/plain", b"Try /health or /metrics."
        word = state()
        status = HTTPStatus.OK if word == "ok" else HTTPStatus.SERVICE_UNAVAILABLE
        return status, "text/plain", word.encode()

    async def answer(
        reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        faults = OSError, EOFError, ValueError, asyncio.LimitOverrunError
        with closing(writer), suppress(*faults):
            head = await asyncio.wait_for(
                reader.readuntil(b"\r\n\r\n"), _ANSWER_SECONDS
            )
            _, target, _ = head.split(maxsplit=2)
            status, kind, body = page(target.partition(b"?")[0])
            lines = f"HTTP/1.0 {status} {status.phrase}\r\nContent-Type: {kind}\r\n\r\n"
            writer.write(lines.encode() + body)

    loop = asyncio.new_event_loop()
    try:
        server = asyncio.start_server(answer, host, port, limit=_HEAD_BYTES)
        loop.run_until_complete(server)
    except OSError as error:
        raise OSError(
            f"Cannot serve /health on port {port} of {host}: {error.strerror}."
        ) from None
    threading.Thread(target=loop.run_forever, daemon=True).start()
