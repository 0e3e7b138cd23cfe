"""The link to shared drafters, over real sockets."""

import random
import socket
import time
from contextlib import ExitStack, closing
from types import SimpleNamespace

import numpy as np
import pytest
import zmq
from msgspec.msgpack import encode
from msgspec.structs import replace
from support.engines import wait_for
from support.fuzz import spoilt
from support.guests import HELLO, MAX_LEN, SECRET, K, Shared, Worker
from support.made_up import VOCAB
from support.server import free_port

from vllm_ssd.fleet import admission, dialer, encryption
from vllm_ssd.fleet.channel import GuestChannel
from vllm_ssd.fleet.limits import FRAME_BYTES, MESSAGE_BYTES
from vllm_ssd.link.channel import Channel, Listener
from vllm_ssd.link.messages import (
    Add,
    Beat,
    Constraints,
    Done,
    Failed,
    Part,
    Plan,
    Read,
    Ready,
    Reload,
    Room,
    Sampling,
    Scope,
    Sleep,
)
from vllm_ssd.link.supervisor import Connection
from vllm_ssd.tree.copy import NAME, NODE


@pytest.fixture
def keep():
    with ExitStack() as stack:
        yield lambda one: stack.enter_context(closing(one))


@pytest.fixture
def warnings(monkeypatch):
    said = []
    monkeypatch.setattr(dialer.logger, "warning", lambda _, at, why: said.append(why))
    return said


def test_either_side_may_start_first_or_restart(keep, warnings):
    address = f"tcp://127.0.0.1:{free_port()}"
    worker = keep(Worker(address))
    worker.add(0)
    for restarts in range(2):
        wait_for(lambda: "it cannot be reached" in warnings, 30)
        assert worker.step() == [0] and not worker.client.stats()["drafter_up"]
        warnings.clear()
        with closing(Shared(address)):
            worker.step_until([K])
            assert worker.client.stats()["restarts"] == restarts and not warnings


def test_a_request_stays_with_one_drafter_until_that_goes(keep):
    first, second = keep(Shared(requests=4)), keep(Shared(requests=4))
    worker = keep(Worker(first.address, second.address)).connected()
    requests = [worker.add(seed) for seed in range(4)]
    numbers = [one.number for one in requests]
    assert all(worker.step() == [K] * 4 for _ in range(10))
    assert [one.number for one in requests] == numbers
    assert [len(one.drafter.roster.by_tree) for one in (first, second)] == [2, 2]
    first.close()
    wait_for(lambda: not worker.dialers[0].connection, 30)
    worker.step_until([K] * 4)
    assert len(second.drafter.roster.by_tree) == 4


def test_a_draining_drafter_finishes_its_requests_and_gets_no_more(keep, warnings):
    shared = keep(Shared())
    worker = keep(Worker(shared.address)).connected()
    worker.add(0)
    shared.drains = True
    wait_for(lambda: shared.admission.is_draining, 30)
    keep(Worker(shared.address))
    wait_for(lambda: "it is shutting down" in warnings, 30)
    worker.add(1)
    assert worker.step() == worker.step() == [K, 0]
    worker.proposer.remove(0)
    wait_for(lambda: worker.client.listen() or not shared.admission.guests, 30)


@pytest.mark.parametrize("says_goodbye", [True, False])
def test_a_client_that_has_gone_is_freed(keep, monkeypatch, says_goodbye):
    shared = keep(Shared())
    worker, drafter = keep(Worker(shared.address)).connected(), shared.drafter
    worker.add(0, 200)
    assert worker.step() == [K] and drafter.roster.pool.usage > 0
    monkeypatch.setattr(admission, "_SILENT_SECONDS", 60 if says_goodbye else 0.2)
    if says_goodbye:
        worker.close()
    else:
        worker.dialers[0].connection.channel.beat = lambda: None
    wait_for(lambda: not len(drafter.clients), 30)
    assert drafter.roster.pool.usage == 0
    assert drafter.grower.forest.free == drafter._model.limits.nodes


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"protocol": 99}, "engine speaks protocol 99 and the drafter 4"),
        ({"traits": {"tokenizer": "x"}}, "tokenizer is x, but the drafter's is ours"),
        ({"traits": {}}, "verify is absent, but the drafter's is coupled"),
        ({"width": K + 1}, "num_speculative_tokens is 5, but the drafter allows 4"),
        ({"vocab_size": VOCAB + 1}, "vocabulary size is 1000001"),
    ],
)
def test_a_mismatch_is_named_once(keep, warnings, change, words):
    shared = keep(Shared())
    keep(Worker(shared.address, hello=replace(HELLO, **change)))
    wait_for(lambda: shared.admission.refusals["mismatch"] > 1, 30)
    assert len(warnings) == 1 and words in warnings[0] and not shared.admission.guests


def test_an_engine_keeps_within_the_limits(keep, warnings):
    shared = keep(Shared(clients=1))
    worker = keep(Worker(shared.address)).connected()
    worker.add(0, MAX_LEN + 1)
    worker.add(1, MAX_LEN - 30)
    worker.add(2)
    worker.add(3)
    assert worker.step() == [0, K, K, 0]
    # The second outgrows the context, which makes room for the last.
    assert [worker.step() for _ in range(32)][-1] == [0, 0, K, K]
    assert not warnings and not shared.admission.refusals
    keep(Worker(shared.address))
    wait_for(lambda: warnings == ["it has its most clients, 1"], 30)


