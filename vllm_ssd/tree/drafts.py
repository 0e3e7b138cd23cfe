"""The drafts that the worker makes of its trees' likeliest nodes and of matches."""

import numpy as np

from vllm_ssd.tree.compiled import compiled
from vllm_ssd.tree.keys import key_step
from vllm_ssd.tree.matches import Found

# A node as the target verifies it. Row 0 is the root, and a parent comes first.
ROW = np.dtype(
    [
        ("token", "i8"),
        ("parent", "i8"),  # A row.
        ("position", "i8"),
        ("key", "u8"),
        ("chance", "f8"),  # Of the whole path. It is 0 past a draft's end.
        ("is_side", "?"),  # A chain would not have held it.
        ("is_open", "?"),  # A pass would give it children.
    ]
)


class Drafts:
    """For each request, the likeliest nodes in order of chance. So any first few of
    them are a draft too."""

    def __init__(
        self,
        walks: np.ndarray,  # [requests, 1 + width], from each tree's `write_likeliest`
        found: Found,  # What follows the tails, with chance 0 if it is unwanted.
        least: float,  # A node whose chance is below this gets no children.
        caps: np.ndarray,  # [requests], the most rows after each root
    ) -> None:
        self.rows = np.zeros(walks.shape, ROW)
        self.counts = np.zeros(len(walks), np.int64)  # Of the rows after each root.
        # The chance that a node must beat to join the draft: 0 while there is room.
        self.last = np.zeros(len(walks))
        # Both are [requests, 1 + width]: the chance of each node whose children might
        # join, and that of the child which a match has given it.
        self.open_chances, self._matched = np.zeros(walks.shape), np.zeros(walks.shape)
        _merge(walks, found.tokens, found.chances, least, caps, self.rows, self.counts)
        _find_open(self.rows, caps, self.last, self.open_chances, self._matched)

    @property
    def chances(self) -> np.ndarray:
        return self.rows["chance"][:, 1:]

    @property
    def can_grow(self) -> np.ndarray:
        return self.open_chances.max(axis=1) > 0

    @property
    def parent_chances(self) -> np.ndarray:
        return np.take_along_axis(self.rows["chance"], self.rows["parent"][:, 1:], 1)

    @property
    def is_a_miss(self) -> np.ndarray:
        """The root has not been read, so only a match can give a draft."""
        return self.rows["is_open"][:, 0]

    def gain_of_reading(
        self,
        is_allowed: np.ndarray,  # [requests]
        acceptance: np.ndarray,  # [requests]
        least: np.ndarray,  # [requests], the chance with which a new node would join
        price: float,  # Of reading a node, in tokens.
    ) -> tuple[float, int, np.ndarray]:
        """Of the open nodes that repay their price: the tokens that reading them would
        add, their count, and their requests."""
        given = self.open_chances, self._matched, is_allowed, acceptance, least
        return _gain_of_reading(*given, float(price))


@compiled
def extend_tails(tails: np.ndarray, walks: np.ndarray) -> None:
    """Each text's tail goes on to the likeliest open node, where a match is wanted."""
    for request, tail in enumerate(tails):
        walk, tip = walks[request], 0
        for index in range(len(walk) - 1, -1, -1):
            tip = index if walk[index].is_open else tip
        depth = min(walk[tip].position - walk[0].position, len(tail))
        for column in range(len(tail) - depth):
            tail[column] = tail[column + depth]
        for behind in range(1, depth + 1):
            tail[-behind], tip = walk[tip].token, walk[tip].parent


@compiled
def _merge(
    walks: np.ndarray,
    tokens: np.ndarray,
    steps: np.ndarray,
    least: float,
    caps: np.ndarray,
    rows: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Merge each walk with the match that goes on from its likeliest open node."""
    places = np.zeros(walks.shape[1], np.int64)  # Where each of a walk's rows went.
    for request, cap in enumerate(caps):
        walk, draft, at, tip, copied = walks[request], rows[request], 0, -1, 0
        for index in range(1 + cap):
            chance = 0.0
            if tip >= 0 and draft[tip].chance >= least:
                chance = draft[tip].chance * steps[request, copied]
            if not max(chance, walk[at].chance):
                break
            row, counts[request] = draft[index], index
            if walk[at].chance >= chance:
                draft[index], places[at] = walk[at], index
                row.parent, at = places[walk[at].parent], at + 1
                if tip < 0 and row.is_open:
                    tip = index
            else:
                above = draft[tip]
                row.token, row.position = tokens[request, copied], above.position + 1
                row.parent, row.chance, row.is_side = tip, chance, above.is_side
                row.key = above.key + key_step(row.token, row.position)
                tip, copied = index, copied + 1


@compiled
def _find_open(
    rows: np.ndarray,
    caps: np.ndarray,
    last: np.ndarray,
    open_chances: np.ndarray,
    matched: np.ndarray,
) -> None:
    for request, cap in enumerate(caps):
        last[request] = rows[request, cap].chance
        for index in range(1 + cap):
            row = rows[request, index]
            if row.is_open and row.chance > last[request]:
                open_chances[request, index] = row.chance
            if index and open_chances[request, row.parent]:
                matched[request, row.parent] += row.chance


@compiled
def _gain_of_reading(
    open_chances: np.ndarray,
    matched: np.ndarray,
    is_allowed: np.ndarray,
    acceptance: np.ndarray,
    least: np.ndarray,
    price: float,
) -> tuple[float, int, np.ndarray]:
    total, counts = 0.0, np.zeros(len(least), np.int64)
    for request, chances in enumerate(open_chances):
        for index, chance in enumerate(chances):
            # A read node gets a child, which displaces its match or the last row.
            match = matched[request, index]
            child = match + (chance - match) * acceptance[request]
            gain = child - max(match, least[request])
            if is_allowed[request] and gain > price:
                total += gain
                counts[request] += 1
    return total, counts.sum(), counts.nonzero()[0]
