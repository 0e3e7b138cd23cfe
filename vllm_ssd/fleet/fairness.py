"""How a shared drafter's clients share its KV blocks, its nodes and its passes."""

from collections import Counter
from typing import Any

import numpy as np

from vllm_ssd.drafter.kv.roster import Followed, Roster
from vllm_ssd.drafter.turns import Turn, Turns

_KEEP = 0.9  # Of the usage, with each pass.
_PASS_ROWS = 12  # A pass costs about this many rows more, which its clients share.


class FairRoster(Roster):
    """The client that holds most blocks has its requests shed first."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._held = Counter[bytes]()  # Blocks, by client.

    def make_room(self) -> np.ndarray:
        clients = len({name for name, _ in self._requests})
        self._share = self.pool.capacity // clients if clients > 1 else 0
        return super().make_room()

    def _fits(self, request: Followed, admitted: int) -> bool:
        """A client within its share takes blocks from those past theirs."""
        lacks, held = self._lacks(request), self._held
        if held[request.name[0]] + lacks >= self._share:
            return super()._fits(request, admitted)
        while lacks >= self.pool.free and max(held.values()) > self._share:
            self._shed(self._first_to_shed())
        return lacks < self.pool.free

    def _first_to_shed(self) -> Followed:
        admitted = (one for one in reversed(self._requests.values()) if one.admitted)
        return max(admitted, key=lambda one: self._held[one.name[0]])

    def _append(self, request: Followed, blocks: list[int]) -> None:
        self._held[request.name[0]] += len(blocks)
        super()._append(request, blocks)

    def _shed(self, request: Followed) -> None:
        self._held -= Counter({request.name[0]: len(request.blocks)})
        super()._shed(request)


class FairTurns(Turns):
    """A client's *usage* is the rows that it had in recent passes. Where not all fit,
    the client with less goes first."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._usage = np.zeros(len(self._clients.has_news))

    def next(self, can_draw: np.ndarray) -> Turn:
        turn = super().next(can_draw)
        chunks = np.repeat(np.array(list(turn.chunks), int), list(turn.chunks.values()))
        trees = np.concatenate((chunks, self._grower.trees_of(turn.children)))
        if len(trees):
            rows = self._clients.count(trees)
            self._usage = _KEEP * self._usage + rows + _PASS_ROWS * rows / len(trees)
        return turn

    def _nodes_go_first(self, trees: np.ndarray, due: np.ndarray) -> bool:
        return self._used(due).min(initial=np.inf) > self._used(trees).mean()

    def _candidates(self, ready: np.ndarray) -> np.ndarray:
        """Once nodes run short, a client with more than an equal share gets none."""
        grower, clients = self._grower, self._clients
        read, room = grower.forest.tree[grower.forest.trees :], grower.limits.nodes
        held = clients.count(read[read >= 0])
        if len(clients) > 1 and held.sum() > room // 2:
            share = room // (np.count_nonzero(held) + 1)
            ready = ready & (held <= share)[clients.of_tree]
        awaited = grower.choose(ready & clients.is_awaited, room, is_awaited=True)
        others = grower.choose(ready & ~clients.is_awaited, room, is_awaited=False)
        return np.concatenate((awaited, others))

    def _with_backlogs(self, children: np.ndarray) -> tuple[dict[int, int], np.ndarray]:
        """Each client may have an equal share of the pass. Within the shares and then
        past them, the awaited come first, and then the likeliest."""
        grower, clients = self._grower, self._clients
        room = min(self._model.max_nodes, grower.forest.free)
        trees, chances = grower.trees_of(children), grower.priorities.take(children)
        owners, usage = clients.of_tree[trees], self._used(trees)
        ranks = _ranks_within(owners, chances)
        is_extra = ranks >= max(1, room // len(np.unique(owners)))
        # With more clients than rows, a weak client's only row must still come up.
        seniority = np.where(ranks == 0, usage, np.inf)
        is_unasked = ~clients.is_awaited[trees]
        kept = np.lexsort((-chances, is_unasked, seniority, is_extra))[:room]
        return super()._with_backlogs(children[kept[np.lexsort((kept, usage[kept]))]])

    def _chunks(self, behind: np.ndarray) -> dict[int, int]:
        return super()._chunks(behind[self._used(behind).argsort(kind="stable")])

    def _used(self, trees: np.ndarray) -> np.ndarray:
        return self._usage[self._clients.of_tree[trees]]


def _ranks_within(owners: np.ndarray, chances: np.ndarray) -> np.ndarray:
    """Each node's place among its own client's, from 0 for the likeliest."""
    order, ranks = np.lexsort((-chances, owners)), np.empty_like(owners)
    ranks[order] = np.arange(len(order)) - owners[order].searchsorted(owners[order])
    return ranks
