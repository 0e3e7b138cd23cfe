"""The drafter and the proposer, in orders of events that an engine rarely makes."""

import random
from collections import Counter
from itertools import pairwise, product

import numpy as np
import pytest
import torch
from support.bench import MAX_LEN, SLOTS, Bench, K, Loaded
from support.engines import REAL_CLOCK, Host, wait_for
from support.models import VOCAB

from vllm_ssd.drafter.model.draws import SHARPNESS
from vllm_ssd.link.messages import NEVER, Constraints, Grammar, Sampling, Scope
from vllm_ssd.link.request import Request
from vllm_ssd.sources.model.meter import Verified
from vllm_ssd.sources.speedup import StepSize

ONE_ROW = StepSize(1, 1)
SETUPS = {
    "windowed": ("windowed", True),
    "vLLM's backend": ("llama", False),
    "graphs": ("qwen3", True, True),
}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(n, marks=[pytest.mark.slow] * (n == "graphs")) for n in SETUPS
    ],
)
def host(request, tiny):
    family, *setup = SETUPS[request.param]
    path = tiny(family)
    with Host(lambda: Loaded(path, *setup), REAL_CLOCK) as host:
        host.setup = request.param
        yield host


def served(request):
    return request.draft["token"].tolist()


class Text:
    """A request on the target's side, which accepts as much as it is told to."""

    def __init__(self, bench, loaded, slot, tokens, sampling=None):
        self.loaded, self.slot, self.tokens = loaded, slot, tokens
        self.sampling, self.draft = sampling or Sampling(0.0, 0), []
        scope = Scope(cached_tokens=len(tokens))
        bench.proposer.add(slot, Request(list(tokens), self.sampling, scope))

    def verify(self, rng, accepted=None):
        scheduled = len(self.draft)
        if rng.random() < 0.2:  # The scheduler or a grammar cut the draft short.
            scheduled = rng.randint(0, scheduled)
        accepted = rng.randint(0, scheduled) if accepted is None else accepted
        new = self.draft[:accepted][: max(0, MAX_LEN + 8 - len(self.tokens))]
        context = (self.tokens + new)[-MAX_LEN:]
        likely = self.loaded.scores(context, self.sampling)[0].topk(3).indices.tolist()
        likely = [t for t in likely if [t] != self.draft[accepted : accepted + 1]]
        new.append(likely[0] if rng.random() < 0.8 else rng.randrange(VOCAB))
        self.tokens = self.tokens + new
        return Verified(self.slot, new, len(new) - 1, scheduled, self.sampling.seed)


def step(bench, texts, rng, width=K, accepted=None):
    bench.proposer.propose(
        [text.verify(rng, accepted) for text in texts], ONE_ROW, width
    )
    for text in texts:
        text.draft = served(bench.proposer.requests[text.slot])
        if text.draft:
            text.loaded.assert_fresh(text.tokens, text.draft, text.sampling)


def assert_nothing_leaks(bench):
    roster, forest = bench.drafter.roster, bench.drafter.grower.forest
    held = Counter(block for request in roster for block in request.blocks)
    assert held == {block: n for block, n in enumerate(roster.pool._users) if n}
    assert roster.pool.free == roster.pool.capacity - len(held)
    reached, nodes = [], [node for node, _, _ in bench.live_nodes()]
    parents = [request.tree for request in roster]
    while parents := [n for n in forest.children["node"][parents].flat if n >= 0]:
        reached += parents
    assert sorted(reached) == nodes
    assert forest.free == bench.model.limits.nodes - len(nodes)


def assert_a_node_has_fresh_scores(bench, loaded, rng):
    """Whatever roots its ancestors were read under, and wherever their KV has gone."""
    if nodes := list(bench.live_nodes()):
        node, request, tokens = rng.choice(nodes)
        samplers, grower = bench.drafter._samplers, bench.drafter.grower
        temperature = float(samplers._floats[0, request.tree])
        sampling = Sampling(temperature, int(samplers._integers[0, request.tree]))
        scores = loaded.scores(tokens, sampling)[0] * (temperature or 1)
        fresh = (
            (scores / SHARPNESS)
            .softmax(0)[grower.forest.children["token"][node].tolist()]
            .numpy()
        )
        probs = grower._evidence.probs[node]
        assert probs[probs > 0] == pytest.approx(fresh[probs > 0], abs=2e-3)


