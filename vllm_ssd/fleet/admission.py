"""Admits a shared drafter's guests, and lets through only what is safe to follow.

A guest that breaks a limit is told why and forgotten, and so is one that falls silent.
"""

import logging
import time
from collections import Counter
from dataclasses import dataclass, field

from msgspec.msgpack import Decoder
from msgspec.structs import replace

from vllm_ssd.fleet import limits
from vllm_ssd.fleet.channel import open_to_guests
from vllm_ssd.link.channel import Listener, decode
from vllm_ssd.link.messages import (
    PROTOCOL,
    Add,
    Beat,
    Draining,
    Failed,
    Hello,
    Leave,
    Load,
    Message,
    Part,
    Ready,
    Remove,
    Room,
    Step,
    ToDrafter,
)

logger = logging.getLogger("vllm.ssd")

_SILENT_SECONDS = 5  # A guest beats twice a second.
_LOG_SECONDS = 10  # A refused engine tries again several times a second.
_DECODER = Decoder(ToDrafter)


@dataclass
class _Guest:
    heard_at: float
    lengths: dict[int, int] = field(default_factory=dict)  # By request.
    parts: bytearray = field(default_factory=bytearray)

    def join(self, part: Part) -> Message:
        """The whole message once it is there. Until then a part counts as a beat."""
        self.parts += part.data
        if len(self.parts) > limits.MESSAGE_BYTES:
            return Failed(f"it is longer than {limits.MESSAGE_BYTES >> 20} MiB")
        if not part.is_last:
            return Beat()
        body, self.parts = self.parts, bytearray()
        return decode(_DECODER, body)


class Admission:
    def __init__(
        self,
        load: Load,
        ready: Ready,
        max_len: int,
        listener: Listener,
        owner: bytes | None = None,
    ) -> None:
        """The `owner` started the drafter, and is not checked."""
        assert load.guests
        self._invitation, self._listener, self._owner = load.guests, listener, owner
        self._room = Room(load.guests.requests, max_len, load.width, load.vocab_size)
        self._ready = replace(ready, room=self._room)
        self._hello = Hello(PROTOCOL, load.guests.traits, load.width, load.vocab_size)
        self.guests: dict[bytes, _Guest] = {}
        self.refusals = Counter[str]()
        self.is_draining, self._quiet_until = False, 0.0
        open_to_guests(listener, load.guests.address, load.guests.key)

    def admit(self, heard: list[tuple[bytes, Message]]) -> list[tuple[bytes, Message]]:
        now, passed = time.monotonic(), []
        for name, message in heard:
            if isinstance(message, Part) and name in self.guests:
                message = self.guests[name].join(message)
            if name == self._owner:
                passed.append((name, message))
            elif name not in self.guests:
                passed += self._greet(name, message, now)
            elif isinstance(message, Leave):
                del self.guests[name]
                passed.append((name, message))
            elif fault := self._fault_in(message, self.guests[name]):
                passed += self._refuse(
                    name, "message", f"it refused a message: {fault}"
                )
            else:
                self.guests[name].heard_at = now
                if self.is_draining and isinstance(message, Add):
                    self._listener.send(name, Draining())  # It has not heard yet.
                passed += [(name, message)] * (not isinstance(message, Beat))
        for name, guest in list(self.guests.items()):
            if now - guest.heard_at > _SILENT_SECONDS:
                passed += self._refuse(name, "silence", "the engine fell silent")
        return passed

    def drain(self) -> None:
        self.is_draining = True
        for name in self.guests:
            self._listener.send(name, Draining())

    def _greet(
        self, name: bytes, message: Message, now: float
    ) -> list[tuple[bytes, Message]]:
        if isinstance(message, Leave):
            return []
        if not isinstance(message, Hello):
            self._listener.send(name, Failed("it has forgotten this engine"))
        elif mismatch := limits.mismatch(self._hello, message):
            self._refuse(name, "mismatch", mismatch)
        elif self.is_draining:
            self._listener.send(name, Failed("it is shutting down"))
        elif len(self.guests) >= (most := self._invitation.clients):
            self._refuse(name, "full", f"it has its most clients, {most}")
        else:
            self.guests[name] = _Guest(now)
            self._listener.send(name, self._ready)
            return [(name, message)]
        return []

    def _fault_in(self, message: Message, guest: _Guest) -> str | None:
        lengths, room = guest.lengths, self._room
        match message:
            case Beat():
                return None
            case Failed(error):
                return error
            case Add(request, tokens) if request not in lengths:
                lengths[request] = len(tokens)
                if len(lengths) > room.requests:
                    return f"a client may have {room.requests} requests"
                return limits.fault_in_add(message, room)
            case Remove(request) if request in lengths:
                del lengths[request]
                return None
            case Step(steps) if all(one.request in lengths for one in steps):
                for one in steps:
                    lengths[one.request] += len(one.tokens)
                    if lengths[one.request] > room.tokens:
                        return f"a request may have {room.tokens} tokens"
                return limits.fault_in_step(message, room)
        return f"{type(message).__name__} is out of place"

    def _refuse(
        self, name: bytes, cause: str, text: str
    ) -> list[tuple[bytes, Message]]:
        self.refusals[cause] += 1
        self._listener.send(name, Failed(text))
        if time.monotonic() > self._quiet_until:
            self._quiet_until = time.monotonic() + _LOG_SECONDS
            logger.info("SSD drafter turned an engine away: %a", text[:600])
        return [(name, Leave())] if self.guests.pop(name, None) else []
