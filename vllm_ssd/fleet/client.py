"""A worker's shared drafters, which the proposer sees as one.

A request stays with one drafter for as long as that is up. One that no drafter has room
for is offered again in each round.
"""

import itertools
import random
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any
from weakref import WeakSet

import msgspec

from vllm_ssd.fleet.dialer import Dialer
from vllm_ssd.fleet.limits import MESSAGE_BYTES, fault_in_add
from vllm_ssd.link.client import DrafterClient, add_message
from vllm_ssd.link.counters import Counters
from vllm_ssd.link.messages import NEVER, Draining, Message, Read, Room
from vllm_ssd.link.request import Request
from vllm_ssd.link.supervisor import Connection

_MOST_PATIENCE = 5.0  # Seconds, however slow another host says that its passes are.
_CHANCE = random.SystemRandom()  # vLLM gives every engine's `random` the same seed.


class _Member(DrafterClient):
    def __init__(self, dialer: Dialer, vocab_size: int, index: int, count: int) -> None:
        super().__init__(dialer, vocab_size)
        self._numbers = itertools.count(index, count)  # A number names its drafter.
        self._room: Room | None = None  # None while it takes no new requests.
        self._most_tokens = 0

    @property
    def load(self) -> int:
        return len(self._requests)

    @property
    def has_room(self) -> bool:
        return bool(self.is_up and self._room and self.load < self._room.requests)

    def takes(self, request: Request) -> bool:
        assert self._room
        add = add_message(request)
        is_large = len(msgspec.msgpack.encode(add)) > MESSAGE_BYTES - 64
        if is_large or fault_in_add(add, self._room):
            return False
        self._register(request)
        return True

    def keeps(self, request: Request) -> bool:
        """It lets go of a request that has outgrown the drafter's context."""
        if len(request.tokens) > self._most_tokens:
            self.remove(request)
            request.backlog = NEVER
        return request.number >= 0

    def listen(self, timeout: float = 0.0) -> None:
        super().listen(timeout)
        if self._connection and not (self._room or self.load):
            # A load balancer may give the next call to another drafter.
            self._connection.fault = self._connection.fault or "it is shutting down"

    def _handle(self, message: Message) -> None:
        if isinstance(message, Draining):
            self._room = None
        super()._handle(message)

    def _switch_to(self, connection: Connection | None) -> None:
        for request in self._requests.values():
            request.number, request.backlog = -1, NEVER
        self._requests.clear()
        self._room = connection.ready.room if connection else None
        self._most_tokens = self._room.tokens if self._room else 0
        super()._switch_to(connection)


class Fleet:
    def __init__(self, dialers: Sequence[Dialer], vocab_size: int) -> None:
        self.counters, self.passes = Counters(), list[Read]()
        self._members = [
            _Member(dialer, vocab_size, index, len(dialers))
            for index, dialer in enumerate(dialers)
        ]
        for member in self._members:
            member.counters, member.passes = self.counters, self.passes
        self._asked: list[_Member] = []
        self._refused = WeakSet[Request]()  # They are past a drafter's limits.

    @property
    def is_up(self) -> bool:
        return any(member.is_up for member in self._members)

    @property
    def changes(self) -> int:
        return sum(member.changes for member in self._members)

    @property
    def reading(self) -> set[tuple[int, int]]:
        return set().union(*(member.reading for member in self._members))

    @property
    def catch_up_tokens(self) -> int:
        return max(member.catch_up_tokens for member in self._members)

    def is_idle(self) -> bool:
        idle = [member.is_idle() for member in self._members]  # Each one listens.
        return all(idle)

    def listen(self, timeout: float = 0.0) -> None:
        for member in self._members:
            member.listen(timeout / len(self._members))

    def add(self, request: Request) -> None:
        if request.number >= 0:
            return
        request.backlog = NEVER
        if not request.last_round:  # The engine may have been idle, and heard nothing.
            self.listen()
        willing = [member for member in self._members if member.has_room]
        if willing and request.room and request not in self._refused:
            # Engines with one request each would otherwise all choose the first.
            _CHANCE.shuffle(willing)
            if not min(willing, key=lambda member: member.load).takes(request):
                self._refused.add(request)

    def remove(self, request: Request) -> None:
        self._member_of(request).remove(request)

    def step(self, requests: Iterable[Request], is_awaited: bool = False) -> None:
        shares = {member: list[Request]() for member in self._members if member.load}
        for one in requests:
            if one.number >= 0 and (member := self._member_of(one)).keeps(one):
                shares[member].append(one)
        if is_awaited:
            shares = {m: share for m, share in shares.items() if m.is_up and share}
        for member, share in shares.items():
            member.step(share, is_awaited)
        self._asked = list(shares)

    def wait_for_pass(self, deadline: float) -> bool:
        timeouts, answers = self.counters.timeouts, 0
        for member in self._asked:
            member.listen()  # Its answer may have come during the wait for another.
            answers += member.is_up and member.wait_for_pass(deadline)
        return answers > 0 and self.counters.timeouts == timeouts

    def patience(self, width: int) -> float:
        longest = max(member.patience(width) for member in self._members)
        return min(longest, _MOST_PATIENCE)

    def stats(self) -> dict[str, Any]:
        each = [member.stats() for member in self._members]
        return asdict(self.counters) | {
            "draft_kv_usage": max(one["draft_kv_usage"] for one in each),
            "drafter_up": int(self.is_up),
            "restarts": sum(one["restarts"] for one in each),
            "drafter_pid": None,
        }

    def _member_of(self, request: Request) -> _Member:
        return self._members[request.number % len(self._members)]
