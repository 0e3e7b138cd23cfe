"""Keeps a connection to a drafter that this worker did not start."""

import logging
import socket
import threading
import time

import zmq

from vllm_ssd.fleet.address import host_and_port, key_origin
from vllm_ssd.fleet.channel import GuestChannel
from vllm_ssd.link.channel import LinkError
from vllm_ssd.link.messages import Failed, Hello, Ready
from vllm_ssd.link.supervisor import Connection

logger = logging.getLogger("vllm.ssd")

_TICK, _BEAT_SECONDS, _RETRY_SECONDS = 0.02, 0.5, 0.25
# TCP spaces its own tries ever further apart, so a silent host is dialled afresh.
_CONNECT_SECONDS, _ANSWER_SECONDS = 2.0, 10.0
_UNREACHABLE = "it cannot be reached"


class Dialer:
    def __init__(
        self,
        address: str,
        key: str,
        hello: Hello,
        name: str,
        is_late: bool = False,
    ) -> None:
        """`name` is for the log. A drafter that `is_late` is known to be loading, so it
        is not reported as down before it has been up."""
        self.connection: Connection | None = None
        self.restarts = 0
        self.fault: str | None = None  # Why it was last down.
        self.has_tried = threading.Event()
        self._address, self._key, self._hello, self._name = address, key, hello, name
        self._was_up, self._closing = False, threading.Event()
        # The causes that were logged since it was last up.
        self._said = {_UNREACHABLE} if is_late else set()
        self._thread = threading.Thread(target=self._run, name="ssd", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout=5)

    def _run(self) -> None:
        while not self._closing.is_set():
            try:
                self._call()
            except (LinkError, zmq.ZMQError) as error:
                self._warn(str(error))
            finally:
                self.has_tried.set()
            self._closing.wait(_RETRY_SECONDS)

    def _call(self) -> None:
        channel = GuestChannel(self._address, self._key)
        try:
            self._connect(channel)
            connection = Connection(None, channel, self._greet(channel))
            self.restarts += self._was_up
            self.connection, self._was_up, self._said = connection, True, set()
            logger.info(
                "SSD drafter at %s is ready, with %s.",
                *(self._name, _printable(connection.ready.memory)),
            )
            self.has_tried.set()
            while not (connection.fault or self._closing.is_set()):
                channel.beat()
                if channel.event(_BEAT_SECONDS):
                    connection.fault = connection.fault or "the connection was lost"
            raise LinkError(connection.fault)
        finally:
            self.connection = None
            channel.hang_up()

    def _connect(self, channel: GuestChannel) -> None:
        event = channel.event(_CONNECT_SECONDS)
        if event == zmq.Event.DISCONNECTED and _is_listening(self._address):
            raise LinkError(
                "it hung up, as it does unless both sides have the same key. This "
                f"side has {key_origin()}"
            )
        if event != zmq.Event.HANDSHAKE_SUCCEEDED:
            raise LinkError(_UNREACHABLE)

    def _greet(self, channel: GuestChannel) -> Ready:
        channel.send(self._hello)
        deadline = time.monotonic() + _ANSWER_SECONDS
        while time.monotonic() < deadline and not self._closing.is_set():
            is_lost = channel.event(0)  # First, so that its last words are heard.
            for message in channel.receive(_TICK):
                if isinstance(message, Failed):
                    raise LinkError(message.error)
                if isinstance(message, Ready) and message.room:
                    return message
            if is_lost:
                raise LinkError("the connection was lost")
        raise LinkError("it does not answer")

    def _warn(self, cause: str) -> None:
        self.fault = cause = _printable(cause)
        if not (self._closing.is_set() or cause in self._said or len(self._said) > 8):
            self._said.add(cause)
            logger.warning(
                "SSD drafter at %s is down; decoding goes on without it until it is "
                "back. Cause: %s",
                *(self._name, cause),
            )


def _is_listening(address: str) -> bool:
    """A dying drafter hangs up too, and so does a proxy that has none behind it. Only a
    live one begins ZeroMQ's greeting. Replicas on one host always have the same key."""
    if not address.startswith("tcp://"):
        return False
    try:
        with socket.create_connection(host_and_port(address), _CONNECT_SECONDS) as peer:
            return peer.recv(1) == b"\xff"
    except OSError:
        return False


def _printable(text: str) -> str:
    """Another host's words stay one short line in the log."""
    return "".join(c if c.isprintable() else " " for c in text[:600])
