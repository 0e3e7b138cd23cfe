"""A link in memory, so that its owner decides when each end runs."""

from collections import deque
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import msgspec

from vllm_ssd.control.rule import Setting
from vllm_ssd.drafter.loop import Drafter
from vllm_ssd.drafter.start import make_grower
from vllm_ssd.link.client import DrafterClient
from vllm_ssd.link.messages import Load, Ready, ToDrafter, ToWorker
from vllm_ssd.link.supervisor import Connection
from vllm_ssd.paper.proposer import proposer_class
from vllm_ssd.sources.model.proposer import Proposer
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
    outcomes: Any  # The lane to the drafter, which also stands in for a `Channel`.
    replies: Any

    def __init__(
        self, load: Load, model: Any, setting: Setting, kind: Any = None
    ) -> None:
        """`kind` may give another class of proposer than the options ask for."""
        self.load, self.model, clock = load, model, lambda: float(self.now)
        self.supervisor: Any = SimpleNamespace(connection=None, restarts=0)
        self.client = DrafterClient(self.supervisor, load.vocab_size, clock)
        kind, matches = kind or proposer_class(load.options), Matches(load.vocab_size)
        self.proposer: Proposer = kind(
            self.client, load.options, setting, matches, Trace("target"), clock=clock
        )
        self.restart()

    def receive(self, timeout: float = 0.0) -> list[Any]:
        raise NotImplementedError

    def restart(self) -> None:
        self.outcomes = Lane(ToDrafter, lambda: self.now)
        self.replies = Lane(ToWorker, lambda: self.drafter_now)
        self.outcomes.receive, self.outcomes.close = self.receive, lambda: None
        grower = make_grower(self.model.limits, self.load.options)
        parts = self.load, self.model, grower, self.replies
        self.drafter = Drafter(*parts, clock=lambda: float(self.drafter_now))
        ready = Ready("", 0.0, self.model.max_tokens)
        self.supervisor.connection = Connection(0, self.outcomes, ready)

    def load_draft(self) -> None:
        """What new weights make each end forget."""
        self.drafter.grower.forget_calibration()
        self.proposer.drafter_changed()

    def one_pass(self) -> bool:
        """False if the drafter rests."""
        messages = self.outcomes.take(self.drafter_now)
        self.drafter.follow([(b"", one) for one in messages])
        return self.drafter.work()
