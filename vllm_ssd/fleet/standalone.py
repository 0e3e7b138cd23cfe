"""The life of a drafter that no worker started: it loads, serves, and drains."""

import logging
import math
import signal
import time

from vllm_ssd.fleet import monitor
from vllm_ssd.fleet.address import host_and_port, key_origin
from vllm_ssd.fleet.channel import open_to_guests
from vllm_ssd.link.channel import Listener
from vllm_ssd.link.messages import Load
from vllm_ssd.link.supervisor import hang_seconds

logger = logging.getLogger("vllm.ssd")


class Standalone:
    def __init__(
        self, address: str, key: str, http_port: int, drain_seconds: float
    ) -> None:
        """Both ports are tried now, so that one in use is found before a long load."""
        trial = Listener()
        open_to_guests(trial, address, key)
        trial.close()
        self._drain_seconds, self._figures = drain_seconds, monitor.Figures()
        self._hung_at = self._ends_at = math.inf
        monitor.serve(host_and_port(address)[0], http_port, self._state, self._figures)

    def run(self, load: Load) -> None:
        from vllm_ssd.drafter.start import started
        from vllm_ssd.fleet.drafter import SharedDrafter

        listener = Listener()
        with started(load, listener, None) as (drafter, ready):
            assert isinstance(drafter, SharedDrafter) and load.guests
            admission, patience = drafter.admission, hang_seconds(ready)

            def goes_on() -> bool:
                self._hung_at = time.monotonic() + patience
                if self._ends_at == math.inf:
                    return True
                if not admission.is_draining:
                    admission.drain()
                    logger.info("SSD drafter ends once its requests have.")
                return bool(drafter.roster.by_tree) and time.monotonic() < self._ends_at

            signal.signal(signal.SIGTERM, lambda *_: self._begin_to_drain())
            self._figures.sources = drafter, admission
            logger.info(
                "SSD drafter is ready at %s, with %s. It has %s.",
                load.guests.address,
                ready.memory,
                key_origin(),
            )
            try:
                drafter.run(goes_on)
            finally:
                listener.close()

    def _begin_to_drain(self) -> None:
        self._ends_at = min(self._ends_at, time.monotonic() + self._drain_seconds)

    def _state(self) -> str:
        if not self._figures.sources:
            return "loading"
        if self._ends_at < math.inf:
            return "draining"
        return "hung" if time.monotonic() > self._hung_at else "ok"
