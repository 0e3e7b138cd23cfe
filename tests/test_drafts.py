"""What the worker takes from its copy of a tree."""

import random

import numpy as np
import pytest

from vllm_ssd.measure.replay import accepted_rows
from vllm_ssd.tree.drafts import Drafts, Node, TreeCopy, text_to_match
from vllm_ssd.tree.keys import FIRST_KEY, key_after
from vllm_ssd.tree.matches import Found
from vllm_ssd.verify.shapes import DEPTH, PARENT, PATH, shapes_of

MATCH, STEP = 9, 0.8


def random_tree(rng):
    """The copy, each known path's chance, and the paths that have been read."""
    tree, chances, read = TreeCopy(0), {(): 1.0}, set()
    for _ in range(rng.randint(0, 12)):
        path = rng.choice(sorted(chances.keys() - read))
        steps = [rng.uniform(0.01, 0.6), rng.uniform(0.01, 0.3), 0.0]
        tree.nodes[key_after(FIRST_KEY, 0, path)] = Node(len(path), [0, 1, 2], steps, 0)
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

    walk = tree.likeliest(width, branches, 0.0)
    assert tip not in expected or text_to_match(walk) == list(tip)
    ones = np.ones((1, width), np.int64)
    drafts = Drafts([walk], Found(MATCH * ones, ones, STEP * ones), 0.0)
    (rows,), (shape,) = drafts.rows, shapes_of(drafts.parents.copy())
    assert rows["chance"] == pytest.approx([chances[path] for path in expected])
    assert rows["key"].tolist() == [key_after(FIRST_KEY, 0, path) for path in expected]
    assert rows["is_side"].tolist() == [1 in path for path in expected]
    assert np.array_equal(shape[:, PARENT], rows["parent"])
    for row, path in enumerate(expected):
        ancestors = shape[row, PATH + 1 :][: shape[row, DEPTH]]
        assert rows["token"][ancestors].tolist() == list(path)
        assert accepted_rows(rows[1:], [*path, 5]) == ancestors.tolist()
