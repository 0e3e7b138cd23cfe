"""One drafter and several clients, with a made-up model and no sockets or clock."""

from collections import Counter
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
from support.guests import K, shared_load
from support.made_up import model_for, text

from vllm_ssd.fleet.drafter import SharedDrafter
from vllm_ssd.link.messages import (
    NEVER,
    Add,
    Progress,
    Read,
    Remove,
    Sampling,
    Scope,
    Step,
)
from vllm_ssd.tree.grower import Grower
from vllm_ssd.tree.keys import FIRST_KEY
from vllm_ssd.tree.priorities import Aim

WAITING = Aim(32, 0.0, K, branches=True, overlaps=True)
AHEAD = WAITING._replace(served=np.uint64(FIRST_KEY).tobytes())


class Rig:
    def __init__(self, blocks=1 << 13):
        load = shared_load(clients=40, requests=64)
        model, self.rows = model_for(load, is_gpu=False), Counter()
        model.max_tokens = model.max_nodes = 33
        model.num_blocks, self._tokens = blocks, count()
        grower, listener = Grower(model.limits, True), SimpleNamespace(send=self._hear)
        self.drafter = SharedDrafter(load, model, grower, listener)

    def _hear(self, client, message):
        if isinstance(message, Read):
            self.rows[client] += message.rows

    def tell(self, client, *messages):
        self.drafter.follow([(client, message) for message in messages])

    def add(self, client, number, length, seed=0, scope=b"", cached=NEVER, shares=True):
        tokens = text(seed)[0][:length]
        scope = Scope(scope, cached, shares)
        self.tell(client, Add(number, tokens, Sampling(0.0, seed), scope, AHEAD))
        return self.drafter.roster[client, number]

    def step(self, client, aim):
        """Every request has missed."""
        own = [one.name[1] for one in self.drafter.roster if one.name[0] == client]
        steps = [Progress(number, [next(self._tokens)], 0, aim) for number in own]
        self.tell(client, Step(steps, aim is WAITING))

    def backlog(self, request):
        return self.drafter.roster.backlog[request.tree]


@pytest.mark.parametrize("flood", ["prompts", "waits", "short prompts"])
@pytest.mark.parametrize("length", [1, 600])
def test_a_flood_leaves_others_their_passes(flood, length):
    rig = Rig()
    for number in range(60):
        rig.add(b"flood", number, 1500 if flood == "prompts" else 1)
    request, waits, before = rig.add(b"other", 0, length, seed=1), [], -1
    for turn in range(80):
        if flood == "short prompts":
            rig.tell(b"flood", Remove(turn))
            rig.add(b"flood", 60 + turn, 40, seed=2, scope=bytes([turn]))
        rig.step(b"flood", WAITING if flood == "waits" else AHEAD)
        if rig.rows[b"other"] > before:
            rig.step(b"other", AHEAD)
            waits.append(0)
        before = rig.rows[b"other"]
        rig.drafter.work()
        waits[-1] += 1
    assert max(waits) <= 4 and rig.backlog(request) <= 2
    assert rig.rows[b"flood"] > 200


def test_a_waiting_worker_goes_first():
    rig = Rig()
    for client in (b"ahead", b"waiting"):
        for number in range(40):
            rig.add(client, number, 1)
    rig.step(b"waiting", WAITING)
    rig.drafter.roster.backlog[:] = 0
    rig.drafter.work()
    assert rig.rows == {b"waiting": 17, b"ahead": 16}


def test_more_clients_than_rows_all_get_turns():
    rig, clients = Rig(), [bytes([n]) for n in range(40)]
    for client in clients:
        rig.add(client, 0, 1)
    for _ in range(12):
        for client in clients:
            rig.step(client, WAITING)
        rig.drafter.work()
    assert len(rig.rows) == 40 and min(rig.rows.values()) >= 6


def test_a_flood_leaves_others_their_share_of_the_kv():
    rig = Rig(blocks=101)
    flood = [rig.add(b"flood", number, 160, seed=number) for number in range(20)]
    assert rig.drafter.roster.pool.free < 20
    other = rig.add(b"other", 0, 500, seed=99)
    for _ in range(200):
        rig.step(b"flood", AHEAD)
        rig.step(b"other", AHEAD)
        assert rig.backlog(other) < NEVER and rig.backlog(flood[0]) < NEVER


def test_many_short_requests_leave_a_newcomer_its_share_of_the_kv():
    rig = Rig(blocks=500)
    for client in (b"a", b"b", b"c"):
        for number in range(64):
            rig.add(client, number, 40, scope=client + bytes([number]))
    assert rig.backlog(rig.add(b"new", 0, 1900, seed=1)) < NEVER


def test_a_client_that_stops_drafting_gives_its_nodes_back():
    rig = Rig()
    for client in (b"a", b"b"):
        rig.add(client, 0, 1)
    while rig.drafter.work():
        pass
    forest = rig.drafter.grower.forest
    assert len(forest.nodes_of([0])) and (kept := len(forest.nodes_of([1])))
    rig.tell(b"a", Step([Progress(0, [], 0, Aim())]))
    assert forest.free == rig.drafter._model.limits.nodes - kept


def test_a_flood_leaves_others_their_share_of_the_nodes():
    rig = Rig()
    for client, requests in ((b"flood", 64), (b"other", 1)):
        for number in range(requests):
            rig.add(client, number, 1)
    rig.drafter.grower.limits = rig.drafter.grower.limits._replace(floor=0.0)
    rig.step(b"flood", AHEAD)
    while rig.drafter.work():
        pass
    assert 0.3 < rig.rows[b"flood"] / rig.drafter._model.limits.nodes < 0.55


def after_an_answer(shares):
    """Gives the rig, and the answer of a request that has ended."""
    rig, answer = Rig(), text(0)[0][100:140]
    first = rig.add(b"first", 0, 100, scope=b"salt", shares=shares)
    rig.tell(b"first", Step([Progress(0, answer, 0, AHEAD)]))
    while rig.backlog(first):
        rig.drafter.work()
    rig.tell(b"first", Remove(0))
    return rig, answer


@pytest.mark.parametrize(
    ("scope", "gives", "takes", "is_recalled"),
    [
        (b"salt", True, True, True),
        (b"pepper", True, True, False),
        (b"salt", True, False, False),
        (b"salt", False, True, False),
    ],
)
def test_answers_are_shared_only_if_both_allow_it(scope, gives, takes, is_recalled):
    rig, answer = after_an_answer(gives)
    second = rig.add(b"second", 0, 100, scope=scope, shares=takes)
    tail = np.array([second.tokens[-16:]])
    found = rig.drafter.grower._matches.find(np.array([second.tree]), tail, 5)
    assert (found.tokens[0].tolist() == answer[:5]) == is_recalled


@pytest.mark.parametrize(
    ("scope", "cached", "backlog"),
    [(b"salt", 96, 3), (b"salt", 64, 35), (b"salt", 0, 99), (b"pepper", 96, 99)],
)
def test_a_prefix_is_reused_no_further_than_vllm_reused_it(scope, cached, backlog):
    rig, _ = after_an_answer(False)
    second = rig.add(b"second", 0, 100, scope=scope, cached=cached)
    assert rig.backlog(second) == backlog
