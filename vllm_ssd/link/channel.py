"""Typed messages over ZeroMQ. A drafter listens, and its clients connect.

Sending never blocks, which keeps a stopped drafter from stopping the worker.
"""

import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
import zmq

from vllm_ssd.link.messages import Message, ToDrafter, ToWorker

_NOW, _NOW_AND_MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)


class LinkError(Exception):
    """The other end cannot be believed any more."""


class _End:
    def __init__(self, kind: int, receives: Any) -> None:
        # A context of its own survives a fork, and vLLM's closing of the shared one.
        context = zmq.Context()
        self._socket = context.socket(kind)
        self._socket.hwm = 0  # A lost outcome would put the two ends out of step.
        self._decoder = msgspec.msgpack.Decoder(receives)
        # If both were collected at once, the context would wait forever for its socket.
        self._close = weakref.finalize(self, _close, context, self._socket)
        self._socket.linger = 0

    def close(self, linger: float = 0.0) -> None:
        """Messages that are still on their way get `linger` seconds to leave."""
        self._socket.close(int(linger * 1000))
        self._close()

    def _send(self, *route: bytes, message: Message) -> None:
        with suppress(zmq.Again):  # The other end has gone, which its watcher reports.
            for client in route:
                self._socket.send(client, _NOW_AND_MORE)
            self._socket.send(msgspec.msgpack.encode(message), _NOW)

    def _receive(self, timeout: float) -> Iterator[tuple[bytes, Any]]:
        while self._socket.poll(max(int(timeout * 1000), 0)):
            frames, timeout = self._socket.recv_multipart(), 0.0
            try:
                yield frames[0], self._decoder.decode(frames[-1])
            except msgspec.DecodeError as error:
                raise LinkError(f"it sent a malformed message ({error})") from error


def _close(context: zmq.Context, socket: zmq.Socket) -> None:
    socket.close()
    context.term()


class Channel(_End):
    """The worker's end."""

    def __init__(self, address: str) -> None:
        super().__init__(zmq.DEALER, ToWorker)
        self._socket.connect(address)
        self.sent = 0

    def send(self, message: Message) -> None:
        self.sent += 1
        self._send(message=message)

    def receive(self, timeout: float = 0.0) -> list[Any]:
        """Whatever has arrived, after waiting up to `timeout` seconds for anything."""
        return [message for _, message in self._receive(timeout)]


class Listener(_End):
    """The drafter's end. Each client is known by the identity that ZeroMQ gives it."""

    def __init__(self, address: str) -> None:
        super().__init__(zmq.ROUTER, ToDrafter)
        self._socket.bind(address)

    def send(self, client: bytes, message: Message) -> None:
        self._send(client, message=message)

    def receive(self, timeout: float = 0.0) -> list[tuple[bytes, Any]]:
        return list(self._receive(timeout))
