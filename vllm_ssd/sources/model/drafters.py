"""The worker's drafter: one that it starts, or shared ones that it calls."""

import logging

from msgspec.structs import replace
from vllm.config import VllmConfig

from vllm_ssd.config import checks
from vllm_ssd.config.options import Options
from vllm_ssd.fleet.address import key_for
from vllm_ssd.fleet.client import Fleet
from vllm_ssd.fleet.dialer import Dialer
from vllm_ssd.fleet.traits import traits_of
from vllm_ssd.link.client import DrafterClient
from vllm_ssd.link.messages import PROTOCOL, Hello, Invitation
from vllm_ssd.link.supervisor import Supervisor
from vllm_ssd.link.upkeep import Upkeep
from vllm_ssd.sources.model import launch
from vllm_ssd.worker.placement import Placement

logger = logging.getLogger("vllm.ssd")


class OwnDrafter:
    def __init__(self, config: VllmConfig, options: Options, where: Placement) -> None:
        load = launch.load_message(config, options, where)
        if where.guests:
            guests = Invitation(*_meeting(config, where), where.guests, load.num_slots)
            slots = load.num_slots * (1 + where.guests)
            load = replace(load, guests=guests, num_slots=slots)
        self._draft, self._where = config.speculative_config.draft_model_config, where
        logger.info("SSD drafter is loading %s on %s.", self._draft.model, where)
        self._supervisor = Supervisor(load, launch.environment(where), where.cores)
        ratio = options.verify == "ratio"
        self.client = DrafterClient(self._supervisor, load.vocab_size, ratio)
        self._upkeep = Upkeep(self.client, self._supervisor)
        self.sleep, self.wake = self._upkeep.sleep, self._upkeep.wake
        self.close, self._has_started = self._supervisor.close, False

    def wait_until_started(self) -> None:
        if not self._has_started:
            drafter = self._supervisor.wait_until_started()
            self._has_started = True
            logger.info(
                "SSD drafter (pid %d) is ready on %s, with %s.",
                *(drafter.pid, self._where, drafter.ready.memory),
            )

    def load(self, model: str) -> str | None:
        """Gives the error, if there is one."""
        fault = checks.why_not_a_replacement(self._draft, model)
        return fault or self._upkeep.load(model)


class SharedDrafters:
    """Their sleep and their weights are not this worker's to decide."""

    def __init__(self, config: VllmConfig, options: Options, where: Placement) -> None:
        vocab_size, self._where = config.model_config.get_vocab_size(), where
        hello = Hello(
            PROTOCOL,
            traits_of(config, options) if where.addresses else {},
            config.num_speculative_tokens,
            vocab_size,
        )
        self._dialers = [
            Dialer(address, key_for(address), hello, address)
            for address in where.addresses
        ] or [Dialer(*_meeting(config, where), hello, str(where), is_late=True)]
        self.client = Fleet(self._dialers, vocab_size, options.verify == "ratio")

    def wait_until_started(self) -> None:
        """Only for the first answer, since the engine serves with or without them."""
        for dialer in self._dialers:
            dialer.has_tried.wait()

    def sleep(self) -> None:
        pass

    def wake(self) -> None:
        pass

    def load(self, model: str) -> str | None:
        """A replica's guests get the weights that their host loads."""
        if self._where.addresses:
            return "it serves other engines too. Restart `vllm-ssd drafter` with them"
        return None

    def close(self) -> None:
        for dialer in self._dialers:
            dialer.close()


def _meeting(config: VllmConfig, where: Placement) -> tuple[str, str]:
    """The address and key of a drafter that replicas share. The address is an abstract
    socket, which leaves no file behind."""
    name, key = config.speculative_config.ssd_meeting
    return f"ipc://@vllm-ssd-{name}-{where.host_replica}", key
