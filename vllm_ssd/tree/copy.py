"""The worker's copy of a request's tree: the nodes that the drafter has read."""

import numpy as np

from vllm_ssd.tree.compiled import compiled
from vllm_ssd.tree.grower import CHILDREN
from vllm_ssd.tree.keys import FIRST_KEY, key_step

# A node is known by its key, and so are its children: see `keys.py`. These records
# cross the link as they are, so a change to them needs a new `PROTOCOL`.
NAME = np.dtype([("request", "<i8"), ("key", "<u8")])
NODE = np.dtype(
    [
        *NAME.descr,
        ("position", "<i8"),
        ("tokens", "<i4", CHILDREN),  # Its children. A chain takes the first.
        ("chances", "<f4", CHILDREN),  # Each child's, if this node is reached, or 0.
        ("choice", "<i4"),  # The draft's own, which a match may have displaced.
    ]
)
# No tree is this deep or this large, so any further nodes are a faulty drafter's.
_REACH, _MOST_NODES = 4096, 16384


class TreeCopy:
    """A hash table of nodes by key, in which key 0 marks a free place. Nodes off the
    true text are never found again, and go some time after the root has passed them."""

    def __init__(self, position: int) -> None:
        self._key, self._position = np.array([FIRST_KEY], np.uint64), position
        self._table, self._added = np.zeros(1, NODE), 0
        self.extras: dict[int, bytes] = {}  # By key, what else the verifier must know.

    def __len__(self) -> int:
        return len(self._live())

    @property
    def key(self) -> int:
        """The root's."""
        return int(self._key[0])

    def add(self, nodes: np.ndarray, vocab_size: int) -> None:
        """They come from another process, so unsound children get chance 0."""
        nodes = nodes[:_MOST_NODES]
        if 2 * (self._added + len(nodes)) >= len(self._table):
            live = self._live()[:_MOST_NODES]
            self.extras = {
                key: self.extras[key]
                for key in (live["key"].tolist() if self.extras else ())
                if key in self.extras
            }
            nodes, self._added = np.concatenate((live, nodes)), 0
            self._table = np.zeros(4 << len(nodes).bit_length(), NODE)
        self._added += len(nodes)
        _add(self._table, nodes, self._position, vocab_size)

    def move_root(self, tokens: list[int]) -> tuple[int, int, bool]:
        """Gives how many of the tokens were the draft's own choice, how many it had a
        choice for, and whether the new root has been read."""
        start, self._position = self._position, self._position + len(tokens)
        return _move(self._table, self._key, start, np.array(tokens, np.int64))

    def write_likeliest(self, rows: np.ndarray, branches: bool, least: float) -> None:
        """Fills `rows`, which are of `ROW` and zero, with the root and the likeliest
        nodes. A node whose chance is below `least` gets no children."""
        _walk(self._table, self._key, self._position, branches, least, rows)

    def _live(self) -> np.ndarray:
        table = self._table
        return table.compress(
            (table["key"] > 0) & (table["position"] >= self._position)
        )


def rehearse(rows: np.ndarray) -> None:
    """Compile every loop, which a request must not wait for."""
    tree = TreeCopy(0)
    tree.add(np.zeros(1, NODE), 1)
    tree.move_root([0])
    tree.write_likeliest(rows, True, 0.0)


@compiled
def _place(table: np.ndarray, key: np.uint64) -> int:
    """Where the node with this key is, or else the free place where it would go."""
    wrap = len(table) - 1
    place = np.int64(key & np.uint64(wrap))
    while table[place].key and table[place].key != key:
        place = (place + 1) & wrap
    return int(place)


@compiled
def _add(table: np.ndarray, nodes: np.ndarray, root: int, vocab_size: int) -> None:
    for index in range(len(nodes)):
        if not root <= nodes[index].position < root + _REACH:
            continue
        place = _place(table, nodes[index].key)
        table[place] = nodes[index]
        tokens, chances = table[place].tokens, table[place].chances
        for rank, token in enumerate(tokens):
            is_sound = 0 <= token < vocab_size and chances[rank] > 0
            for before in range(rank):  # Twins would make the accepted path ambiguous.
                is_sound &= tokens[before] != token
            chances[rank] = min(chances[rank], 1) if is_sound else 0


@compiled
def _move(
    table: np.ndarray, key: np.ndarray, position: int, tokens: np.ndarray
) -> tuple[int, int, bool]:
    right = tried = 0
    for depth, token in enumerate(tokens):
        node = table[_place(table, key[0])]
        if node.key:
            right, tried = right + (node.choice == token), tried + 1
        key[0] += key_step(token, position + depth + 1)
    return right, tried, table[_place(table, key[0])].key > 0


@compiled
def _walk(
    table: np.ndarray,
    key: np.ndarray,
    position: int,
    branches: bool,
    least: float,
    rows: np.ndarray,
) -> None:
    # The chance of each child that could be the next row, and where each row's node is.
    offers, places = np.zeros((len(rows), CHILDREN)), np.zeros(len(rows), np.int64)
    rows[0].key, rows[0].position, rows[0].chance = key[0], position, 1.0
    for index in range(len(rows)):
        row = rows[index]
        if index:
            row.parent, rank = divmod(int(offers[:index].argmax()), CHILDREN)
            row.chance, offers[row.parent, rank] = offers[row.parent, rank], 0
            if not row.chance:
                return
            above = rows[row.parent]
            row.token = table[places[row.parent]].tokens[rank]
            row.position, row.is_side = above.position + 1, above.is_side or rank > 0
            row.key = above.key + key_step(row.token, row.position)
        places[index] = _place(table, row.key)
        node = table[places[index]]
        row.is_open = row.chance >= least and not node.key
        if row.chance >= least and node.key:
            for rank in range(CHILDREN if branches else 1):
                offers[index, rank] = row.chance * node.chances[rank]
