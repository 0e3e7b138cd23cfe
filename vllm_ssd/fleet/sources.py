"""A worker's end of a shared drafter, as its host or as a guest."""

import weakref

from msgspec.structs import replace
from vllm.config import VllmConfig

from vllm_ssd.config.placement import Placement
from vllm_ssd.fleet.address import key_for
from vllm_ssd.fleet.client import Fleet
from vllm_ssd.fleet.dialer import Dialer
from vllm_ssd.fleet.traits import traits_of
from vllm_ssd.link.messages import PROTOCOL, Hello, Invitation, Load
from vllm_ssd.sources.model.own import OwnSource
from vllm_ssd.sources.model.source import ConnectedSource


class HostSource(OwnSource):
    """The replica that starts a drafter, which other replicas then share."""

    def _load_message(self) -> Load:
        load, count = super()._load_message(), self._where.guests
        guests = Invitation(*_meeting(self._config, self._where), count, load.num_slots)
        return replace(load, guests=guests, num_slots=load.num_slots * (1 + count))


class GuestSource(ConnectedSource):
    """Its drafters' sleep and weights are not this worker's to decide."""

    def wait_until_started(self) -> None:
        """Only for the first answer, since the engine serves with or without them."""
        for dialer in self._dialers:
            dialer.has_tried.wait()

    def load(self, model: str) -> str | None:
        """A replica's guests get the weights that their host loads."""
        if self._where.addresses:
            return "it serves other engines too. Restart `vllm-ssd drafter` with them"
        return None

    def close(self) -> None:
        for dialer in self._dialers:
            dialer.close()
        self.proposer.client.listen()

    def _connect(self) -> Fleet:
        config, where = self._config, self._where
        self._dialers = dial(config, where)
        for dialer in self._dialers:
            weakref.finalize(self, dialer.close)
        return Fleet(self._dialers, config.model_config.get_vocab_size())


def dial(config: VllmConfig, where: Placement) -> list[Dialer]:
    """Begins to call each of the engine's drafters."""
    vocab_size = config.model_config.get_vocab_size()
    traits = traits_of(config) if where.addresses else {}
    hello = Hello(PROTOCOL, traits, config.num_speculative_tokens, vocab_size)
    if not where.addresses:
        return [Dialer(*_meeting(config, where), hello, str(where), is_late=True)]
    return [Dialer(one, key_for(one), hello, one) for one in where.addresses]


def _meeting(config: VllmConfig, where: Placement) -> tuple[str, str]:
    """The address and key of a drafter that replicas share. The address is an abstract
    socket, which leaves no file behind."""
    name, key = config.speculative_config.ssd_meeting
    return f"ipc://@vllm-ssd-{name}-{where.host_replica}", key
