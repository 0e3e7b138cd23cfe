"""Decides which nodes the drafter reads next, and gives their children chances."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vllm_ssd.config.options import Options
from vllm_ssd.paper.fan_out import Shares
from vllm_ssd.tree import worth
from vllm_ssd.tree.chances import Chances, Evidence, lead_with_matches, merge
from vllm_ssd.tree.forest import NONE, Forest
from vllm_ssd.tree.matches import Found, Matches
from vllm_ssd.tree.terms import CHILDREN, WAITING, Terms

_MAX_PAPER_CHILDREN = 33
# A node that the next draft cannot hold is worth less: there is time to read it later.
_LATER = 0.1
# On hardware that the target could use, long shots gain a few percent at most, and
# triple the drafter's work.
_LEAST_SHARED_CHANCE = 0.07


class Limits(NamedTuple):
    trees: int
    nodes: int  # Read ones, in all trees together.
    width: int  # K
    max_len: int
    vocab_size: int
    budget: int
    least_chance: float  # Of a node that is read while nobody waits.


class Grower:
    def __init__(self, limits: Limits, options: Options) -> None:
        self._limits, self._options = limits, options
        self.terms = Terms(overlap=options.overlap is not False)
        self._by_shares = options.fan_out != "best_first"
        trees, depth = limits.trees, tree_depth(limits.width)
        children = children_listed(limits, options)
        self.forest = Forest(trees, limits.nodes, depth, children)
        self._matches = Matches(limits.vocab_size)
        self._chances = Chances(trees)
        self._shares = Shares(uniform=options.fan_out == "uniform")
        shape = self.forest.children.shape
        self._evidence = Evidence(np.zeros(shape), np.zeros(shape, dtype=np.int64))
        self._matched: tuple[np.ndarray, ...] = ()  # For the nodes being read.
        self._worth = np.zeros(shape)  # Tokens that reading each child would add.
        self._aims = np.zeros(trees, worth.AIM)
        self.served, self.gain = self._aims["served"], self._aims["gain"]
        self._served_keys = np.zeros((trees, limits.width), dtype=np.uint64)
        self._caps = np.zeros((trees * self._by_shares, depth + 1), dtype=np.int64)

    def plant(self, tree: int, text: list[int], scope: bytes = b"") -> None:
        self.forest.plant(tree, text)
        self._chances.start(tree)
        self._matches.start(tree, text, scope)

    def fell(self, tree: int) -> None:
        self.aim(tree, 0, 0, 0.0)
        self._matches.end(tree)

    def aim(
        self,
        tree: int,
        served: int,
        width: int,
        gain: float,
        least: float = 0.0,
        keys: bytes = b"",
    ) -> None:
        """Set its `worth.AIM` and the served keys. Call `appraise` after this."""
        self._aims[tree] = served, width, gain, least
        row = keys.ljust(self._served_keys[tree].nbytes, b"\0")
        self._served_keys[tree] = np.frombuffer(row, np.uint64)
        if self._by_shares and served != WAITING:
            caps = self._shares.split(self._limits.budget, served)
            self._caps[tree, 1 : served + 2] = caps

    def commit(self, texts: dict[int, list[int]]) -> dict[int, list[int]]:
        """Move each root to its text's end. Gives the read nodes that it passed."""
        forest, passed, roots, grown = self.forest, {}, {}, {}
        for tree, text in texts.items():
            grown[tree] = new = text[forest.root_position(tree) + 1 :]
            nodes = forest.walk(tree, new)
            passed[tree] = nodes[: len(new)]
            roots[tree] = nodes[-1] if len(nodes) > len(new) else NONE
            if self._by_shares and len(nodes) >= len(new):
                self._observe_outcome(tree, nodes[len(new) - 1], new)
        if judged := [node for nodes in passed.values() for node in nodes]:
            truth = [t for tree in texts for t in grown[tree][: len(passed[tree])]]
            right = forest.children["token"][judged] == np.array(truth)[:, None]
            evidence = Evidence(*(part[judged] for part in self._evidence))
            self._chances.observe(forest.tree[judged], evidence, right)
        self._matches.extend(list(grown), list(grown.values()))
        forest.move_roots(texts, roots)
        return passed

    def appraise(self, trees: list[int]) -> None:
        stems = np.array(trees, dtype=np.int64)
        self._appraise(np.concatenate((stems, self.forest.nodes_of(trees))))

    def choose(self, allowed: np.ndarray, room: int, waiting: bool) -> np.ndarray:
        """The children that the next pass should read, those of each tree together.

        Each is a flat index into the forest's `children`.
        """
        forest, limits = self.forest, self._limits
        # A quarter of the indices are kept for a worker that waits.
        room = min(room, forest.free - (0 if waiting else limits.nodes // 4))
        if room <= 0 or not (waiting or self.terms.overlap):
            return np.zeros(0, dtype=np.int64)
        best = worth.best_of_each_tree(
            forest.nodes, self._worth, allowed, limits.budget
        )
        tokens = self._worth.take(best)
        order = (-tokens).argsort()[:room]
        if len(order) and not waiting:  # A worker that waits has weighed the pass.
            order = order[: self._repaying(tokens[order])]
        order.sort()
        return best[order]

    def trees_of(self, chosen: np.ndarray) -> np.ndarray:
        return self.forest.tree[chosen // self._worth.shape[1]]

    def worth_of(self, chosen: np.ndarray) -> np.ndarray:
        return self._worth.take(chosen)

    def open(
        self,
        chosen: np.ndarray,
        room: int,
        force: Callable[[np.ndarray, np.ndarray, Found], None] | None = None,
    ) -> np.ndarray:
        """Give indices to these children, and to up to `room` that follow matches.

        `force` gets the children's parents, tokens and matches, and may change those.
        """
        forest, limits = self.forest, self._limits
        parents, values = chosen // self._worth.shape[1], self._worth.take(chosen)
        self._worth.put(chosen, 0)
        firsts = forest.children.take(chosen)["token"].copy()
        tails = forest.tails(parents, firsts)
        found = self._matches.find(forest.tree[parents], tails, limits.width + 1)
        if not self._options.uses_matches:
            found.lengths[:] = found.chances[:] = 0
        elif force:
            force(parents, firsts, found)
        room = min(room, forest.free - len(parents))
        least = limits.least_chance * min(self.terms.wait_price, 1.0)
        counts = worth.run_lengths(
            *(forest.nodes, self._aims, parents, values, found.chances),
            (room, limits.budget, limits.max_len),
            max(least, self.terms.rate * self.terms.row_seconds),
        )
        opened = np.arange(limits.width + 1) < counts[:, None]
        self._matched = found.tokens[opened], found.lengths[opened]
        return forest.open(parents, firsts, found.tokens, counts)

    def fan_outs(self, nodes: np.ndarray) -> np.ndarray:
        """Saguaro's F for each node, by its place in the draft that would hold it."""
        forest, width = self.forest, self._limits.width
        _, turns, first_turn = forest.place(nodes)
        outcome = np.where(turns, first_turn, self.served[forest.tree[nodes]] + 1)
        split = np.array(self._shares.split(self._limits.budget, width))
        return split[(forest.depth[nodes] - outcome).clip(0, width)]

    def add(self, nodes: np.ndarray, tokens: np.ndarray, probs: np.ndarray) -> None:
        """The draft's candidates for each node just opened, its own choice first."""
        evidence = Evidence(probs, merge(tokens, probs, *self._matched))
        chances = self._chances(self.forest.tree[nodes], evidence)
        if self._options.verify == "coupled":  # The ratio test needs the drawn token.
            lead_with_matches(tokens, chances, *evidence)
        self._evidence.probs[nodes], self._evidence.kinds[nodes] = evidence
        self.forest.add_children(nodes, tokens, chances)
        self._appraise(nodes)

    def _appraise(self, nodes: np.ndarray) -> None:
        forest, terms = self.forest, self.terms
        later, least = _LATER, self._limits.least_chance
        if terms.rate:
            later, least = 0.0, least and _LEAST_SHARED_CHANCE
        chances, turns, first_turn = forest.place(nodes)
        worth.appraise(
            *(forest.nodes, forest.children, self._aims, self._served_keys),
            *(self._caps, nodes, (chances, turns, first_turn)),
            (later, least, min(terms.wait_price, 1.0)),
            *(self._limits.max_len, self._worth),
        )

    def _repaying(self, values: np.ndarray) -> int:
        """How many of these, the best first, repay their rows and together the pass."""
        rate, pass_seconds, row_seconds, *_ = self.terms
        tokens, last = values.cumsum(), len(values) - 1
        seconds = pass_seconds + row_seconds * np.arange(len(values))
        if not self._by_shares and self._options.budget == "auto":
            # Even where a pass is free, a weak row must not hold up the next pass.
            pace = max(rate, (tokens / seconds).max() / 3)
            last = int((tokens - pace * seconds).argmax())
        return last + 1 if tokens[last] >= rate * seconds[last] else 0

    def _observe_outcome(self, tree: int, parent: int, new: list[int]) -> None:
        served, accepted = int(self.served[tree]), len(new) - 1
        if accepted <= served:
            first, cap = int(accepted < served), self._caps[tree, accepted + 1]
            guesses = self.forest.children["token"][parent, first : first + cap]
            self._shares.observe(served, accepted, guesses.tolist(), new[-1])


def children_listed(limits: Limits, options: Options) -> int:
    """The paper's fan-outs may give one position the whole budget."""
    if options.fan_out == "best_first":
        return CHILDREN
    return min(max(CHILDREN, limits.budget + 1), _MAX_PAPER_CHILDREN)


def tree_depth(width: int) -> int:
    """The root, a served draft, its outcome, and all but the last of the next draft."""
    return 2 * width + 1


def rehearse() -> None:
    """Compile every loop, which a request must not wait for."""
    grower = Grower(Limits(1, 4, 1, 9, 9, 1, 0.0), Options())
    grower.plant(0, [0])
    grower.aim(0, 0, 1, 1.0)
    grower.appraise([0])
    nodes = grower.open(grower.choose(np.ones(1, dtype=bool), 1, False), 0)
    grower.add(nodes, np.arange(CHILDREN)[None].copy(), np.full((1, CHILDREN), 0.1))
    grower.commit({0: [0, 1]})
