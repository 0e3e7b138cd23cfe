import os
import signal
import subprocess
import sys
import tempfile
import time

import pytest
from support.engines import is_gone, wait_for

from vllm_ssd.config.options import Options
from vllm_ssd.control.rule import Setting
from vllm_ssd.link import supervisor
from vllm_ssd.link.channel import Channel, Listener
from vllm_ssd.link.client import DrafterClient
from vllm_ssd.link.messages import Add, Load, Loading, Remove, Sampling
from vllm_ssd.link.request import Request
from vllm_ssd.paper.proposer import FixedProposer
from vllm_ssd.sources.model.meter import Verified
from vllm_ssd.sources.speedup import StepSize
from vllm_ssd.trace import Trace
from vllm_ssd.tree.matches import Matches


def test_sending_never_blocks_and_each_client_is_told_apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = Channel("."), Channel(".")
    sent = [Add(0, list(range(500_000)), Sampling()), *[Remove(0)] * 5000]
    for message in sent:  # Nobody listens yet.
        first.send(message)
    second.send(Remove(7))
    listener, received = Listener("."), {}
    while sum(map(len, received.values())) <= len(sent):
        for client, message in wait_for(lambda: listener.receive(0.1), 10):
            received.setdefault(client, []).append(message)
    other, one = sorted(received, key=lambda client: len(received[client]))
    assert (received[one], received[other]) == (sent, [Remove(7)])
    listener.send(other, Loading())
    assert second.receive(10) == [Loading()] and first.receive(0.1) == []
    for end in (first, second, listener):
        end.close()


def test_an_end_that_was_never_closed_does_not_hold_up_its_process(tmp_path):
    code = """
import gc
from vllm_ssd.link.channel import Channel
from vllm_ssd.link.messages import Remove
for keep in (False, True):
    channel = Channel(".")
    channel.send(Remove(0))
    channel.cycle = channel
    channel = keep and channel
    gc.collect()
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, timeout=60, check=True)


# Stands in for a drafter with a fault. It answers a wait with the root, if at all.
FAULTY = """
import os, sys
import numpy as np
from vllm_ssd.link.channel import Listener
from vllm_ssd.link.messages import *
from vllm_ssd.tree.copy import NODE
from vllm_ssd.tree.keys import FIRST_KEY, key_after
fault, _, folder, heartbeat, _ = sys.argv[1:]
listener, seen = Listener(folder), 0
while True:
    os.write(int(heartbeat), b".")
    for client, message in listener.receive(0.05):
        seen += 1
        if isinstance(message, Load):
            listener.send(client, Loading())
            failed = Failed("OSError: no weights")
            listener.send(client, failed if fault == "load" else Ready("", 0.0, 64))
        if isinstance(message, Step) and message.is_awaited:
            node = np.zeros(1, NODE)
            node["key"], node["position"] = key_after(FIRST_KEY, 0, [5, 6]), 2
            node["tokens"] = {"token": 100, "negative": -1}.get(fault, 7)
            node["chances"] = np.nan if fault == "chance" else 0.5
            data = node.tobytes()[: -1 if fault == "short" else None]
            if fault == "noise":
                listener.socket.send_multipart([client, b"junk"])
            elif fault != "mute":
                seconds = -1 if fault == "time" else 0
                listener.send(client, Read(seen, data, b"", 1, seconds))
"""


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setattr(supervisor, "_MIN_HANG_SECONDS", 2.0)
    load, started = Load({"model": "draft"}, Options(), 1, 1, None, 100, False), []

    def start(fault):
        command = sys.executable, "-c", FAULTY, fault
        started.append(supervisor.Supervisor(load, os.environ, [], command))
        return started[-1]

    yield start
    for one in started:
        one.close()


def waited(watcher, timeout_ms):
    """A proposer whose request has just waited for a draft of one token."""
    watcher.wait_until_started()
    options = Options(fallback="wait", timeout_ms=timeout_ms)
    setting = Setting(1, 32, True, True, 0.0, 10, 10)
    client = DrafterClient(watcher, 100)
    proposer = FixedProposer(client, options, setting, Matches(100), Trace("target"))
    proposer.add(0, Request([1], Sampling()))
    for token, width in ((5, 0), (6, 1)):
        proposer.propose([Verified(0, [token], 0, 0, 0)], StepSize(1, 1), width)
    return proposer


def test_a_load_error_reaches_the_worker(start):
    with pytest.raises(supervisor.DrafterError, match="draft: OSError: no weights"):
        start("load").wait_until_started()


def test_the_log_shows_that_the_drafter_is_loading(start, monkeypatch):
    said = []
    monkeypatch.setattr(supervisor, "_PROGRESS_SECONDS", 0.01)
    monkeypatch.setattr(supervisor.logger, "info", lambda *a: said.append(a[0] % a[1:]))
    start("none").wait_until_started()
    assert len(said) > 1 and "still loading and compiling draft, after" in said[0]


def test_the_link_leaves_no_name_for_others_to_reach(start, monkeypatch):
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        watcher = start("none")
        watcher.wait_until_started()
        assert os.listdir(folder) == []
    assert waited(watcher, 60_000).requests[0].draft["token"].tolist() == [7]


@pytest.mark.parametrize("fault", ["token", "negative", "chance"])
def test_a_node_that_makes_no_sense_is_not_served(start, fault):
    proposer = waited(start(fault), 60_000)
    assert proposer.requests[0].draft["token"].tolist() == []
    assert proposer.client.stats()["drafter_tokens"] == 1 and proposer.client.is_up


@pytest.mark.parametrize("fault", ["noise", "short", "time", "mute"])
def test_a_drafter_that_beats_but_does_not_answer_is_replaced(start, fault):
    watcher = start(fault)
    pid = watcher.wait_until_started().pid
    proposer = waited(watcher, 1000)
    proposer.propose([Verified(0, [7], 0, 0, 0)], StepSize(1, 1), 1)
    stats = proposer.stats
    assert stats()["timeouts"] == (fault == "mute")
    assert stats()["misses_drafter_down"] == 2
    wait_for(lambda: stats()["restarts"] == 1, 30)
    assert is_gone(pid)


def test_restarts_back_off(start, monkeypatch):
    watcher, delays = start("mute"), []
    watcher.wait_until_started()
    monkeypatch.setattr(
        supervisor.logger, "warning", lambda _, s, why: delays.append(s)
    )
    watcher._command = sys.executable, "-c", "raise SystemExit(3)"
    watcher.connection.fault = "test"
    wait_for(lambda: len(delays) >= 3, 30)
    assert delays[:3] == [0.5, 1, 2]


def test_the_warning_says_how_the_drafter_ended(start, monkeypatch):
    watcher, causes = start("mute"), []
    pid = watcher.wait_until_started().pid
    monkeypatch.setattr(
        supervisor.logger, "warning", lambda _, s, why: causes.append(why)
    )
    watcher._command = sys.executable, "-c", "raise SystemExit(3)"
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: len(causes) >= 2, 30)
    assert "signal 9 (Killed)" in causes[0] and "exited with code 3" in causes[1]


def test_closing_ends_the_drafter(start):
    watcher = start("mute")
    pid = watcher.wait_until_started().pid
    watcher.close()
    assert is_gone(pid)
    time.sleep(0.7)
    assert watcher.connection is None and watcher.restarts == 0
