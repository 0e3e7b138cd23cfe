"""ZeroMQ's CURVE, with both sides' key pairs derived from one shared key."""

import hashlib

import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85


def secure_client(socket: zmq.Socket, key: str) -> None:
    socket.curve_publickey, socket.curve_secretkey = _pair(key, b"engine")
    socket.curve_serverkey = _pair(key, b"drafter")[0]


def secure_server(socket: zmq.Socket, key: str) -> ThreadAuthenticator:
    """Guards the addresses that are bound later. The caller stops the result."""
    authenticator = ThreadAuthenticator(socket.context)
    authenticator.start()
    authenticator.configure_curve_callback("*", _Engines(_pair(key, b"engine")[0]))
    socket.curve_secretkey, socket.curve_server = _pair(key, b"drafter")[1], True
    return authenticator


class _Engines:
    def __init__(self, public_key: bytes) -> None:
        self._public_key = public_key

    def callback(self, domain: str, public_key: bytes) -> bool:
        return public_key == self._public_key


def _pair(key: str, side: bytes) -> tuple[bytes, bytes]:
    """The public key, then the secret one."""
    digest = hashlib.blake2b(key.encode(), digest_size=32, person=side).digest()
    secret = z85.encode(digest)
    return zmq.curve_public(secret), secret
