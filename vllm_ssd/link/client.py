"""The worker's end of the link. It checks what it hears, and outlives any drafter."""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any, Protocol

import numpy as np

from vllm_ssd.link.channel import LinkError
from vllm_ssd.link.counters import Counters
from vllm_ssd.link.messages import (
    Add,
    Chore,
    Done,
    Failed,
    Message,
    Plan,
    Progress,
    Read,
    Remove,
    Step,
)
from vllm_ssd.link.request import Request
from vllm_ssd.link.supervisor import Connection, Connector
from vllm_ssd.tree.copy import NAME, NODE, TreeCopy

CATCH_UP_PASSES = 4  # The most passes over committed tokens that a worker waits for.
_MIN_AUTO_TIMEOUT = 0.25
_POLL_SECONDS = 0.05  # A wait ends within this time of the drafter's death.
_PASS_MEMORY = 0.9  # Of the slowest pass's time, with each pass that follows.


class Drafters(Protocol):
    """What the proposer needs of one drafter's client, or of several together."""

    counters: Counters
    passes: list[Read]

    @property
    def is_up(self) -> bool: ...
    @property
    def changes(self) -> int: ...
    @property
    def reading(self) -> set[tuple[int, int]]: ...
    @property
    def catch_up_tokens(self) -> int: ...
    def is_idle(self) -> bool: ...
    def listen(self, timeout: float = 0.0) -> None: ...
    def add(self, request: Request) -> None: ...
    def remove(self, request: Request) -> None: ...
    def step(self, requests: Iterable[Request], is_awaited: bool = False) -> None: ...
    def wait_for_pass(self, deadline: float) -> bool: ...
    def patience(self, width: int) -> float: ...
    def stats(self) -> dict[str, Any]: ...


