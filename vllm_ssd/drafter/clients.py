"""The drafter's clients, and how they take turns in its passes.

A client's *usage* is the rows that it had in recent passes. Where not all fit, the
client with less goes first.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from vllm_ssd.tree.terms import Terms

_KEEP = 0.9  # Of the usage, with each pass.
_PASS_ROWS = 12  # A pass costs about this many rows more, which its clients share.


@dataclass(eq=False)
class Client:
    name: bytes
    index: int
    width: int
    terms: Terms
    seen: int = 0  # Its messages.
    rounds: int = 0  # Its steps with an outcome, since it was last told of them.


class Clients:
    """The arrays have an entry for each client, except for `of_tree`."""

    def __init__(self, trees: int, most: int, width: int, terms: Terms) -> None:
        self._by_name: dict[bytes, Client] = {}
        self.by_index: dict[int, Client] = {}
        self._first = width, terms
        self.of_tree = np.zeros(trees, dtype=np.int64)
        self._usage = np.zeros(most)
        self._flags = np.zeros((4, most), dtype=bool)
        self.is_asking = self._flags[0]  # Its worker waits for the next pass.
        self.prefill_is_due = self._flags[1]  # It has had a round since its last chunk.
        self.overlaps = self._flags[2]  # It wants passes that nobody waits for.
        self.has_news = self._flags[3]  # The last plan that it got is out of date.

    def __len__(self) -> int:
        return len(self._by_name)

    def __iter__(self) -> Iterator[Client]:
        return iter(self._by_name.values())

    def __getitem__(self, name: bytes) -> Client:
        """A name that is new makes a client."""
        if name not in self._by_name:
            index = min(set(range(len(self._usage))) - self.by_index.keys())
            client = Client(name, index, *self._first)
            self._by_name[name] = self.by_index[index] = client
            self.overlaps[index] = client.terms.overlap
        return self._by_name[name]

    def remove(self, client: Client) -> None:
        del self._by_name[client.name], self.by_index[client.index]
        self._usage[client.index] = self._flags[:, client.index] = 0

    def count(self, trees: np.ndarray) -> np.ndarray:
        """How many of these trees are each client's. They may come as a mask."""
        return np.bincount(self.of_tree[trees], minlength=len(self._usage))

    def usual_terms(self, trees: np.ndarray) -> Terms:
        """A pass has one price, so with several clients it is the middle one."""
        indices = self.count(trees).nonzero()[0].tolist()
        return sorted(self.by_index[i].terms for i in indices)[len(indices) // 2]

    def charge(self, rows: np.ndarray) -> None:
        self._usage = _KEEP * self._usage + rows + _PASS_ROWS * rows / rows.sum()

    def usage(self, trees: np.ndarray) -> np.ndarray:
        return self._usage[self.of_tree[trees]]

    def hoarders(self, trees_of_nodes: np.ndarray, capacity: int) -> np.ndarray:
        """For each tree, whether its client has more than an equal share of nodes, now
        that they are running short."""
        held = self.count(trees_of_nodes)
        share = capacity // (np.count_nonzero(held) + 1)
        return ((held > share) & (held.sum() > capacity // 2))[self.of_tree]

    def share_out(
        self, trees: np.ndarray, worth: np.ndarray, is_awaited: np.ndarray, room: int
    ) -> np.ndarray:
        """Which of these nodes the pass reads, with those of a tree still together.

        Each client may have an equal share of the room. Within the shares and then past
        them, the awaited come first, and then those worth most.
        """
        owners = self.of_tree[trees]
        order, ranks = np.lexsort((-worth, owners)), np.empty_like(owners)
        ranks[order] = np.arange(len(order)) - owners[order].searchsorted(owners[order])
        share = max(1, room // len(np.unique(owners)))
        usage = self.usage(trees)
        # With more clients than rows, a weak client's only row must still come up.
        seniority = np.where(ranks == 0, usage, np.inf)
        kept = np.lexsort((-worth, ~is_awaited, seniority, ranks >= share))[:room]
        return kept[np.lexsort((kept, usage[kept]))]