def random_events(loaded, seed, blocks):
    rng, bench, texts = random.Random(seed), Bench(loaded, blocks), {}
    stem = [rng.randrange(VOCAB) for _ in range(MAX_LEN)]
    for _ in range(100):
        slot, event = rng.randrange(SLOTS), rng.random()
        if event < 0.15:  # An arrival, perhaps over a preempted request's slot.
            tokens = [*stem[: rng.choice([0, 16, 33, 48, 150])], rng.randrange(VOCAB)]
            sampling = Sampling(rng.choice([0.0, 1.0]), rng.randrange(3))
            texts[slot] = Text(bench, loaded, slot, tokens, sampling)
        elif event < 0.22 and slot in texts:  # An abort, or a preemption and return.
            bench.proposer.remove(slot)
            old = texts.pop(slot)
            if rng.random() < 0.5:
                slot = rng.choice([s for s in range(SLOTS) if s not in texts])
                texts[slot] = Text(bench, loaded, slot, old.tokens, old.sampling)
        elif event < 0.24:
            bench.restart()
        elif batch := [text for text in texts.values() if rng.random() < 0.8]:
            bench.passes_in_a_wait = rng.choice([None] * 6 + [0, 2])
            step(bench, batch, rng, rng.choice([K, K, K, K, 2, 0]))
        bench.work(rng.choice([0, 1, 2, 4, 8]))
        assert_nothing_leaks(bench)
        assert_a_node_has_fresh_scores(bench, loaded, rng)
    for slot in texts:
        bench.proposer.remove(slot)
    bench.work()
    assert bench.client.stats()["draft_kv_usage"] == 0 and not list(bench.live_nodes())
    return bench.client.stats()


@pytest.mark.parametrize(("seed", "blocks"), [(0, None), (2, 20)])
def test_no_stale_score_and_no_leak(host, seed, blocks):
    stats = host.run(random_events, seed, blocks)
    assert stats["hits"] > stats["late"] > 0 and stats["misses_not_predicted"] > 0
    misses = sum(count for name, count in stats.items() if name.startswith("misses"))
    assert stats["hits"] + misses == stats["lookups"]


def accept_everything(loaded):
    rng, bench = random.Random(0), Bench(loaded, budget=1)
    text = Text(bench, loaded, 0, [5, 6, 7])
    step(bench, [text], rng)
    while len(text.tokens) < MAX_LEN - 2 * K - 1:
        step(bench, [text], rng, accepted=K)
        assert len(text.draft) == K
    return len(text.tokens), bench.client.stats()["drafter_tokens"]


def test_an_accepted_token_is_read_only_once(host):
    length, read = host.run(accept_everything)
    assert length <= read <= length + 2 * K


def run_short_of_blocks(loaded):
    rng, bench = random.Random(0), Bench(loaded, blocks=16)
    texts = [Text(bench, loaded, n, [n + 9] * 60) for n in range(3)]
    while len(texts[0].tokens) < 90:
        step(bench, texts, rng, accepted=0)
    assert texts[0].draft and texts[1].draft and not texts[2].draft
    assert bench.proposer.requests[2].backlog == NEVER
    bench.proposer.remove(0)
    for _ in range(2):
        bench.work(4)
        step(bench, texts[1:], rng, accepted=0)
    return texts[2].draft, bench.client.stats()


def test_the_newest_request_is_shed_and_comes_back(host):
    draft, stats = host.run(run_short_of_blocks)
    assert len(draft) == K and stats["misses_not_followed"] > 0 == stats["timeouts"]


def prompt_beside_a_running_request(loaded):
    rng, bench = random.Random(0), Bench(loaded)
    running = Text(bench, loaded, 0, [5, 6, 7])
    step(bench, [running], rng)
    Text(bench, loaded, 1, list(range(150)))
    for _ in range(5):
        before = bench.client.counters.drafter_tokens
        bench.work(3)  # Never enough to finish the running request's tree.
        step(bench, [running], rng)
        assert len(running.draft) == K < bench.client.counters.drafter_tokens - before
    return bench.proposer.requests[1].backlog


def test_a_long_prompt_moves_on_beside_a_busy_tree(host):
    assert host.run(prompt_beside_a_running_request) == 0