class DrafterClient:
    def __init__(
        self,
        connector: Connector,
        vocab_size: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.counters = Counters()
        self.changes = 0  # The times that a drafter has come or gone.
        self.passes: list[Read] = []  # Until they are taken.
        self.reading: set[tuple[int, int]] = set()  # Each is a request and a key.
        self.on_connect: Callable[[], None] = lambda: None
        # For each chore that is not done, what to call with its fault or with None.
        self._chores = deque[Callable[[str | None], None]]()
        self._connector, self._vocab_size, self._clock = connector, vocab_size, clock
        self._requests: dict[int, Request] = {}  # By number.
        self._numbers = itertools.count()
        self._connection: Connection | None = None
        self._behind = set[int]()  # The numbers of requests with a long backlog.
        self._stalled_at = self._kv_usage = self._slowest_pass = 0.0
        # How many messages the drafter had seen when it last read, and last rested.
        self._read_after = self._idle_after = 0

    @property
    def is_up(self) -> bool:
        """After a wait runs out, the drafter counts as down until it is heard from."""
        return self._connection is not None and not (self._stalled_at or self._chores)

    @property
    def catch_up_tokens(self) -> int:
        connection = self._connection
        return CATCH_UP_PASSES * connection.ready.pass_tokens if connection else 0

    def is_idle(self) -> bool:
        self.listen()
        return not self.is_up or self._idle_after >= self._sent

    def add(self, request: Request) -> None:
        """The drafter follows the request, unless that wants no drafts."""
        if request.room and request.number < 0:
            self.listen()
            self._register(request)

    def remove(self, request: Request) -> None:
        if self._requests.pop(request.number, None):
            self._behind.discard(request.number)
            self._send(Remove(request.number))
            request.number = -1

    def ask(
        self, chore: Chore, on_end: Callable[[str | None], None] = lambda fault: None
    ) -> None:
        if self._connection:
            self._chores.append(on_end)
            self._send(chore)

    def finish_chores(self) -> str | None:
        """Gives the fault, if the drafter fails. Its supervisor has the deadline."""
        connection = self._connection
        if not (connection and self._chores):
            return None
        while self._chores and self._connection is connection:
            self.listen(_POLL_SECONDS)
        return connection.fault

    def step(self, requests: Iterable[Request], is_awaited: bool = False) -> None:
        """Tell the drafter each request's new tokens and its aim."""
        progress = []
        for one in (one for one in requests if one.number >= 0):
            new, seed = one.tokens[one.sent :], one.sampling.seed or 0
            progress.append(Progress(one.number, new, seed, one.aim))
            one.sent = len(one.tokens)
        self._send(Step(progress, is_awaited))

    def wait_for_pass(self, deadline: float) -> bool:
        """Whether one answered the last step. If not, none will in time."""
        connection, asked = self._connection, self._sent
        while self._connection is connection and self._read_after < asked:
            if self._idle_after >= asked:
                return False
            if (left := deadline - self._clock()) <= 0:
                self.counters.timeouts += 1
                self._stalled_at = self._clock()
                return False
            self.listen(min(left, _POLL_SECONDS))
        return self._connection is connection

    def patience(self, width: int) -> float:
        """Twice an answer: the pass in progress, those to catch up, and the draft."""
        warm_up = self._connection.ready.slowest_pass if self._connection else 0.0
        answer = (1 + CATCH_UP_PASSES + width) * max(warm_up, self._slowest_pass)
        return max(_MIN_AUTO_TIMEOUT, 2 * answer)

    def stats(self) -> dict[str, Any]:
        self.listen()
        return asdict(self.counters) | {
            "draft_kv_usage": self._kv_usage,
            "drafter_up": int(self.is_up),
            "restarts": self._connector.restarts,
            "drafter_pid": self._connection.pid if self._connection else None,
        }

    def listen(self, timeout: float = 0.0) -> None:
        """Take in the drafter's messages, or the news that it has gone or is back."""
        connection = self._connector.connection
        if connection and connection.fault:
            connection = None
        if connection is not self._connection:
            self._switch_to(connection)
        elif connection:
            try:
                for message in connection.channel.receive(timeout):
                    self._handle(message)
                stalled_at = self._stalled_at or math.inf
                if self._clock() > stalled_at + connection.patience:
                    raise LinkError("it stopped answering")
            except (LinkError, ValueError) as error:
                connection.fault = connection.fault or str(error)
                self._switch_to(None)

    @property
    def _sent(self) -> int:
        return self._connection.channel.sent if self._connection else 0

    def _handle(self, message: Message) -> None:
        self._stalled_at = 0.0
        match message:
            case Plan():
                self._take_plan(message)
            case Read(seen, nodes, extras, rows, seconds, share):
                self._take_nodes(np.frombuffer(bytearray(nodes), NODE), extras)
                self._read_after = seen
                self._slowest_pass = max(seconds, _PASS_MEMORY * self._slowest_pass)
                self.passes.append(message)
                self.counters.drafter_passes += 1
                self.counters.drafter_tokens += rows
                self.counters.drafter_round_seconds += seconds * share
            case Done() if self._chores:
                self._chores.popleft()(None)
            case Failed(error):
                raise LinkError(error)

    def _take_plan(self, plan: Plan) -> None:
        self.reading = set(np.frombuffer(plan.reading, NAME).tolist())
        self.counters.drafter_rounds += plan.rounds
        self._idle_after, self._kv_usage = plan.seen * plan.idle, plan.kv_usage
        for number in self._behind | plan.backlogs.keys():
            request = self._requests.get(number)
            if request and request.added_at <= plan.seen:
                request.backlog = plan.backlogs.get(number, 0)
            if request and request.backlog:
                self._behind.add(number)
            else:
                self._behind.discard(number)

    def _take_nodes(self, nodes: np.ndarray, extras: bytes) -> None:
        end, size = 0, len(extras) // max(1, len(nodes))
        for number, run in itertools.groupby(nodes["request"].tolist()):
            start, end = end, end + len(list(run))
            if request := self._requests.get(number):
                request.tree.add(nodes[start:end], self._vocab_size)
                for at in range(start, end) if size else ():
                    extra = extras[at * size : (at + 1) * size]
                    request.tree.extras[int(nodes["key"][at])] = extra

    def _send(self, message: Message) -> None:
        if self._connection:
            self._connection.channel.send(message)

    def _switch_to(self, connection: Connection | None) -> None:
        if self._connection:
            self._connection.channel.close()
            while self._chores:
                self._chores.popleft()(self._connection.fault or "the drafter ended")
        self._connection, self._behind = connection, set[int]()
        self._stalled_at = self._kv_usage = self._slowest_pass = 0.0
        self._read_after = self._idle_after = 0
        self.reading, self.changes = set(), self.changes + 1
        if connection:
            self.on_connect()
        for request in self._requests.values():
            request.aim = request.aim._replace(budget=0)
            self._introduce(request)

    def _register(self, request: Request) -> None:
        request.number = next(self._numbers)
        self._requests[request.number] = request
        self._introduce(request)

    def _introduce(self, request: Request) -> None:
        request.sent = request.backlog = len(request.tokens)
        request.tree = TreeCopy(len(request.tokens) - 1)
        self._send(add_message(request))
        request.added_at = self._sent
        self._behind.add(request.number)


def add_message(request: Request) -> Add:
    given = request.tokens, request.sampling, request.scope, request.aim
    return Add(request.number, *given, request.constraints)
