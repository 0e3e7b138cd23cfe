"""Decides which nodes the drafter reads next, and gives their children chances."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vllm_ssd.tree.chances import Chances, Evidence, lead_with_matches, merge
from vllm_ssd.tree.compiled import compiled
from vllm_ssd.tree.forest import NONE, Forest
from vllm_ssd.tree.matches import Found, Matches
from vllm_ssd.tree.priorities import (
    AIM,
    Aim,
    best_of_each_tree,
    prioritize,
    run_lengths,
)

CHILDREN = 8  # That the worker is told for each read node.


class Limits(NamedTuple):
    trees: int
    nodes: int  # Read ones, in all trees together.
    width: int  # K
    max_len: int
    vocab_size: int
    budget: int  # The most nodes of one tree in a pass.
    floor: float  # The least chance of a node that is read while nobody waits.
    children: int = CHILDREN  # That a read node lists.


class Grower:
    """A *child* here is an unread node: a flat index into the forest's `children`."""

    def __init__(self, limits: Limits, uses_matches: bool) -> None:
        self.limits, self._uses_matches = limits, uses_matches
        depth = tree_depth(limits.width)
        self.forest = Forest(limits.trees, limits.nodes, depth, limits.children)
        self._matches, self._chances = Matches(limits.vocab_size), Chances(limits.trees)
        shape = self.forest.children.shape
        self._evidence = Evidence(np.zeros(shape), np.zeros(shape, dtype=np.int64))
        self._matched: tuple[np.ndarray, ...] = ()  # For the nodes being read.
        self.priorities = np.zeros(shape)
        self.aims = np.zeros(limits.trees, AIM)
        self._served = np.zeros((limits.trees, 1 + limits.width), dtype=np.uint64)

    def plant(self, tree: int, text: list[int], scope: bytes = b"") -> None:
        self.forest.plant(tree, text)
        self._chances.start(tree)
        self._matches.start(tree, text, scope)

    def forget_calibration(self) -> None:
        self._chances = Chances(self.limits.trees)

    def remove(self, tree: int) -> None:
        self.aim(tree, Aim())
        self._matches.end(tree)

    def aim(self, tree: int, aim: Aim) -> None:
        """Call `prioritize` after this."""
        if self.aims["budget"][tree] and not aim.budget:
            self.forest.clear(tree)  # Other trees may need its nodes while it rests.
        self.aims[tree] = aim[:-1]
        keys = aim.served.ljust(self._served[tree].nbytes, b"\0")
        self._served[tree] = np.frombuffer(keys, np.uint64)

    def commit(self, texts: dict[int, list[int]]) -> dict[int, list[int]]:
        """Move each root to its text's end. Gives the read nodes that it passed."""
        forest, passed, roots, grown = self.forest, {}, {}, {}
        for tree, text in texts.items():
            grown[tree] = new = text[forest.root_position(tree) + 1 :]
            nodes = forest.walk(tree, new)
            passed[tree] = nodes[: len(new)]
            roots[tree] = nodes[-1] if len(nodes) > len(new) else NONE
        if judged := [node for nodes in passed.values() for node in nodes]:
            truth = [t for tree in texts for t in grown[tree][: len(passed[tree])]]
            right = forest.children["token"][judged] == np.array(truth)[:, None]
            evidence = Evidence(*(part[judged] for part in self._evidence))
            self._chances.observe(forest.tree[judged], evidence, right)
        self._matches.extend(list(grown), list(grown.values()))
        forest.move_roots(texts, roots)
        return passed

    def prioritize(self, trees: np.ndarray) -> None:
        self._prioritize(np.concatenate((trees, self.forest.nodes_of(trees))))

    def choose(self, allowed: np.ndarray, room: int, is_awaited: bool) -> np.ndarray:
        """The likeliest children of the allowed trees, those of each tree together."""
        forest, limits = self.forest, self.limits
        # A quarter of the indices are kept for a worker that waits.
        room = min(room, forest.free - (0 if is_awaited else limits.nodes // 4))
        budgets = np.minimum(self.aims["budget"], limits.budget) * allowed
        best = best_of_each_tree(forest.nodes[: forest.end], self.priorities, budgets)
        if len(best) <= room:
            return best
        return best[np.sort((-self.priorities.take(best)).argsort()[: max(0, room)])]

    def trees_of(self, children: np.ndarray) -> np.ndarray:
        return self.forest.tree[children // self.limits.children]

    def open(
        self,
        children: np.ndarray,
        room: int,
        force: Callable[[np.ndarray, np.ndarray, Found], None] | None = None,
    ) -> np.ndarray:
        """Give indices to these children, and to up to `room` that follow matches.

        `force` gets the children's parents, tokens and matches, and may change those.
        """
        forest, limits = self.forest, self.limits
        parents, chances = children // limits.children, self.priorities.take(children)
        self.priorities.put(children, 0)
        firsts = forest.children.take(children)["token"].copy()
        tails = forest.tails(parents, firsts)
        found = self._matches.find(forest.tree[parents], tails, limits.width + 1)
        if not self._uses_matches:
            found.lengths[:] = found.chances[:] = 0
        elif force:
            force(parents, firsts, found)
        room = min(room, forest.free - len(parents))
        counts = run_lengths(
            *(forest.nodes, self.aims, self._served, parents, chances, found.chances),
            *(room, limits.budget, limits.max_len, limits.floor),
        )
        self._matched = _first_of_each(found.tokens, found.lengths, counts)
        return forest.open(parents, firsts, found.tokens, counts)

    def add(self, nodes: np.ndarray, tokens: np.ndarray, probs: np.ndarray) -> None:
        """The draft's candidates for each node just opened, its own choice first."""
        evidence = Evidence(probs, merge(tokens, probs, *self._matched))
        chances = self._chances(self.forest.tree[nodes], evidence)
        self._reorder(tokens, chances, evidence)
        self._evidence.probs[nodes], self._evidence.kinds[nodes] = evidence
        self.forest.add_children(nodes, tokens, chances)
        self._prioritize(nodes)

    def fan_outs(self, nodes: np.ndarray) -> np.ndarray | int:
        """How many of each node's children will be read, if that is fixed, or 0."""
        return 0

    def _reorder(self, tokens: np.ndarray, chances: np.ndarray, seen: Evidence) -> None:
        lead_with_matches(tokens, chances, *seen)

    def _prioritize(self, nodes: np.ndarray) -> None:
        forest, limits = self.forest, self.limits
        prioritize(
            *(forest.nodes, forest.children, self.aims, self._served, nodes),
            *(forest.paths(nodes), limits.floor, limits.max_len, self.priorities),
        )


@compiled
def _first_of_each(
    tokens: np.ndarray, lengths: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Of each row of both, so many of the first, one row after another."""
    firsts, at = np.empty((2, counts.sum()), np.int64), 0
    for row, count in enumerate(counts):
        for column in range(count):
            firsts[0, at], firsts[1, at] = tokens[row, column], lengths[row, column]
            at += 1
    return firsts[0], firsts[1]


def tree_depth(width: int) -> int:
    """The root, a served draft, its outcome, and all but the last of the next draft."""
    return 2 * width + 1


def rehearse() -> None:
    """Compile every loop, which a request must not wait for."""
    grower = Grower(Limits(1, 4, 1, 9, 9, 1, 0.0), uses_matches=True)
    grower.plant(0, [0])
    grower.aim(0, Aim(budget=1, width=1))
    grower.prioritize(np.arange(1))
    nodes = grower.open(grower.choose(np.ones(1, dtype=bool), 1, False), 0)
    grower.add(nodes, np.arange(CHILDREN)[None].copy(), np.full((1, CHILDREN), 0.1))
    grower.commit({0: [0, 1]})
