"""The worker's copy of each tree, and the drafts that it takes from them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vllm_ssd.policy.keys import FIRST_KEY, MASK, key_step
from vllm_ssd.policy.matches import Found
from vllm_ssd.policy.rate import Trust


class Node(NamedTuple):
    """A read node, with as much of its children as a chain needs: the likeliest."""

    position: int
    token: int  # The child's.
    chance: float  # The child's, if this node is reached; 0 if there is none.
    support: np.ndarray | None = None  # What the child was drawn from, under "ratio".


class TreeCopy:
    def __init__(self, position: int) -> None:
        self.key, self._position = FIRST_KEY, position  # The root's.
        self.nodes: dict[int, Node] = {}  # By key.
        self.trust = Trust()

    def move_root(self, tokens: list[int]) -> None:
        for token in tokens:
            node = self.nodes.get(self.key)
            self.trust.observe(node and node.token == token)
            self._position += 1
            self.key = (self.key + key_step(token, self._position)) & MASK
        # Nodes off the path are never found again, and go once the root passes them.
        nodes, position = self.nodes.items(), self._position
        self.nodes = {key: node for key, node in nodes if node.position >= position}

    def likeliest_path(self, width: int) -> tuple[list[Node], bool]:
        """The parent of each draft token, and whether a pass would add another."""
        key, path = self.key, list[Node]()
        while len(path) < width and (node := self.nodes.get(key)) and node.chance:
            path.append(node)
            key = (key + key_step(node.token, self._position + len(path))) & MASK
        return path, len(path) < width and key not in self.nodes


class Drafts(NamedTuple):
    """A chain for each request: from read nodes as far as they go, then a match."""

    tokens: np.ndarray  # [requests, width]
    chances: np.ndarray  # [requests, width], of the path so far; 0 past a draft's end
    paths: Sequence[list[Node]]
    read: np.ndarray  # [requests], tokens that come from read nodes
    can_grow: np.ndarray  # [requests]

    @property
    def parent_chances(self) -> np.ndarray:
        return np.hstack((np.ones((len(self.read), 1)), self.chances))[:, :-1]


def make_drafts(
    walks: Sequence[tuple[list[Node], bool]], found: Found, threshold: float
) -> Drafts:
    """`found` has what follows each path in the text, with chance 0 where unwanted."""
    paths = [path for path, _ in walks]
    read = np.array([len(path) for path in paths], dtype=np.int64)
    past = np.arange(found.tokens.shape[1]) - read[:, None]
    copied = np.arange(len(paths))[:, None], past
    tokens, steps = found.tokens[copied], found.chances[copied]
    tokens[past < 0] = [node.token for path in paths for node in path]
    steps[past < 0] = [node.chance for path in paths for node in path]
    can_grow = np.array([can for _, can in walks], dtype=bool)
    drafts = Drafts(tokens, steps.cumprod(axis=1), paths, read, can_grow)
    if threshold:
        below = drafts.parent_chances < threshold
        drafts.chances[below] = 0
        can_grow &= ~(below & (past <= 0)).any(axis=1)
    return drafts
