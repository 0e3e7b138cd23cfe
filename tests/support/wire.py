"""A link in memory, so that a test decides when each end runs."""

from collections import deque
from types import SimpleNamespace

import msgspec

from vllm_ssd.config.options import Options
from vllm_ssd.drafter.loop import Drafter
from vllm_ssd.link.client import DrafterClient
from vllm_ssd.link.messages import Ready, ToDrafter, ToWorker
from vllm_ssd.link.supervisor import Connection
from vllm_ssd.sources.model.proposer import Proposer
from vllm_ssd.trace import Trace
from vllm_ssd.tree.matches import Matches


class Lane:
    """One direction. Each message waits until the time at which it was sent."""

    def __init__(self, kind, clock):
        self._decode, self._clock = msgspec.msgpack.Decoder(kind).decode, clock
        self.queue, self.sent = deque(), 0

    def send(self, *route_and_message):
        self.sent += 1
        self.queue.append(
            (self._clock(), msgspec.msgpack.encode(route_and_message[-1]))
        )

    def take(self, now=0.0):
        taken = []
        while self.queue and self.queue[0][0] <= now:
            taken.append(self._decode(self.queue.popleft()[1]))
        return taken


class Pair:
    """A real proposer and a real drafter. A subclass gives the worker's `receive`."""

    now = drafter_now = 0.0

    def __init__(self, load, model, setting):
        self.load, self.model = load, model
        options = Options.parse(load.options)
        self.supervisor = SimpleNamespace(connection=None, restarts=0)
        ratio = options.verify == "ratio"
        self.client = DrafterClient(self.supervisor, load.vocab_size, ratio)
        matches = Matches(load.vocab_size)
        self.proposer = Proposer(
            self.client, options, setting, matches, Trace("target")
        )
        self.restart()

    def restart(self):
        self.outcomes = channel = Lane(ToDrafter, lambda: self.now)
        self.replies = Lane(ToWorker, lambda: self.drafter_now)
        channel.receive, channel.close = self.receive, lambda: None
        self.drafter = Drafter(self.load, self.model, self.replies)
        ready = Ready("", 0.0, self.model.max_tokens)
        self.supervisor.connection = Connection(0, channel, ready)

    def one_pass(self):
        """False if the drafter rests."""
        self.drafter.follow(
            [(b"", one) for one in self.outcomes.take(self.drafter_now)]
        )
        return self.drafter.work()
