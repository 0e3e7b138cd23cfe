"""A link in memory, so that its owner decides when each end runs."""

from collections import deque
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import msgspec

from vllm_ssd.config.options import Options
from vllm_ssd.control.rule import Setting
from vllm_ssd.drafter import loop
from vllm_ssd.link import client
from vllm_ssd.link.messages import Load, Ready, ToDrafter, ToWorker
from vllm_ssd.link.supervisor import Connection
from vllm_ssd.sources.model import proposer
from vllm_ssd.trace import Trace
from vllm_ssd.tree.matches import Matches


class Lane:
    """One direction. Each message waits until the time at which it was sent."""

    def __init__(self, kind: Any, clock: Callable[[], float]) -> None:
        self._decode, self._clock = msgspec.msgpack.Decoder(kind).decode, clock
        self.queue, self.sent = deque[tuple[float, bytes]](), 0

    def send(self, *route_and_message: Any) -> None:
        self.sent += 1
        body = msgspec.msgpack.encode(route_and_message[-1])
        self.queue.append((self._clock(), body))

    def take(self, now: float = 0.0) -> list[Any]:
        taken = []
        while self.queue and self.queue[0][0] <= now:
            taken.append(self._decode(self.queue.popleft()[1]))
        return taken


class Pair:
    """A real proposer and a real drafter. A subclass gives the worker's `receive`."""

    now = drafter_now = 0.0

    def __init__(
        self, load: Load, options: Options, model: Any, setting: Setting
    ) -> None:
        for module, name in ((loop, "drafter_now"), (proposer, "now"), (client, "now")):
            clock = SimpleNamespace(monotonic=lambda at=name: float(getattr(self, at)))
            vars(module)["time"] = clock
        self.load, self.model = load, model
        self.supervisor: Any = SimpleNamespace(connection=None, restarts=0)
        self.client = client.DrafterClient(self.supervisor, load.vocab_size, False)
        matches = Matches(load.vocab_size)
        self.proposer = proposer.Proposer(
            self.client, options, setting, matches, Trace("target")
        )
        self.restart()

    def receive(self, timeout: float = 0.0) -> list[Any]:
        raise NotImplementedError

    def restart(self) -> None:
        self.outcomes: Any = Lane(ToDrafter, lambda: self.now)
        self.replies: Any = Lane(ToWorker, lambda: self.drafter_now)
        self.outcomes.receive, self.outcomes.close = self.receive, lambda: None
        self.drafter = loop.Drafter(self.load, self.model, self.replies)
        ready = Ready("", 0.0, self.model.max_tokens)
        self.supervisor.connection = Connection(0, self.outcomes, ready)

    def load_draft(self) -> None:
        """The rule is not told of new weights."""

    def one_pass(self) -> bool:
        """False if the drafter rests."""
        messages = self.outcomes.take(self.drafter_now)
        self.drafter.follow([(b"", one) for one in messages])
        return self.drafter.work()
