"""A shared drafter's key, and what a peer without it can do."""

import os
import re
import socket
import stat
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import pytest
import zmq
from msgspec.msgpack import encode
from support.guests import HELLO, Shared
from support.server import free_port

from vllm_ssd.fleet import monitor
from vllm_ssd.fleet.address import KEY, KEY_FILE, host_and_port, key_for

SECRET, LOOPBACK = "0123456789abcdef" * 2, "tcp://127.0.0.1:7700"


@pytest.fixture(autouse=True)
def key_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    return tmp_path / "config" / "vllm-ssd" / "key"


@pytest.fixture
def shared():
    """It has the key that `vllm-ssd drafter` gets by default."""
    with closing(Shared(key=key_for(LOOPBACK))) as shared:
        yield shared


def test_both_sides_get_one_private_key_on_loopback(key_file):
    hosts = ("127.0.0.1", "localhost", "[::1]") * 8
    with ThreadPoolExecutor(len(hosts)) as pool:
        (key,) = set(pool.map(key_for, (f"tcp://{host}:7700" for host in hosts)))
    assert len(key) == 64 and os.listdir(key_file.parent) == ["key"]
    assert stat.S_IMODE(key_file.stat().st_mode) == 0o600
    key_file.unlink()
    assert key_for(LOOPBACK) != key


def test_a_key_that_others_can_read_is_refused(key_file):
    key_for(LOOPBACK)
    key_file.chmod(0o644)
    with pytest.raises(ValueError, match=f"Another user may know .*{key_file}"):
        key_for(LOOPBACK)


def test_with_nowhere_to_keep_a_key_the_variable_is_named(tmp_path):
    (tmp_path / "config").touch()
    with pytest.raises(ValueError, match=f"Cannot keep a key .*{KEY}"):
        key_for(LOOPBACK)


def test_other_addresses_need_a_given_key(monkeypatch, key_file):
    for host in ("0.0.0.0", "[::]", "drafter", "127.0.0.1.example"):
        with pytest.raises(ValueError, match="needs a key"):
            key_for(f"tcp://{host}:7700")
    monkeypatch.setenv(KEY, f"{SECRET}\n")
    assert key_for("tcp://0.0.0.0:7700") == key_for(LOOPBACK) == SECRET
    assert not key_file.exists()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (f"{SECRET}\n".encode(), None),
        (f" {SECRET}\r\n\r\n".encode("utf-8-sig"), None),
        (SECRET.encode("utf-16"), "UTF-8"),
        (b"", "32 to 1024"),
        (SECRET[:20].encode(), "32 to 1024"),
        (f"{SECRET}\n{SECRET}".encode(), "one line"),
        (None, "cannot be read: No such file"),
    ],
)
def test_a_key_file(tmp_path, monkeypatch, content, words):
    monkeypatch.setenv(KEY_FILE, str(path := tmp_path / SECRET))
    if content is not None:
        path.write_bytes(content)
    if not words:
        assert key_for("tcp://drafter:7700") == SECRET
        return
    with pytest.raises(ValueError, match=re.escape(words)) as error:
        key_for("tcp://drafter:7700")
    assert SECRET[:20] not in str(error.value)


@pytest.mark.parametrize(
    "frames", [[encode(HELLO)], [bytes(7 << 20)] * 60], ids=["hello", "flood"]
)
def test_a_local_process_with_no_key_gets_no_answer(shared, frames):
    with zmq.Context() as context, context.socket(zmq.DEALER) as peer:
        peer.linger = 0
        peer.connect(shared.address)
        with suppress(zmq.Again):  # It may have been hung up on already.
            peer.send_multipart(frames, zmq.NOBLOCK, copy=False)
        assert not peer.poll(2000) and not shared.admission.guests


def is_hung_up_on(peer, seconds):
    peer.settimeout(seconds)
    try:
        with suppress(ConnectionError):
            while peer.recv(4096):
                pass
    except TimeoutError:
        return False
    return True


def test_a_large_frame_in_the_handshake_is_not_waited_for(monkeypatch):
    """ZeroMQ would take it in before it looks at any key."""
    monkeypatch.setattr("vllm_ssd.fleet.channel._SILENT_MS", 60_000)
    # This is the greeting of ZMTP 3.1, and then the header of a command of 1 MiB.
    greeting = (b"\xff" + bytes(8) + b"\x7f\x03\x01CURVE").ljust(64, b"\0")
    with (
        closing(Shared(key=SECRET)) as shared,
        socket.create_connection(host_and_port(shared.address)) as peer,
    ):
        peer.sendall(greeting)
        assert not is_hung_up_on(peer, 0.3)
        peer.sendall(b"\x06" + (1 << 20).to_bytes(8))
        assert is_hung_up_on(peer, 3)


def test_the_health_port_takes_in_no_long_request():
    monitor.serve("127.0.0.1", port := free_port(), lambda: "ok", monitor.Figures())
    with socket.create_connection(("127.0.0.1", port)) as peer:
        peer.sendall(b"GET /health HTTP/1.0\r\n")
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/health?a") as response:
            assert response.read() == b"ok"
        peer.sendall(b"Name: %s\r\n" % (b"x" * 8192))
        assert is_hung_up_on(peer, 3)


def test_idle_connections_to_the_health_port_give_way():
    monitor.serve("127.0.0.1", port := free_port(), lambda: "ok", monitor.Figures())
    with ExitStack() as stack:
        first, *_ = (
            stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            for _ in range(40)
        )
        assert is_hung_up_on(first, 3)
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/health") as response:
            assert response.read() == b"ok"
