"""A standalone drafter's `/health` and `/metrics`."""

import asyncio
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from vllm_ssd.fleet.admission import Admission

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
# This port has no key, so its peers get little memory and little time.
_CONNECTIONS, _HEAD_BYTES, _ANSWER_SECONDS = 32, 8192, 5

_Page = Callable[[bytes], tuple[HTTPStatus, str, bytes]]  # From a path.


class Figures:
    def __init__(self) -> None:
        self.sources: tuple[Drafter, Admission] | None = None  # Once it has loaded.

    def collect(self) -> Iterator[Metric]:
        if not self.sources:
            return
        drafter, admission = self.sources
        for name, text, value in (
            ("clients", "Engines that are connected.", len(admission.guests)),
            ("requests", "Requests that are followed.", len(drafter.roster.by_tree)),
            ("kv_cache_usage_perc", "From 0 to 1.", drafter.roster.pool.usage),
        ):
            yield GaugeMetricFamily(_PREFIX + name, text, value)
        for name, text in _TOTALS.items():
            yield CounterMetricFamily(_PREFIX + name, text, drafter.totals[name])
        text = "Times that an engine was turned away."
        refusals = CounterMetricFamily(_PREFIX + "refusals", text, labels=["cause"])
        for cause in _CAUSES:
            refusals.add_metric([cause], admission.refusals[cause])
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

    is_ipv6 = ":" in host
    family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
    try:
        listener = socket.create_server(
            (host, port), family=family, dualstack_ipv6=is_ipv6
        )
    except OSError as error:
        raise OSError(
            f"Cannot serve /health on port {port} of {host}: {error.strerror}."
        ) from None
    listener.setblocking(False)
    server = _accept(listener, page)
    threading.Thread(target=asyncio.run, args=(server,), daemon=True).start()


async def _accept(listener: socket.socket, page: _Page) -> None:
    """The oldest connection gives way, so that idle ones cannot keep a probe out."""
    answers = deque[asyncio.Task]()
    while True:
        with suppress(OSError):
            peer, _ = await asyncio.get_running_loop().sock_accept(listener)
            answers.append(asyncio.create_task(_answer(peer, page)))
        if len(answers) > _CONNECTIONS:
            answers.popleft().cancel()
        await asyncio.sleep(0.001)


async def _answer(peer: socket.socket, page: _Page) -> None:
    loop, head = asyncio.get_running_loop(), b""
    with peer, suppress(OSError, ValueError):
        async with asyncio.timeout(_ANSWER_SECONDS):
            while b"\r\n\r\n" not in head:
                if not (data := await loop.sock_recv(peer, _HEAD_BYTES - len(head))):
                    return
                head += data
            _, target, _ = head.split(maxsplit=2)
            status, kind, body = page(target.partition(b"?")[0])
            lines = f"HTTP/1.0 {status} {status.phrase}\r\nContent-Type: {kind}\r\n\r\n"
            await loop.sock_sendall(peer, lines.encode() + body)
