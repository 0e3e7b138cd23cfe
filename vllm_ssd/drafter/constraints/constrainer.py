"""Gathers, for the nodes of a pass, what their requests forbid and favour."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from vllm_ssd.drafter.constraints.grammar import Follower
from vllm_ssd.drafter.constraints.penalties import Penalties
from vllm_ssd.link.messages import Constraints, Grammar, Load
from vllm_ssd.tree.forest import Forest
from vllm_ssd.tree.grower import tree_depth
from vllm_ssd.tree.matches import TAIL, Found

if TYPE_CHECKING:
    from vllm_ssd.compat.grammars import Automaton, Compiler

_FORCED_CHANCE = 0.95  # The target may spell a forced text with other tokens.


class Edits(NamedTuple):
    """To the logits of a pass's nodes."""

    places: np.ndarray  # [2, entries] int64: a node, and a token
    values: np.ndarray  # [3, entries] float32: as in `penalties.Changes`
    masked: np.ndarray  # [masks] int64: nodes
    masks: np.ndarray  # [masks, vocab / 8] uint8: a bit for each allowed token


NO_EDITS = Edits(
    *(np.zeros((2, 0), np.int64), np.zeros((3, 0), np.float32)),
    *(np.zeros(0, np.int64), np.zeros((0, 0), np.uint8)),
)


class Constrainer:
    def __init__(self, load: Load, forest: Forest) -> None:
        self._load, self._forest = load, forest
        self._mask_bytes = -(-load.vocab_size // 32) * 4
        # These are by tree, and hold only the requests that have any.
        self._penalties: dict[int, Penalties] = {}
        self._allowed: dict[int, np.ndarray] = {}
        self._grammars: dict[int, Follower] = {}
        # A grammar can take seconds to compile, in which other requests need passes.
        # Each client has a thread for that, so that none holds up another's grammars.
        self._compiling = defaultdict[int, ThreadPoolExecutor](
            lambda: ThreadPoolExecutor(1, "grammars")
        )

    def add(
        self, tree: int, text: list[int], given: Constraints | None, client: int = 0
    ) -> None:
        if not given:
            return
        if given.has_penalties:
            self._penalties[tree] = Penalties(given, text, self._load.vocab_size)
        if given.allowed:
            bits = np.zeros(8 * self._mask_bytes, bool)
            bits[given.allowed] = True
            self._allowed[tree] = np.packbits(bits, bitorder="little")
        if grammar := given.grammar:
            done = self._compiling[client].submit(self._compile, grammar, given.stops)
            self._grammars[tree] = Follower(done, text, given.prompt_len, grammar.after)

    def remove(self, tree: int) -> None:
        self._penalties.pop(tree, None)
        self._allowed.pop(tree, None)
        if follower := self._grammars.pop(tree, None):
            follower.compiled.cancel()

    def unready(self) -> list[int]:
        return [tree for tree, one in self._grammars.items() if not one.compiled.done()]

    def force(self, parents: np.ndarray, firsts: np.ndarray, found: Found) -> None:
        """Put what a grammar forces after each first token in its match's place."""
        if not self._grammars:
            return
        forest, most = self._forest, found.tokens.shape[1]
        for row, path in enumerate(forest.path_tokens(parents).tolist()):
            if follower := self._grammars.get(forest.tree[parents[row]]):
                depth = forest.depth[parents[row]]  # Under a stem, the first is a root.
                path = [*path[:depth], int(firsts[row])] if depth >= 0 else []
                forced = follower.forced(path, most)
                if forced != found.tokens[row, : len(forced)].tolist():
                    found.tokens[row, : len(forced)] = forced
                    found.lengths[row] = found.chances[row] = 0
                found.lengths[row, : len(forced)] = TAIL
                found.chances[row, : len(forced)] = _FORCED_CHANCE

    def edits(self, nodes: np.ndarray) -> Edits | None:
        bound = {*self._penalties, *self._allowed, *self._grammars}
        trees = self._forest.tree[nodes]
        if not (bound and (bound := bound & set(trees.tolist()))):
            return None
        paths, masks = self._forest.path_tokens(nodes), dict[int, np.ndarray]()
        places, values = [NO_EDITS.places], [NO_EDITS.values]
        for tree in bound:
            (rows,) = (trees == tree).nonzero()
            if penalties := self._penalties.get(tree):
                tokens, *changes = penalties.after(paths[rows])
                places.append(_flat(rows[:, None], tokens))
                values.append(_flat(*changes))
            if tree in self._allowed:
                masks |= dict.fromkeys(rows.tolist(), self._allowed[tree])
            for row in rows.tolist() if tree in self._grammars else ():
                mask = self._grammars[tree].mask(paths[row, paths[row] >= 0].tolist())
                if mask is not None:
                    masks[row] = mask & masks.get(row, mask)
        return Edits(
            np.hstack(places),
            np.hstack(values, dtype=np.float32),
            np.array(list(masks), np.int64),
            np.array(list(masks.values()), np.uint8).reshape(-1, self._mask_bytes),
        )

    def _compile(self, grammar: Grammar, stops: list[int]) -> "Automaton":
        return self._compiler(grammar.backend, grammar.kind, grammar.text, stops)

    @cached_property
    def _compiler(self) -> "Compiler":
        from vllm_ssd.compat.grammars import Compiler

        load = self._load
        depth = tree_depth(load.width) + load.width + 1  # With a forced run.
        return Compiler(load.tokenizer, load.grammar_switches, load.vocab_size, depth)


def _flat(*arrays: np.ndarray) -> np.ndarray:
    return np.stack(np.broadcast_arrays(*arrays)).reshape(len(arrays), -1)
