"""A standalone drafter's `/health` and `/metrics`."""

import socket
import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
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

    class Handler(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            path, kind = self.path.partition("?")[0], "text/plain"
            if path == "/metrics":
                status, body, kind = 200, generate_latest(figures), CONTENT_TYPE_LATEST
            elif path == "/health":
                body = state().encode()
                status = 200 if body == b"ok" else 503
            else:
                status, body = 404, b"Try /health or /metrics."
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *args: Any) -> None:
            """Probes would fill the log."""

    class Server(ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = daemon_threads = True

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        raise OSError(
            f"Cannot serve /health on port {port} of {host}: {error.strerror}."
        ) from None
    threading.Thread(target=server.serve_forever, daemon=True).start()