def with_nan_logits(loaded):
    rng, logits = random.Random(0), loaded.engine.logits
    spoiler = torch.tensor(torch.nan, device=loaded.engine.device)
    loaded.engine.logits = lambda hidden: logits(hidden) * spoiler
    bench = Bench(loaded)
    text = Text(bench, loaded, 0, [5, 6, 7])
    for _ in range(3):
        bench.work()
        step(bench, [text], rng)
        assert text.draft == []
    spoiler.fill_(1)
    step(bench, [text], rng)
    loaded.engine.logits = logits
    return text.draft, bench.client.stats()


def test_nan_is_no_draft(host):
    draft, stats = host.run(with_nan_logits)
    assert len(draft) == K and stats["drafts"] == stats["timeouts"] == 0


def copy_a_text(loaded, staged):
    """The text is a cycle of 30 tokens, and the draft is made to know it."""
    bench = Bench(loaded, staged=staged)
    read = bench.model.read

    def read_a_cycle(rows, draws, edits):
        tokens, probs, rest = read(rows, draws, edits)
        tokens[:, 0] = (rows.tokens[len(rows.slots) :] + 1) % 30
        return tokens, probs, rest

    bench.model.read = read_a_cycle
    bench.proposer.add(0, request := Request(list(range(30)) * 2, Sampling(0.0, 0)))
    for _ in range(10):
        new = [
            (request.tokens[-1] + n + 1) % 30 for n in range(len(served(request)) + 1)
        ]
        assert served(request) == new[:-1]
        bench.proposer.propose(
            [Verified(0, new, len(new) - 1, len(new) - 1, 0)], ONE_ROW, K
        )
        assert_nothing_leaks(bench)
    return bench.passes


def test_a_copy_takes_fewer_passes_with_matches(host):
    if host.setup == "vLLM's backend":
        pytest.skip("there a node cannot share a pass with its parent")
    assert 2 * host.run(copy_a_text, True) < host.run(copy_a_text, False)


def spell_a_key(loaded, forces):
    """Gives the passes for a text that its grammar leaves no choice in."""
    from transformers import AutoTokenizer

    words = " one two three four five six seven eight nine ten"
    words += " red green blue black white cat dog sun sea sky"
    path = loaded.load.engine_args["model"]
    given = Constraints(3, grammar=Grammar("xgrammar", "REGEX", words + "[a-z]*", []))
    bench, answer = (
        Bench(loaded, staged=True, budget=8),
        AutoTokenizer.from_pretrained(path).encode(words),
    )
    constrainer = bench.drafter._constraints
    constrainer.force = constrainer.force if forces else None
    bench.proposer.add(
        0, Request([1, 2, 3], Sampling(0.0, 0), started=True, constraints=given)
    )
    bench.work(1)
    wait_for(lambda: not constrainer.unready(), 120)
    # Each token is favoured over its own beginnings, as a trained model's would be.
    constrainer.add(
        0,
        bench.drafter.roster.by_tree[0].tokens,
        Constraints(3, bias=dict.fromkeys(answer, 100.0)),
    )
    before = bench.passes
    for start in range(0, 15, K + 1):
        new = answer[max(0, start - K) : start + 1]
        bench.proposer.propose([Verified(0, new, len(new) - 1, K, 0)], ONE_ROW, K)
        assert served(bench.proposer.requests[0]) == answer[start + 1 : start + 1 + K]
        assert_nothing_leaks(bench)
    return bench.passes - before


def test_a_token_that_a_grammar_forces_needs_no_pass(host):
    if host.setup != "graphs":
        pytest.skip("one setup shows it")
    assert 2 * host.run(spell_a_key, True) <= host.run(spell_a_key, False)


def runs_along_matches(loaded):
    """Gives how many nodes were read in one pass with their parents."""
    rng, bench, shared = random.Random(0), Bench(loaded, staged=True, budget=8), []
    read = bench.model.read

    def read_and_count(rows, draws, edits):
        nodes = rows.paths[np.arange(len(rows.depths)), rows.depths]
        shared.extend(
            set(nodes) & set(bench.drafter.grower.forest.nodes["parent"][nodes])
        )
        return read(rows, draws, edits)

    bench.model.read = read_and_count
    for token in range(50, 56):
        prompt = list(range(token, token + 20)) * 2
        bench.proposer.add(0, Request(prompt, Sampling(token % 2, 0)))
        bench.proposer.propose([Verified(0, [token], 0, 0, 0)], ONE_ROW, K)
        for _ in range(3):
            bench.work(1)
            assert_nothing_leaks(bench)
            assert_a_node_has_fresh_scores(bench, loaded, rng)
    return len(shared)


