"""Both ends of a link whose other end may be on another host, and is not trusted."""

import threading
from typing import Any

import zmq
from msgspec.msgpack import encode
from zmq.utils.monitor import recv_monitor_message

from vllm_ssd.fleet import encryption
from vllm_ssd.fleet.limits import FRAME_BYTES, MESSAGE_BYTES
from vllm_ssd.link.channel import Channel, Listener
from vllm_ssd.link.messages import Beat, Leave, Message, Part

_QUEUED = 1024  # Messages that wait for one reader.
_PART_BYTES = FRAME_BYTES - 256  # The rest is for msgpack's and CURVE's headers.
_GOODBYE_MS = 50
_PING_MS, _SILENT_MS = 500, 3000  # After that much silence, a connection is dropped.


class GuestChannel(Channel):
    """One connection to a shared drafter, used by the worker and by a `Dialer`."""

    def __init__(self, address: str, key: str) -> None:
        self._key, self._lock = key, threading.Lock()
        super().__init__(address)
        self._close.atexit = False  # The dialer's thread may be using it then.

    def send(self, message: Message) -> None:
        frames = _frames(encode(message))
        with self._lock:
            if not self.socket.closed:
                self.sent += 1
                for frame in frames:
                    self._send(body=frame)

    def receive(self, timeout: float = 0.0) -> list[Any]:
        with self._lock:
            return [] if self.socket.closed else super().receive(timeout)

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
            self.socket.disable_monitor()
            self._monitor.close(0)
            self.socket.close(_GOODBYE_MS)
        self._close()  # This waits for any look-up of the host's name.

    def _connect(self, where: str) -> None:
        _distrust(self.socket, where, MESSAGE_BYTES)
        # Another drafter would know nothing of the requests, so that is a new channel.
        self.socket.reconnect_ivl = -1
        encryption.secure_client(self.socket, self._key)
        self._monitor = self.socket.get_monitor_socket(
            zmq.Event.HANDSHAKE_SUCCEEDED | zmq.Event.DISCONNECTED | zmq.Event.CLOSED
        )
        self.socket.connect(where)


def _frames(body: bytes) -> list[bytes]:
    if len(body) <= _PART_BYTES:
        return [body]
    return [
        encode(
            Part(body[start : start + _PART_BYTES], len(body) - start <= _PART_BYTES)
        )
        for start in range(0, len(body), _PART_BYTES)
    ]


def open_to_guests(listener: Listener, address: str, key: str) -> None:
    socket = listener.socket
    _distrust(socket, address, FRAME_BYTES)
    socket.sndhwm = _QUEUED  # A reply that is lost costs only speed.
    listener.before_closing.callback(encryption.secure_server(socket, key).stop)
    try:
        socket.bind(address)
    except zmq.ZMQError as error:
        listener.close()
        cause = zmq.strerror(error.errno or 0)
        raise OSError(f"Cannot listen on {address}: {cause}.") from None


def _distrust(socket: zmq.Socket, address: str, frame_bytes: int) -> None:
    """Bound what the other end can send, and notice when it has vanished."""
    socket.maxmsgsize, socket.rcvhwm = frame_bytes, _QUEUED
    socket.heartbeat_ivl, socket.ipv6 = _PING_MS, "[" in address
    socket.heartbeat_timeout = socket.handshake_ivl = _SILENT_MS
