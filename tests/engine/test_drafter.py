"""The drafter and the link, in orders of events that an engine rarely makes."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
from support.bench import MAX_LEN, SLOTS, Bench, K, Loaded
from support.engines import REAL_CLOCK, Host
from support.models import VOCAB

from vllm_ssd.link import notes
from vllm_ssd.link.client import Verified
from vllm_ssd.link.messages import Sampling
from vllm_ssd.options import Options

SETUPS = {
    "branch attention": ("qwen3", True),
    "block tables": ("llama", False),
    "windowed": ("windowed", True),
    "static round": ("qwen3", True, True),
}


@pytest.fixture(scope="module", params=SETUPS)
def host(request, tiny):
    family, *setup = SETUPS[request.param]
    path = tiny(family)
    with Host(lambda: Loaded(path, *setup), REAL_CLOCK) as host:
        host.setup = request.param
        yield host


class Text:
    """A request on the target's side, which accepts as much as it is told to."""

    def __init__(self, loaded, slot, tokens, sampling):
        self.loaded, self.slot, self.tokens = loaded, slot, tokens
        self.sampling, self.draft = sampling, []

    def verify(self, rng, accepted=None):
        scheduled = (
            len(self.draft) if rng.random() < 0.8 else rng.randint(0, len(self.draft))
        )
        accepted = rng.randint(0, scheduled) if accepted is None else accepted
        new = self.draft[:accepted][: MAX_LEN + 8 - len(self.tokens)]
        context = (self.tokens + new)[-MAX_LEN:]
        likely = self.loaded.scores(context, self.sampling)[0].topk(3).indices.tolist()
        likely = [t for t in likely if [t] != self.draft[accepted : accepted + 1]]
        new.append(likely[0] if rng.random() < 0.8 else rng.randrange(VOCAB))
        self.tokens = self.tokens + new
        return Verified(self.slot, new, scheduled, self.sampling.seed)


def step(bench, texts, rng, draft_len=K, accepted=None):
    verified = [text.verify(rng, accepted) for text in texts]
    for text, draft in zip(
        texts, bench.client.next_drafts(verified, draft_len), strict=True
    ):
        text.draft = draft
        if draft:
            text.loaded.assert_fresh(text.tokens, draft, text.sampling)


def start(bench, loaded, slot, tokens, sampling=None):
    sampling = sampling or Sampling(0.0, 0)
    bench.client.add(slot, next(bench.generations), tokens, sampling)
    return Text(loaded, slot, tokens, sampling)


def assert_blocks_add_up(bench):
    pool, held = bench.drafter.roster.pool, Counter()
    for request in bench.drafter.roster:
        held.update(request.blocks)
        for branch in request.branches:
            assert all(pool._users[block] == 1 for block in branch.blocks)
            held.update(branch.blocks)
    assert held == {block: users for block, users in enumerate(pool._users) if users}
    assert pool.free == pool.capacity - len(held)


def random_events(loaded, seed, blocks):
    rng, bench, texts = random.Random(seed), Bench(loaded, blocks), {}
    stem = [rng.randrange(VOCAB) for _ in range(MAX_LEN)]
    for _ in range(150):
        slot, event = rng.randrange(SLOTS), rng.random()
        if event < 0.15:  # An arrival, perhaps over a preempted request's slot.
            tokens = [*stem[: rng.choice([0, 16, 33, 48, 140])], rng.randrange(VOCAB)]
            sampling = Sampling(rng.choice([0.0, 1.0]), rng.randrange(3))
            texts[slot] = start(bench, loaded, slot, tokens, sampling)
        elif event < 0.22 and slot in texts:  # An abort, or a preemption and return.
            bench.client.remove(slot)
            old = texts.pop(slot)
            if rng.random() < 0.5:
                slot = rng.choice([s for s in range(SLOTS) if s not in texts])
                texts[slot] = start(bench, loaded, slot, old.tokens, old.sampling)
        elif event < 0.24:
            bench.restart()
        elif batch := [text for text in texts.values() if rng.random() < 0.8]:
            bench.delay(rng.choice([None, None, None, 0, 1, 3]))
            step(bench, batch, rng, rng.choice([K, K, K, K, 2, 0]))
        bench.work(rng.choice([0, 1, 2, 4, None, None]))
        assert_blocks_add_up(bench)
    for slot in texts:
        bench.client.remove(slot)
    bench.work()
    assert (
        bench.client.stats()["draft_kv_usage"] == bench.drafter.roster.pool.usage == 0
    )
    return bench.client.stats()


@pytest.mark.parametrize(("seed", "blocks"), [(0, None), (1, 60), (2, 24)])
def test_no_stale_draft_and_no_leaked_block(host, seed, blocks):
    stats = host.run(random_events, seed, blocks)
    assert stats["hits"] > stats["late"]
    assert stats["late"] > 0 or host.setup == "static round"  # That is never half done.
    assert stats["misses_not_predicted"] > 0 and stats["misses_not_followed"] > 0
    misses = sum(count for name, count in stats.items() if name.startswith("misses"))
    assert stats["hits"] + misses == stats["lookups"]


def long_run(loaded, accepted):
    rng, bench = random.Random(0), Bench(loaded)
    text = start(bench, loaded, 0, [5, 6, 7])
    while len(text.tokens) < MAX_LEN - 2 * K - 1:
        bench.work()
        step(bench, [text], rng, accepted=accepted)
        assert len(text.draft) == K or len(text.tokens) == 4
    return bench.client.stats()