def greeted(keep, address):
    channel = GuestChannel(address, SECRET)
    keep(SimpleNamespace(close=channel.hang_up))
    assert channel.event(30) == zmq.Event.HANDSHAKE_SUCCEEDED
    channel.send(HELLO)
    assert isinstance(channel.receive(30)[0], Ready)
    return channel


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([Add(n, [1], Sampling()) for n in range(3)], "may have 2 requests"),
        ([Add(0, [1] * (MAX_LEN + 1), Sampling())], "from 1 to 500 tokens"),
        ([Add(0, [1], Sampling(), constraints=Constraints(1, stops=[-1]))], "range"),
        ([Add(0, [1], Sampling(), Scope(bytes(MESSAGE_BYTES)))], "longer than 8 MiB"),
        ([Part(encode(Part(b"", True)), True)], "Part is out of place"),
        ([Sleep()], "Sleep is out of place"),
        ([Reload("other")], "Reload is out of place"),
    ],
)
def test_what_is_past_a_limit_is_refused(keep, messages, words):
    shared = keep(Shared())
    channel = greeted(keep, shared.address)
    for message in messages:
        channel.send(message)
    (failed,) = wait_for(
        lambda: [m for m in channel.receive(1) if type(m) is Failed], 9
    )
    assert words in failed.error
    wait_for(lambda: not len(shared.drafter.clients), 30)


@pytest.mark.parametrize("size", [FRAME_BYTES - 300, FRAME_BYTES, 7 << 20])
def test_a_message_may_be_longer_than_a_frame(keep, size):
    shared, digest = keep(Shared()), random.Random(0).randbytes(size)
    channel = greeted(keep, shared.address)
    channel.send(Add(0, [1, 2], Sampling(), Scope(digest)))
    (request,) = wait_for(lambda: list(shared.drafter.roster), 30)
    assert request.scope == digest
    plans = wait_for(lambda: [m for m in channel.receive(1) if type(m) is Plan], 30)
    assert max(plan.seen for plan in plans) <= channel.sent == 2


def test_a_key_holder_that_sends_extra_frames_is_dropped(keep):
    shared = keep(Shared())
    channel = greeted(keep, shared.address)
    channel.socket.send_multipart([encode(Beat())] * 2)
    wait_for(
        lambda: shared.admission.refusals["message"] and not shared.admission.guests, 30
    )
    channel = greeted(keep, shared.address)
    channel.socket.send_multipart([bytes(7 << 20)] * 60, copy=False)
    assert channel.event(30) == zmq.Event.DISCONNECTED


@pytest.mark.parametrize("key", [SECRET[::-1], "only the drafter's public key"])
def test_no_key_or_the_wrong_one_gets_nothing(keep, warnings, monkeypatch, key):
    shared = keep(Shared(key=SECRET))
    with closing(Worker(shared.address, key=SECRET).connected()) as worker:
        worker.add(0)
        assert worker.step() == [K]
    if key.startswith("only"):
        pair = encryption._pair
        monkeypatch.setattr(
            encryption,
            "_pair",
            lambda k, side: pair(SECRET if side == b"drafter" else k, side),
        )
    wait_for(lambda: not shared.admission.guests, 30)
    stranger = keep(Worker(shared.address, key=key))
    wait_for(lambda: warnings, 30)
    (warning,) = warnings
    assert (
        "unless both sides have the same key" in warning and "VLLM_SSD_KEY" in warning
    )
    assert not (stranger.dialers[0].connection or shared.admission.guests)


def test_a_port_that_only_hangs_up_is_not_blamed_on_the_key(keep, warnings):
    """A dying drafter does that, and so does a proxy with none behind it."""
    proxy = keep(socket.create_server(("127.0.0.1", 0)))
    proxy.settimeout(30)
    keep(Worker(f"tcp://127.0.0.1:{proxy.getsockname()[1]}"))
    for _ in range(2):
        proxy.accept()[0].close()
    assert wait_for(lambda: warnings, 30) == ["it cannot be reached"]


def test_a_worker_outlives_whatever_a_drafter_says(keep, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, listener = random.Random(0), keep(Listener("."))
    channel = Channel(".")
    keep(SimpleNamespace(close=channel.close))
    channel.close, link = lambda: None, SimpleNamespace(connection=None, restarts=0)
    worker, served, faults = Worker(dialers=[link]), 0, 0
    request = worker.add(0)
    request.branches, worker.proposer._timeout = True, lambda: 0
    channel.send(HELLO)
    ((name, _),) = listener.receive(30)
    for _ in range(1500):
        if not link.connection or link.connection.fault:
            ready, faults = Ready("", 0.0, 64, Room(1, 9999, K, VOCAB)), faults + 1
            link.connection = Connection(None, channel, ready)
            worker.step()
        node = np.zeros(1, NODE)
        node["request"], node["key"] = request.number, request.tree.key
        node["position"], node["chances"] = len(request.tokens) - 1, 0.1
        node["tokens"] = [rng.randrange(6) for _ in range(8)]
        reading = np.zeros(1, NAME).tobytes()
        plan = Plan(channel.sent, False, reading, {request.number: 40}, 1, 0.5)
        read = Read(channel.sent, node.tobytes(), b"", 1, 0.01)
        data = spoilt(rng, rng.choice([read, read, read, plan, ready, Done()]))
        listener.socket.send_multipart([name, data])
        assert channel.socket.poll(30_000)
        worker.client.listen()
        drafts = worker.proposer._drafts([0])
        is_real = drafts.chances[0] > 0
        tokens = drafts.rows["token"][0, 1:][is_real].tolist()
        rows = set(
            zip(drafts.rows["parent"][0, 1:][is_real].tolist(), tokens, strict=True)
        )
        assert all(0 <= token < VOCAB for token in tokens) and len(rows) == len(tokens)
        served += len(tokens)
        began = time.monotonic()
        worker.step()
        assert time.monotonic() - began < 30 and worker.client.patience(K) <= 5
        listener.receive()
    assert served > 500 and faults > 100
