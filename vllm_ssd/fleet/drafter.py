"""A drafter that serves guests: workers that did not start it."""

from vllm_ssd.drafter.clients import Client
from vllm_ssd.drafter.loop import Drafter, Heard
from vllm_ssd.fleet.admission import Admission
from vllm_ssd.fleet.fairness import FairRoster, FairTurns
from vllm_ssd.link.messages import Leave, Message


class SharedDrafter(Drafter):
    roster_class, turns_class = FairRoster, FairTurns
    admission: Admission  # It is set before the drafter runs.

    def _receive(self, timeout: float) -> Heard:
        return self.admission.admit(super()._receive(timeout))

    def _take(self, client: Client, message: Message) -> None:
        super()._take(client, message)
        if isinstance(message, Leave):
            for name in [one.name for one in self.roster if one.name[0] == client.name]:
                self._remove(name)
            self.clients.remove(client)
