import math
import random

import numpy as np
import pytest
import torch

from vllm_ssd.control.curve import Curve
from vllm_ssd.control.width import SchedulerFeedback
from vllm_ssd.drafter.model.draws import truncate
from vllm_ssd.tree.chances import Chances, Evidence
from vllm_ssd.tree.forest import NONE, Forest
from vllm_ssd.tree.keys import FIRST_KEY, key_after
from vllm_ssd.tree.matches import Matches, tail_of


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"),
    [(0, 1, 0), (5, 1, 0), (0, 0.7, 0), (6, 0.8, 0), (0, 1, 0.1), (1, 0.1, 0)],
)
def test_truncation_keeps_what_vllm_keeps(top_k, top_p, min_p):
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    torch.manual_seed(0)
    logits = 4 * torch.randn(3, 500)
    k, p, floor = (torch.full((3,), v) for v in (top_k, top_p, min_p))
    scaled = logits / 0.8
    probs = scaled.softmax(-1)
    scaled[probs < min_p * probs.amax(-1, keepdim=True)] = -torch.inf
    theirs = apply_top_k_top_p_pytorch(scaled, k if top_k else None, p.float())
    best, tokens = (logits / 0.8).log_softmax(-1).topk(64)
    ours = truncate(best, k, p.float(), floor.float())
    assert torch.equal(ours.isinf(), theirs.gather(1, tokens).isinf())


@pytest.mark.parametrize("seed", range(10))
def test_a_forest_is_the_set_of_texts_read_under_each_root(seed):
    rng, forest = random.Random(seed), Forest(3, 200, depth=7, children=3)
    texts, read = [[9] * (n + 1) for n in range(3)], [{}, {}, {}]  # Text to node.
    for tree, text in enumerate(texts):
        forest.plant(tree, text)
    for _ in range(300):
        tree = rng.randrange(3)
        text, nodes = texts[tree], read[tree]
        unread = [(*path, t) for path in nodes for t in range(3)] or [tuple(text)]
        unread = [p for p in unread if p not in nodes and len(p) - len(text) < 6]
        if rng.random() < 0.8 and unread and forest.free > 1:
            path = rng.choice(unread)
            run = [path, (*path, rng.randrange(3))][: rng.randint(1, 2)]
            parent, first = np.array([nodes.get(path[:-1], tree)]), np.array(path[-1:])
            assert forest.tails(parent, first).tolist() == [tail_of(list(path))]
            new = forest.open(
                parent, first, np.array([run[-1][-1:]]), np.array([len(run)])
            )
            tokens, chances = np.tile([[range(3)], [(0.5, 0.3, 0.1)]], (len(run), 1))
            forest.add_children(new, tokens.astype(int), chances)
            nodes |= zip(run, new, strict=True)
        else:
            tokens = [rng.choice([0, 0, 1, 2, 5]) for _ in range(rng.randint(1, 2))]
            walked, text[:] = forest.walk(tree, tokens), text + tokens
            root = walked[-1] if len(walked) > len(tokens) else NONE
            forest.move_roots({tree: text}, {tree: root})
            read[tree] = {
                p: n for p, n in nodes.items() if list(p[: len(text)]) == text
            }
        assert sorted(read[tree].values()) == forest.nodes_of([tree]).tolist()
        assert forest.free == 200 - sum(map(len, read))
        for path, node in read[tree].items():
            chance = math.prod((0.5, 0.3, 0.1)[t] for t in path[len(text) :])
            below = forest.nodes[
                forest.paths(np.array([node]))[0, : forest.depth[node] + 1]
            ]
            steps = forest.children["chance"][below["parent"], below["rank"]]
            assert steps.prod() == pytest.approx(chance)
            assert forest.nodes["key"][node] == key_after(
                FIRST_KEY, tree, path[tree + 1 :]
            )


def following(text, count=3):
    matches = Matches(vocab_size=100_000)
    matches.start(0, text[:3])
    matches.extend([0], [text[3:]])
    found = matches.find(np.array([0]), np.array([tail_of(text)]), count)
    return found.tokens[found.chances > 0].tolist()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ([7], []),
        ([1, 2, 3], []),
        ([1, 2, 3, 4, 9, 2, 8, 8, 1, 2], [3, 4, 9]),  # The longest match wins.
        ([2, 3, 3, 3, 2, 4, 5, 6, 2], [4, 5, 6]),  # Then the latest.
        ([5, 6, 5, 6], [5, 6, 5]),
        ([1, 2, 100_000, 3, 1], [2]),  # That id is no token.
        ([1, 2, *range(10, 50_000), *range(14, 30)], [30, 31, 32]),
    ],
)
def test_what_follows_a_match(text, expected):
    assert following(text) == expected


def answer(matches, prompt, tokens, scope):
    matches.start(0, prompt, scope)
    for start in range(0, len(tokens), 900):
        matches.extend([0], [tokens[start : start + 900]])
    matches.end(0)


def recalled(matches, prompt, scope):
    matches.start(1, prompt, scope)
    found = matches.find(np.array([1]), np.array([tail_of(prompt)]), 4)
    return found.tokens[found.chances > 0].tolist()


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [(b"salt", b"salt", [70, 71, 72]), (b"salt", b"other", []), (b"", b"", [])],
)
def test_answers_are_shared_only_within_a_scope(first, second, expected):
    matches, prompt = Matches(100), list(range(30))
    answer(matches, prompt, [70, 71, 72], first)
    answer(matches, prompt[::-1], [80, 81], first)
    assert recalled(matches, prompt, second) == expected
    assert recalled(matches, prompt[:12], second) == []  # Only a prompt's end is kept.


def test_the_oldest_answers_make_room(monkeypatch):
    monkeypatch.setattr("vllm_ssd.tree.matches.ANSWER_TOKENS", 1 << 14)
    matches, texts = Matches(10**6), np.arange(9 * 3020).reshape(9, -1).tolist()
    for index, text in enumerate(texts):
        answer(matches, text[:20], text[20:], bytes([1 + index % 2]))
    for index, text in enumerate(texts):
        found = [recalled(matches, text[:40], bytes([scope])) for scope in (1, 2)]
        assert found[index % 2] == (text[40:44] if index > 3 else [])
        assert found[1 - index % 2] == []


@pytest.mark.parametrize("truth", [0.3, 0.9])
def test_chances_come_to_say_how_often_the_draft_is_right(truth):
    rng, chances, one = np.random.default_rng(0), Chances(1), np.zeros(1, dtype=int)
    evidence, said = Evidence(np.array([[0.6, 0.05]]), np.zeros((1, 2), int)), []
    for _ in range(1000):
        chances.observe(one, evidence, np.array([[rng.random() < truth, False]]))
        said.append(chances(one, evidence)[0, 0])
    assert np.mean(said[500:]) == pytest.approx(truth, abs=0.04)


def test_a_slow_minute_says_nothing_against_the_width_then_in_use():
    curve = Curve(knee=12, seconds=1.0)
    for rows in [1, 4, 8] * 20:
        curve.observe(rows, 1 + rows / 50)
    for _ in range(100):
        curve.observe(8, 5 * (1 + 8 / 50))
    for _ in range(5):
        curve.observe(1, 1 + 1 / 50)
    assert curve(8) == pytest.approx(1 + 8 / 50, rel=0.1)


def test_a_width_chosen_for_few_requests_is_not_given_to_many():
    feedback = SchedulerFeedback(15, 2)
    assert [feedback.width_for(batch) for batch in (1, 4, 8, 32, 64)] == [
        15,
        15,
        7,
        1,
        0,
    ]
