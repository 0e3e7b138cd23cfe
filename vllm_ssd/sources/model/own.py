"""A drafter that the worker starts. A restarted one gets its sleep and weights back."""

import logging
import weakref

from vllm_ssd.config import checks
from vllm_ssd.link.client import DrafterClient
from vllm_ssd.link.messages import Load, Reload, Sleep, Wake
from vllm_ssd.link.supervisor import Supervisor
from vllm_ssd.sources.model import launch
from vllm_ssd.sources.model.source import ConnectedSource

logger = logging.getLogger("vllm.ssd")


class OwnSource(ConnectedSource):
    _has_started = _is_asleep = False
    # The checkpoint that the drafter last loaded, and one that it has yet to.
    _loaded: str | None = None
    _wanted: str | None = None

    def wait_until_started(self) -> None:
        if not self._has_started:
            drafter = self._supervisor.wait_until_started()
            self._has_started = True
            logger.info(
                "SSD drafter (pid %d) is ready on %s, with %s.",
                *(drafter.pid, self._where, drafter.ready.memory),
            )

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
        """A drafter that is asleep or down loads the weights when it is back."""
        draft = self._config.speculative_config.draft_model_config
        model = checks.absolute(model)
        if fault := checks.why_not_a_replacement(draft, model):
            return fault
        self._client.listen()
        self._client.finish_chores()
        self._wanted = model
        if self._is_asleep:
            return None
        self._reload(model)
        return self._client.finish_chores()

    def close(self) -> None:
        self._end_drafter()
        self._client.listen()  # It finds the drafter gone, and closes the link.

    def _load_message(self) -> Load:
        return launch.load_message(self._config, self._where)

    def _connect(self) -> DrafterClient:
        load, where = self._load_message(), self._where
        logger.info(
            "SSD drafter is loading %s on %s.", load.engine_args["model"], where
        )
        self._supervisor = Supervisor(load, launch.environment(where), where.cores)
        self._end_drafter = weakref.finalize(self, self._supervisor.close)
        self._client = DrafterClient(self._supervisor, load.vocab_size)
        self._client.on_connect = self._restore
        if where.shares_gpu:
            logger.warning(
                "The SSD drafter does not have %s to itself. Unless CUDA MPS is on, "
                "processes take turns on a GPU, and cannot overlap their work.",
                where,
            )
            self.wait_until_started()  # vLLM measures the free memory next.
        return self._client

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
                self.proposer.drafter_changed()
                logger.info("SSD drafter has the weights of %s.", model)
                return
            if self._loaded == model:  # Or every later drafter would fail on it too.
                self._loaded = None
            logger.warning("SSD drafter could not load %s: %s", model, fault)

        if model:
            self._client.ask(Reload(model), on_end)
