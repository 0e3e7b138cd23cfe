"""A shared drafter with a made-up model, and workers that follow made-up texts."""

import threading
import time

from support.engines import wait_for
from support.made_up import VOCAB, model_for, text
from support.server import free_port
from vllm_ssd.config.options import Options
from vllm_ssd.control.rule import Setting
from vllm_ssd.fleet.admission import Admission
from vllm_ssd.fleet.client import Fleet
from vllm_ssd.fleet.dialer import Dialer
from vllm_ssd.fleet.drafter import SharedDrafter
from vllm_ssd.link.channel import Listener
from vllm_ssd.link.messages import PROTOCOL, Hello, Invitation, Load, Ready, Sampling
from vllm_ssd.link.request import Request
from vllm_ssd.measure.replay import accepted_rows
from vllm_ssd.paper.proposer import FixedProposer
from vllm_ssd.sources.model.meter import Verified
from vllm_ssd.sources.speedup import StepSize
from vllm_ssd.trace import Trace
from vllm_ssd.tree.grower import Grower
from vllm_ssd.tree.matches import Matches

K, MAX_LEN, TRAITS = 4, 500, {"tokenizer": "ours", "verify": "coupled"}
SECRET = "0123456789abcdef" * 2
HELLO = Hello(PROTOCOL, TRAITS, K, VOCAB)


def shared_load(address="", key=SECRET, clients=3, requests=2):
    guests = Invitation(address, key, clients, requests, TRAITS)
    return Load({}, Options(), clients * requests, K, 0, VOCAB, False, guests=guests)


class Shared:
    """In a thread, on loopback."""

    def __init__(self, address=None, **invitation):
        self.address = address or f"tcp://127.0.0.1:{free_port()}"
        load, self._listener = shared_load(self.address, **invitation), Listener()
        model = model_for(load, is_gpu=True)
        grower = Grower(model.limits, True)
        self.drafter = SharedDrafter(load, model, grower, self._listener)
        self.admission = Admission(load, Ready("", 1.0, 256), MAX_LEN, self._listener)
        self.drafter.admission = self.admission
        self.drains = self._ends = False
        self._thread = threading.Thread(target=self.drafter.run, args=(self._goes_on,))
        self._thread.start()

    def _goes_on(self):
        if self.drains and not self.admission.is_draining:
            self.admission.drain()
        return not self._ends

    def close(self):
        if not self._ends:
            assert self._thread.is_alive()
            self._ends = True
            self._thread.join()
            self._listener.close()


class Worker:
    """It waits for whole drafts, so that what it is served does not depend on time."""

    def __init__(self, *addresses, key=SECRET, hello=HELLO, dialers=None):
        self.dialers = dialers or [Dialer(one, key, hello, one) for one in addresses]
        self.client, self.seeds = Fleet(self.dialers, VOCAB), {}
        self.proposer = FixedProposer(
            self.client,
            Options(
                fallback="wait", staged=False, timeout_ms=50 if dialers else 30_000
            ),
            Setting(K, 32, True, True, 0.0, 100, 100),
            Matches(VOCAB),
            Trace("target"),
        )

    def connected(self):
        wait_for(lambda: all(one.connection for one in self.dialers), 30)
        return self

    def add(self, seed, length=20):
        self.seeds[slot := len(self.seeds)] = seed
        request = Request(text(seed)[0][:length], Sampling(0.0, seed), started=True)
        self.proposer.add(slot, request)
        return request

    def step(self):
        """Gives the length of each request's next draft."""
        batch = []
        for slot, request in self.proposer.requests.items():
            truth = text(self.seeds[slot])[0][len(request.tokens) :][: K + 1]
            accepted = len(accepted_rows(request.draft, truth))
            new, rows = truth[: accepted + 1], len(request.draft)
            batch.append(Verified(slot, new, accepted, rows, self.seeds[slot]))
        return self.proposer.propose(batch, StepSize(1, 1), K).counts.tolist()

    def step_until(self, lengths):
        deadline = time.monotonic() + 30
        while (found := self.step()) != lengths:
            assert time.monotonic() < deadline, found
            time.sleep(0.2)

    def close(self):
        for dialer in self.dialers:
            dialer.close()
