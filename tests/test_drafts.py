"""What the worker takes from its copy of a tree."""

import random

import numpy as np
import pytest

from vllm_ssd.measure.replay import accepted_rows
from vllm_ssd.tree.copy import NODE, TreeCopy
from vllm_ssd.tree.drafts import ROW, Drafts, extend_tails
from vllm_ssd.tree.keys import FIRST_KEY, key_after
from vllm_ssd.tree.matches import Found
from vllm_ssd.verify.shapes import shapes_of
from vllm_ssd_kernels.lay_out_trees import DEPTH, PARENT, PATH

MATCH, STEP, VOCAB = 9, 0.8, 10


def node_at(path, steps):
    node = np.zeros(1, NODE)
    node["key"], node["position"] = key_after(FIRST_KEY, 0, path), len(path)
    node["tokens"], node["chances"][0, : len(steps)] = range(8), steps
    return node


def random_tree(rng):
    """The copy, each known path's chance, and the paths that have been read."""
    tree, chances, read = TreeCopy(0), {(): 1.0}, set()
    for _ in range(rng.randint(0, 12)):
        path = rng.choice(sorted(chances.keys() - read))
        steps = np.float32([rng.uniform(0.01, 0.6), rng.uniform(0.01, 0.3)]).tolist()
        tree.add(node_at(path, steps), VOCAB)
        chances |= {(*path, t): chances[path] * steps[t] for t in (0, 1)}
        read.add(path)
    return tree, chances, read


@pytest.mark.parametrize("branches", [True, False])
@pytest.mark.parametrize("seed", range(20))
def test_a_draft_is_the_likeliest_nodes_and_matches(seed, branches):
    rng = random.Random(seed)
    (tree, chances, read), width = random_tree(rng), rng.choice([1, 4, 15])
    chances = {path: c for path, c in chances.items() if branches or not any(path)}
    tip = max(chances.keys() - read, key=chances.get)
    chances |= {tip + (MATCH,) * n: chances[tip] * STEP**n for n in range(width + 1)}
    expected = sorted(chances, key=chances.get, reverse=True)[: width + 1]

    walks, tails = np.zeros((1, 1 + width), ROW), np.array([[5, 6, 7]])
    tree.write_likeliest(walks[0], branches, 0.0)
    extend_tails(tails, walks)
    assert tip not in expected or tails[0].tolist() == [5, 6, 7, *tip][-3:]
    ones = np.ones((1, width), np.int64)
    drafts = Drafts(
        walks, Found(MATCH * ones, ones, STEP * ones), 0.0, np.array([width])
    )
    (rows,), (shape,) = drafts.rows, shapes_of(drafts.rows["parent"][:, 1:].copy())
    assert rows["chance"] == pytest.approx([chances[path] for path in expected])
    assert rows["key"].tolist() == [key_after(FIRST_KEY, 0, path) for path in expected]
    assert rows["is_side"].tolist() == [1 in path for path in expected]
    assert np.array_equal(shape[:, PARENT], rows["parent"])
    for row, path in enumerate(expected):
        ancestors = shape[row, PATH + 1 :][: shape[row, DEPTH]]
        assert rows["token"][ancestors].tolist() == list(path)
        assert accepted_rows(rows[1:], [*path, 5]) == ancestors.tolist()


def test_nodes_are_found_while_the_copy_grows_and_go_once_they_are_passed():
    tree, text = TreeCopy(0), []
    for step in range(300):
        for depth in range(3):
            tree.add(node_at([*text, *[0] * depth], [0.5]), VOCAB)
            tree.add(node_at([*text, *[0] * depth, 7], [0.5]), VOCAB)
        new = [0, step % 2]
        assert tree.move_root(new) == (2 - step % 2, 2, not step % 2)
        text += new
    assert len(tree) <= 6 and len(tree._table) <= 128


def test_a_drafter_cannot_fill_the_workers_memory():
    tree, nodes = TreeCopy(0), np.zeros(10_000, NODE)
    for seed in range(30):
        nodes["key"] = np.random.default_rng(seed).integers(1, 2**63, len(nodes))
        tree.add(nodes, VOCAB)
    assert tree._table.nbytes < 2**24
