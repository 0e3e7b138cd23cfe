"""Typed messages over ZeroMQ. A drafter listens, and its clients connect.

Sending never blocks, which keeps a stopped drafter from stopping the worker.
"""

import os
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

import msgspec
import zmq
from msgspec.msgpack import encode

from vllm_ssd.link.messages import Failed, Message, ToDrafter, ToWorker

_NOW, _NOW_AND_MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)
_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)
_AT_ONCE = 512  # Messages taken in one call, so that a flood cannot hold the caller.


class LinkError(Exception):
    """The other end cannot be believed any more."""


def decode(decoder: msgspec.msgpack.Decoder, body: bytes | bytearray) -> Any:
    """What cannot be decoded is given as `Failed`."""
    try:
        return decoder.decode(body)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        return Failed(f"a message was malformed ({error})")


class _End:
    def __init__(self, kind: int, receives: Any) -> None:
        # A context of its own survives a fork, and vLLM's closing of the shared one.
        context = zmq.Context()
        self.socket = context.socket(kind)
        self.socket.hwm = 0  # A lost outcome would put the two ends out of step.
        self._is_router = kind == zmq.ROUTER
        self._decoder = msgspec.msgpack.Decoder(receives)
        # If both were collected at once, the context would wait forever for its socket.
        self._close = weakref.finalize(self, _close, context, self.socket)
        self.socket.linger = 0
        self.before_closing = ExitStack()

    def close(self, linger: float = 0.0) -> None:
        """Messages that are still on their way get `linger` seconds to leave."""
        self.before_closing.close()
        self.socket.close(int(linger * 1000))
        self._close()

    def address_in(self, folder: str) -> str:
        """Of a socket in this folder. A socket's path may have only 107 bytes, so the
        folder is reached through a descriptor."""
        descriptor = os.open(folder, os.O_PATH)
        self.before_closing.callback(os.close, descriptor)
        return f"ipc:///proc/self/fd/{descriptor}/link"

    def _send(self, *route: bytes, body: bytes) -> None:
        with suppress(zmq.Again):  # The other end has gone, which its watcher reports.
            for client in route:
                self.socket.send(client, _NOW_AND_MORE)
            self.socket.send(body, _NOW)

    def _receive(self, timeout: float) -> Iterator[tuple[bytes, Any]]:
        for _ in range(_AT_ONCE):
            # Asking for the events takes a fraction of the time that a poll does.
            has_news = self.socket.get(_EVENTS) & _READABLE  # type: ignore[operator]
            wait_ms = int(timeout * 1000)
            if not (has_news or (timeout > 0 and self.socket.poll(wait_ms))):
                return
            sender = self.socket.recv() if self._is_router else b""
            message, timeout = decode(self._decoder, self.socket.recv()), 0.0
            while self.socket.get(zmq.RCVMORE):
                self.socket.recv()
                message = Failed("a message had more than one frame")
            yield sender, message


def _close(context: zmq.Context, socket: zmq.Socket) -> None:
    socket.close()
    context.term()


class Channel(_End):
    """The worker's end, for a drafter that listens in a private folder."""

    def __init__(self, where: str) -> None:
        super().__init__(zmq.DEALER, ToWorker)
        self._connect(where)
        self.sent = 0

    def send(self, message: Message) -> None:
        self.sent += 1
        self._send(body=encode(message))

    def receive(self, timeout: float = 0.0) -> list[Any]:
        """Whatever has arrived, after waiting up to `timeout` seconds for anything."""
        return [message for _, message in self._receive(timeout)]

    def _connect(self, where: str) -> None:
        self.socket.connect(self.address_in(where))


class Listener(_End):
    """The drafter's end. Each client is known by the identity that ZeroMQ gives it."""

    def __init__(self, private_folder: str | None = None) -> None:
        super().__init__(zmq.ROUTER, ToDrafter)
        if private_folder:
            self.socket.bind(self.address_in(private_folder))

    def send(self, client: bytes, message: Message) -> None:
        self._send(client, body=encode(message))

    def receive(self, timeout: float = 0.0) -> list[tuple[bytes, Any]]:
        return list(self._receive(timeout))
