"""The drafter's sleep and its weights, which a restarted drafter gets back."""

import logging

from vllm_ssd.link.client import DrafterClient
from vllm_ssd.link.messages import Reload, Sleep, Wake
from vllm_ssd.link.supervisor import Supervisor

logger = logging.getLogger("vllm.ssd")


class Upkeep:
    def __init__(self, client: DrafterClient, supervisor: Supervisor) -> None:
        self._client, self._supervisor = client, supervisor
        self._is_asleep = False
        # The checkpoint that the drafter last loaded, and one that it has yet to.
        self._loaded: str | None = None
        self._wanted: str | None = None
        client.on_connect = self._restore

    def sleep(self) -> None:
        self._supervisor.may_start.clear()  # A new drafter would take the memory back.
        self._client.listen()
        if not self._is_asleep:
            self._is_asleep = True
            self._client.ask(Sleep())
        self._client.finish_chores()

    def wake(self) -> None:
        self._client.listen()
        self._supervisor.may_start.set()
        if self._is_asleep:
            self._is_asleep = False
            self._client.ask(Wake())
            self._reload(self._wanted)
            self._client.finish_chores()

    def load(self, model: str) -> str | None:
        """Gives the error, if there is one. A drafter that is asleep or down loads the
        weights when it is back."""
        self._client.listen()
        self._client.finish_chores()
        self._wanted = model
        if self._is_asleep:
            return None
        self._reload(model)
        return self._client.finish_chores()

    def _restore(self) -> None:
        self._wanted = self._wanted or self._loaded
        if self._is_asleep:
            self._client.ask(Sleep())
        else:
            self._reload(self._wanted)

    def _reload(self, model: str | None) -> None:
        def on_end(fault: str | None) -> None:
            self._wanted = None
            if not fault:
                self._loaded = model
                logger.info("SSD drafter has the weights of %s.", model)
                return
            if self._loaded == model:  # Or every later drafter would fail on it too.
                self._loaded = None
            logger.warning("SSD drafter could not load %s: %s", model, fault)

        if model:
            self._client.ask(Reload(model), on_end)
