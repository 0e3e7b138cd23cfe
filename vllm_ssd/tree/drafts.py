"""The worker's copy of each tree, and the drafts that it takes from them."""

from collections.abc import Sequence
from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np

from vllm_ssd.tree.compiled import compiled
from vllm_ssd.tree.keys import FIRST_KEY, MASK, key_step
from vllm_ssd.tree.matches import Found

_REACH = 4096  # No tree is this deep, so a node further on is a faulty drafter's.


class Node(NamedTuple):
    """A read node and its children, of which a chain takes the first."""

    position: int
    tokens: Sequence[int]
    chances: Sequence[float]  # Each child's, if this node is reached; 0 for no child.
    choice: int  # The draft's own. The first child may be a match's.
    extra: bytes = b""  # What else the verifier needs to know of it.


class Row(NamedTuple):
    """A node as the target verifies it. Row 0 is the root, and a parent comes first."""

    token: int
    parent: int  # A row.
    position: int
    key: int
    chance: float  # Of the whole path.
    is_side: bool  # A chain would not have held it.
    is_open: bool  # A pass would give it children.


ROW = np.dtype(
    {"names": list(Row.__annotations__), "formats": ["i8"] * 3 + ["u8", "f8", "?", "?"]}
)


class TreeCopy:
    def __init__(self, position: int) -> None:
        self.key, self._position = FIRST_KEY, position  # The root's.
        self.nodes: dict[int, Node] = {}  # By key.

    def move_root(self, tokens: list[int]) -> list[bool]:
        """For each token with a read parent, gives whether the draft chose it."""
        chosen = []
        for token in tokens:
            if node := self.nodes.get(self.key):
                chosen.append(node.choice == token)
            self._position += 1
            self.key = (self.key + key_step(token, self._position)) & MASK
        # Nodes off the path are never found again, and go once the root passes them.
        nodes, near = self.nodes.items(), range(self._position, self._position + _REACH)
        self.nodes = {key: node for key, node in nodes if node.position in near}
        return chosen

    def likeliest(self, width: int, branches: bool, threshold: float) -> list[Row]:
        """The root and the likeliest nodes. One below `threshold` gets no children."""
        rows, heap = list[Row](), list[tuple[float, int, int, int]]()
        token, parent, position, key = 0, 0, self._position, self.key
        chance, is_side = 1.0, False
        while True:
            node, grows = self.nodes.get(key), chance >= threshold
            is_open = grows and node is None
            rows.append(Row(token, parent, position, key, chance, is_side, is_open))
            if node and grows:
                for rank, step in enumerate(node.chances[: None if branches else 1]):
                    if step:
                        child = -chance * step, len(rows) - 1, rank, node.tokens[rank]
                        heappush(heap, child)
            if len(rows) > width or not heap:
                return rows
            negated, parent, rank, token = heappop(heap)
            above, chance = rows[parent], -negated
            position, is_side = above.position + 1, above.is_side or rank > 0
            key = (above.key + key_step(token, position)) & MASK


def text_to_match(rows: list[Row]) -> list[int]:
    """The tokens down to the likeliest open node, which is where a match goes on."""
    index = next((index for index, row in enumerate(rows) if row.is_open), 0)
    tokens = []
    while index:
        tokens.append(rows[index].token)
        index = rows[index].parent
    return tokens[::-1]


class Drafts:
    """For each request, the likeliest nodes in order of chance. So any first few of
    them are a draft too."""

    def __init__(
        self,
        walks: Sequence[list[Row]],
        found: Found,
        threshold: float,
        caps: Sequence[int] = (),
    ) -> None:
        """`found` has what follows each `text_to_match`, with chance 0 if unwanted.

        `caps` may give each draft fewer rows than the width.
        """
        flat = np.array([row for walk in walks for row in walk], ROW)
        ends = np.array([len(walk) for walk in walks], np.int64).cumsum()
        # [requests, 1 + width], with chance 0 past a draft's end.
        self.rows = np.zeros((len(walks), 1 + found.tokens.shape[1]), ROW)
        _merge(flat, ends, found.tokens, found.chances, float(threshold), self.rows)
        self.tokens, self.parents, self.chances = (
            self.rows[name][:, 1:] for name in ("token", "parent", "chance")
        )
        # The chance that a node must beat to join the draft: 0 while there is room.
        self.last = self.rows["chance"][:, -1].copy()
        for request, cap in enumerate(caps):
            if cap < found.tokens.shape[1]:
                self.last[request] = self.rows["chance"][request, cap]
                self.chances[request, cap:] = 0
        # [requests, 1 + width]: the chance of each node whose children might join.
        self.open_chances = self.rows["chance"] * self.rows["is_open"]
        self.open_chances[self.open_chances <= self.last[:, None]] = 0

    @property
    def can_grow(self) -> np.ndarray:
        return self.open_chances.any(axis=1)

    @property
    def parent_chances(self) -> np.ndarray:
        return np.take_along_axis(self.rows["chance"], self.parents, axis=1)

    @property
    def is_a_miss(self) -> np.ndarray:
        """The root has not been read, so only a match can give a draft."""
        return self.rows["is_open"][:, 0]

    def matched(self) -> np.ndarray:
        """[requests, 1 + width]: the chance of the child that a match gave an open
        node."""
        matched, requests = np.zeros(self.rows.shape), np.arange(len(self.rows))
        np.add.at(matched, (requests[:, None], self.parents), self.chances)
        return matched * (self.open_chances > 0)


@compiled
def _merge(
    flat: np.ndarray,
    ends: np.ndarray,
    tokens: np.ndarray,
    steps: np.ndarray,
    threshold: float,
    rows: np.ndarray,
) -> None:
    """Merge each walk with the match that goes on from its likeliest open node."""
    places = np.zeros(len(flat), np.int64)  # Where each of the walks' rows went.
    for request, end in enumerate(ends):
        start = at = ends[request - 1] if request else 0
        draft, tip, copied = rows[request], -1, 0
        for index in range(len(draft)):
            chance = 0.0
            if tip >= 0 and draft[tip].chance >= threshold:
                chance = draft[tip].chance * steps[request, copied]
            row = draft[index]
            if at < end and flat[at].chance >= chance:
                draft[index], places[at] = flat[at], index
                row.parent, at = places[start + flat[at].parent], at + 1
                if tip < 0 and row.is_open:
                    tip = index
            elif chance > 0:
                above = draft[tip]
                row.token, row.position = tokens[request, copied], above.position + 1
                row.parent, row.chance, row.is_side = tip, chance, above.is_side
                row.key = above.key + key_step(row.token, row.position)
                tip, copied = index, copied + 1
