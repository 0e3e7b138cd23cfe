"""Typed messages over ZeroMQ. A drafter listens, and its clients connect.

Sending never blocks, which keeps a stopped drafter from stopping the worker.
"""

import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
import zmq
from msgspec.msgpack import encode
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils.monitor import recv_monitor_message

from vllm_ssd.fleet import encryption as curve
from vllm_ssd.fleet.limits import FRAME_BYTES, MESSAGE_BYTES
from vllm_ssd.link.messages import (
    Beat,
    Failed,
    Leave,
    Message,
    Part,
    ToDrafter,
    ToWorker,
)

_NOW, _NOW_AND_MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)
_AT_ONCE = 512  # Messages taken in one call, so that a flood cannot hold the caller.
_QUEUED = 1024  # Messages that wait for one reader of a shared drafter's link.
_PART_BYTES = FRAME_BYTES - 256  # The rest is for msgpack's and CURVE's headers.
_GOODBYE_MS = 50
_PING_MS, _SILENT_MS = 500, 3000  # After that much silence, a connection is dropped.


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
        self._socket = context.socket(kind)
        self._socket.hwm = 0  # A lost outcome would put the two ends out of step.
        self._is_router = kind == zmq.ROUTER
        self._decoder = msgspec.msgpack.Decoder(receives)
        # If both were collected at once, the context would wait forever for its socket.
        self._close = weakref.finalize(self, _close, context, self._socket)
        self._socket.linger = 0

    def close(self, linger: float = 0.0) -> None:
        """Messages that are still on their way get `linger` seconds to leave."""
        self._socket.close(int(linger * 1000))
        self._close()

    def _distrust(self, address: str, frame_bytes: int) -> None:
        """Bound what the other end can send, and notice when it has vanished."""
        socket = self._socket
        socket.maxmsgsize, socket.rcvhwm = frame_bytes, _QUEUED
        socket.heartbeat_ivl, socket.ipv6 = _PING_MS, "[" in address
        socket.heartbeat_timeout = socket.handshake_ivl = _SILENT_MS

    def _send(self, *route: bytes, body: bytes) -> None:
        with suppress(zmq.Again):  # The other end has gone, which its watcher reports.
            for client in route:
                self._socket.send(client, _NOW_AND_MORE)
            self._socket.send(body, _NOW)

    def _receive(self, timeout: float) -> Iterator[tuple[bytes, Any]]:
        for _ in range(_AT_ONCE):
            if not self._socket.poll(max(int(timeout * 1000), 0)):
                return
            sender = self._socket.recv() if self._is_router else b""
            message, timeout = decode(self._decoder, self._socket.recv()), 0.0
            while self._socket.get(zmq.RCVMORE):
                self._socket.recv()
                message = Failed("a message had more than one frame")
            yield sender, message


def _close(context: zmq.Context, socket: zmq.Socket) -> None:
    socket.close()
    context.term()


class Channel(_End):
    """The worker's end."""

    def __init__(self, address: str) -> None:
        super().__init__(zmq.DEALER, ToWorker)
        self._connect(address)
        self.sent = 0

    def send(self, message: Message) -> None:
        self.sent += 1
        self._send(body=encode(message))

    def receive(self, timeout: float = 0.0) -> list[Any]:
        """Whatever has arrived, after waiting up to `timeout` seconds for anything."""
        return [message for _, message in self._receive(timeout)]

    def _connect(self, address: str) -> None:
        self._socket.connect(address)


class GuestChannel(Channel):
    """One connection to a shared drafter, used by the worker and by a `Dialer`."""

    def __init__(self, address: str, key: str) -> None:
        self._key, self._lock = key, threading.Lock()
        super().__init__(address)
        self._close.atexit = False  # The dialer's thread may be using it then.

    def send(self, message: Message) -> None:
        frames = _frames(encode(message))
        with self._lock:
            if not self._socket.closed:
                self.sent += 1
                for frame in frames:
                    self._send(body=frame)

    def receive(self, timeout: float = 0.0) -> list[Any]:
        with self._lock:
            return [] if self._socket.closed else super().receive(timeout)

    def close(self, linger: float = 0.0) -> None:
        """The dialer hangs up, since the worker may be idle when the link breaks."""

    # Only the dialer calls the rest.

    def beat(self) -> None:
        with self._lock:
            self._send(body=encode(Beat()))

    def event(self, timeout: float) -> zmq.Event | None:
        if self._monitor.poll(int(timeout * 1000)):
            return zmq.Event(recv_monitor_message(self._monitor)["event"])
        return None

    def hang_up(self) -> None:
        with self._lock:
            self._send(body=encode(Leave()))
            self._socket.disable_monitor()
            self._monitor.close(0)
            self._socket.close(_GOODBYE_MS)
        self._close()  # This waits for any look-up of the host's name.

    def _connect(self, address: str) -> None:
        self._distrust(address, MESSAGE_BYTES)
        # Another drafter would know nothing of the requests, so that is a new channel.
        self._socket.reconnect_ivl = -1
        curve.secure_client(self._socket, self._key)
        self._monitor = self._socket.get_monitor_socket(
            zmq.Event.HANDSHAKE_SUCCEEDED | zmq.Event.DISCONNECTED | zmq.Event.CLOSED
        )
        super()._connect(address)


def _frames(body: bytes) -> list[bytes]:
    if len(body) <= _PART_BYTES:
        return [body]
    return [
        encode(
            Part(body[start : start + _PART_BYTES], len(body) - start <= _PART_BYTES)
        )
        for start in range(0, len(body), _PART_BYTES)
    ]


class Listener(_End):
    """The drafter's end. Each client is known by the identity that ZeroMQ gives it."""

    def __init__(self, private_address: str | None = None) -> None:
        super().__init__(zmq.ROUTER, ToDrafter)
        self._authenticator: ThreadAuthenticator | None = None
        if private_address:
            self._socket.bind(private_address)

    def open_to_guests(self, address: str, key: str) -> None:
        self._distrust(address, FRAME_BYTES)
        self._socket.sndhwm = _QUEUED  # A reply that is lost costs only speed.
        self._authenticator = curve.secure_server(self._socket, key)
        try:
            self._socket.bind(address)
        except zmq.ZMQError as error:
            self.close()
            cause = zmq.strerror(error.errno or 0)
            raise OSError(f"Cannot listen on {address}: {cause}.") from None

    def send(self, client: bytes, message: Message) -> None:
        self._send(client, body=encode(message))

    def receive(self, timeout: float = 0.0) -> list[tuple[bytes, Any]]:
        return list(self._receive(timeout))

    def close(self, linger: float = 0.0) -> None:
        if self._authenticator:
            self._authenticator.stop()
        super().close(linger)