@pytest.mark.parametrize("accepted", [0, K])
def test_a_hit_equals_a_fresh_draft(host, accepted):
    stats = host.run(long_run, accepted)
    assert stats["hits"] > 0 and stats["late"] == 0


def run_short_of_blocks(loaded):
    rng, bench = random.Random(0), Bench(loaded, blocks=26)
    texts = [start(bench, loaded, n, [n + 9] * 40) for n in range(3)]
    history = []
    while len(texts[0].tokens) < 100:
        bench.work()
        history.append([len(r.branches) for r in bench.drafter.roster])
        step(bench, texts, rng, accepted=0)
    assert texts[0].draft and not texts[2].draft
    bench.client.remove(0)
    for _ in range(2):
        bench.work()
        step(bench, texts[1:], rng, accepted=0)
    assert texts[2].draft
    return history


def test_branches_are_shed_before_requests_which_then_come_back(host):
    if host.setup == "static round":
        pytest.skip("its branches hold no blocks")
    history = host.run(run_short_of_blocks)
    all_there = [counts for counts in history if len(counts) == 3]
    assert 3 < sum(all_there[1]) < 3 * 8 and all_there[-1] == [1, 1, 1]
    assert len(history[-1]) == 2


def prompt_beside_a_running_request(loaded):
    rng, bench = random.Random(0), Bench(loaded)
    running = start(bench, loaded, 0, [5, 6, 7])
    bench.work()
    step(bench, [running], rng)
    start(bench, loaded, 1, list(range(150)))
    followed = []
    for _ in range(6):
        bench.work(1 + 1 + K)  # Predict, one chunk, and the branches.
        step(bench, [running], rng)
        followed.append(bench.table.follows(1, 2))
    return followed, bench.client.stats()


def test_a_long_prompt_moves_on_and_starves_no_table(host):
    followed, stats = host.run(prompt_beside_a_running_request)
    assert followed[-1]
    assert stats["hits"] > 0 and stats["late"] == 0


def warm_up_as_on_a_gpu(loaded):
    model = Bench(loaded).model
    model.on_cpu = False
    with torch.inference_mode():
        seconds = model.warm_up()
    return seconds, model.tokens


def test_a_gpus_warm_up_runs_and_is_not_counted(host):
    seconds, tokens = host.run(warm_up_as_on_a_gpu)
    assert seconds > 0 and tokens == 0


def with_nan_logits(loaded):
    rng, bench = random.Random(0), Bench(loaded)
    text, logits = start(bench, loaded, 0, [5, 6, 7]), loaded.engine.logits
    loaded.engine.logits = lambda hidden: logits(hidden) * torch.nan
    for _ in range(3):
        bench.work()
        step(bench, [text], rng)
        assert text.draft == []
    loaded.engine.logits = logits
    step(bench, [text], rng)
    return text.draft, bench.client.stats()


def test_nan_is_no_draft(host):
    draft, stats = host.run(with_nan_logits)
    assert (
        len(draft) == K and stats["hits"] == stats["drafts"] == stats["timeouts"] == 0
    )


def follow_a_script(loaded, options, sampling):
    """The drafts, branches and passes for outcomes that do not depend on the options.

    The text is made of three tokens, so that an n-gram is often right.
    """
    rng, bench, logits = (
        random.Random(0),
        Bench(loaded, None, options),
        loaded.engine.logits,
    )
    loaded.engine.logits = lambda hidden: logits(hidden).index_fill(
        1, torch.arange(3, VOCAB), -torch.inf
    )
    bench.client.add(0, 1, [0, 1, 2], sampling)
    draft, drafts, ends, passes = [], [], [], 0
    for _ in range(20):
        bench.work()
        ends.append([b.outcome.accepted for b in bench.drafter.roster[0].branches])
        accepted = rng.randint(0, len(draft))
        tokens = [*draft[:accepted], 9]  # Always a miss.
        verified = Verified(0, tokens, len(draft), sampling.seed)
        bench.delay(99)
        bench.client._options = Options(timeout_ms=60_000)
        (draft,) = bench.client.next_drafts([verified], K)
        passes += 99 - bench.passes_in_a_wait
        drafts.append((draft, bench.client.served(0)[2]))
    loaded.engine.logits = logits
    return drafts, ends, passes


@pytest.mark.parametrize("verify", ["coupled", "ratio"])
def test_staged_drafts_are_the_same_and_take_fewer_passes(host, verify):
    if host.setup == "static round":
        pytest.skip("staged drafting goes pass by pass")
    (drafts, _, passes), (staged, _, fewer) = (
        host.run(follow_a_script, {"staged": on, "verify": verify}, Sampling(1.0, 1))
        for on in (False, True)
    )
    assert [draft for draft, _ in staged] == [draft for draft, _ in drafts]
    assert fewer < passes


def test_uniform_fan_out_gives_each_position_its_share(host):
    options = {"fan_out": "uniform", "budget": K + 1}
    _, ends, _ = host.run(follow_a_script, options, Sampling(0.0, 0))
    assert all(sorted(one) == list(range(K + 1)) for one in ends[2:])


def test_saguaro_sampling_damps_the_likeliest_tokens(host):
    options = {"verify": "ratio", "fan_out": "uniform", "budget": K + 1}
    first = [
        host.run(follow_a_script, options | {"saguaro_c": c}, Sampling(2.0, 1))[0][1][
            1
        ][0]
        for c in (1, 0.25)
    ]
    as_it_was, damped = (np.exp(note[notes.LOGITS][:3] / 2.0) for note in first)
    as_it_was[0] *= 0.25
    assert damped == pytest.approx(as_it_was / as_it_was.sum(), rel=1e-3)