def test_a_child_in_its_parents_pass_has_fresh_scores(host):
    assert (host.run(runs_along_matches) > 10) == (host.setup != "vLLM's backend")


def outcomes_read(loaded, options):
    """For each round, the depth of each read node that ends a verification."""
    rng, bench, depths = random.Random(0), Bench(loaded, **options), []
    text = Text(bench, loaded, 0, [5, 6, 7])
    for _ in range(4):
        text.tokens = [*text.tokens, rng.randrange(VOCAB)]
        bench.proposer.propose([Verified(0, text.tokens[-1:], 0, 0, 0)], ONE_ROW, K)
        bench.work()
        draft = served(bench.proposer.requests[0])
        paths = [tokens[len(text.tokens) :] for _, _, tokens in bench.live_nodes()]
        ends = [
            p for p in paths if p[:-1] == draft[: len(p) - 1] and p != draft[: len(p)]
        ]
        depths.append(sorted(map(len, ends)))
    return depths[1:]


def test_uniform_fan_out_gives_each_position_its_share(host):
    depths = host.run(outcomes_read, {"fan_out": "uniform", "budget": K + 1})
    assert depths == [list(range(1, K + 2))] * 3


def first_distribution(loaded, saguaro_c):
    options = {"verify": "ratio", "fan_out": "uniform", "budget": K + 1}
    bench = Bench(loaded, saguaro_c=saguaro_c, **options)
    bench.proposer.add(0, Request([0, 1, 2], Sampling(2.0, 1), started=True))
    bench.proposer.propose([Verified(0, [9], 0, 0, 1)], ONE_ROW, K)
    tree = bench.proposer.requests[0].tree
    _, logits = np.frombuffer(tree.extras[tree.key], np.float32).reshape(2, -1)
    return np.exp(logits / 2.0)


def test_saguaro_sampling_damps_the_likeliest_token(host):
    as_it_was, damped = (host.run(first_distribution, c) for c in (1, 0.25))
    as_it_was[0] *= 0.25
    assert damped == pytest.approx(as_it_was / as_it_was.sum(), rel=1e-3)


def captures(loaded):
    """The rows of each graph that warm-up captures, and the graphs of later rounds."""
    rng, bench = random.Random(0), Bench(loaded)
    graphs = bench.model._graphs._graphs
    rows = [len(one.inputs[1]) for one in graphs.values() if len(one.inputs) > 1]
    count = len(graphs)
    cut = Sampling(1.0, 3, top_p=0.999)
    texts = [Text(bench, loaded, n, [7] * 20 * (n + 1)) for n in range(3)]
    bench.proposer.add(3, Request([1, 2], cut))
    for _ in range(4):
        bench.work(4)
        step(bench, texts, rng)
    assert all(len(text.draft) == K for text in texts)
    return rows, len(graphs) - count


def kinds_of_logits_in_warm_up(loaded):
    from vllm_ssd.drafter.model import draws

    seen, edited, coupled = [], draws.edited, draws.coupled
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(draws, "edited", lambda *a: seen.append("edits") or edited(*a))
        patch.setattr(draws, "coupled", lambda *a: seen.append(a[3]) or coupled(*a))
        Bench(loaded)
    return {(before == "edits", cuts) for before, cuts in pairwise([None, *seen])}


def test_warm_up_draws_with_and_without_edits_and_cuts(host):
    """A GPU compiles a kernel for each, which a request must not wait for."""
    assert host.run(kinds_of_logits_in_warm_up) >= {*product((False, True), repeat=2)}


def test_every_graph_is_captured_at_start_up_the_largest_first(host):
    if host.setup != "graphs":
        pytest.skip("it has no graphs")
    rows, later = host.run(captures)
    assert rows == [40] * 3 + [32] * 3 + [8] * 3 and later == 0
