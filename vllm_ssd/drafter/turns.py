"""Chooses what the next pass reads: some trees' nodes, or chunks of long backlogs."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from vllm_ssd.drafter.clients import Clients
from vllm_ssd.drafter.kv.roster import Roster
from vllm_ssd.link.messages import NEVER, SHORT_BACKLOG
from vllm_ssd.tree.compiled import compiled
from vllm_ssd.tree.grower import Grower

if TYPE_CHECKING:
    from vllm_ssd.drafter.model.model import DraftModel

_NOTHING = np.zeros(0, dtype=np.int64)


class Turn(NamedTuple):
    chunks: dict[int, int]  # For some trees, how many committed tokens to read.
    children: np.ndarray  # To be read, as `Grower.choose` gives them.
    has_work: np.ndarray  # For each client, whether in this pass or a later one.


class Turns:
    def __init__(
        self, model: "DraftModel", grower: Grower, roster: Roster, clients: Clients
    ) -> None:
        self._model, self._grower = model, grower
        self._roster, self._clients = roster, clients
        self._sorted(np.zeros_like(clients.is_awaited))  # This compiles the loop.

    def next(self, can_draw: np.ndarray) -> Turn:
        """`can_draw` marks the trees whose seeds and grammars are known."""
        clients, backlog = self._clients, self._roster.backlog
        ready, behind, due = self._sorted(can_draw)
        children = self._candidates(ready)
        trees = self._grower.trees_of(children)
        has_work = clients.count(np.concatenate((behind, trees))) > 0
        if len(trees) and self._nodes_go_first(trees, due):
            return Turn(*self._with_backlogs(children), has_work)
        readers = self._roster.readers(behind) if len(behind) > 1 else behind
        chunks = self._chunks(readers[backlog[readers].argsort(kind="stable")])
        got_none = clients.count(np.array(list(chunks), np.int64)) == 0
        clients.prefill_is_due &= got_none & (clients.count(readers) > 0)
        return Turn(chunks, _NOTHING, has_work)

    def _sorted(self, can_draw: np.ndarray) -> tuple[np.ndarray, ...]:
        clients, aims, backlog = self._clients, self._grower.aims, self._roster.backlog
        return _sort_trees(
            *(aims, backlog, can_draw, self._model.mixes_rows, clients.of_tree),
            *(clients.is_awaited, clients.is_asking, clients.prefill_is_due),
        )

    def _nodes_go_first(self, trees: np.ndarray, due: np.ndarray) -> bool:
        return not len(due)

    def _candidates(self, ready: np.ndarray) -> np.ndarray:
        is_awaited = bool(np.count_nonzero(self._clients.is_awaited & ready))
        return self._grower.choose(ready, self._model.max_nodes, is_awaited)

    def _with_backlogs(self, children: np.ndarray) -> tuple[dict[int, int], np.ndarray]:
        """A root is read together with the few committed tokens before it."""
        trees = self._grower.trees_of(children)
        backlogs = self._roster.backlog[trees]
        if not np.count_nonzero(backlogs):
            return {}, children[: self._model.max_tokens]
        fits = (backlogs + 1).cumsum() <= self._model.max_tokens
        chunks = np.column_stack((trees, backlogs))[fits & (backlogs > 0)]
        return dict(chunks.tolist()), children[fits]

    def _chunks(self, behind: np.ndarray) -> dict[int, int]:
        """As much of these trees' backlogs as fits, in their order."""
        ends = self._roster.backlog[behind].cumsum().clip(max=self._model.max_tokens)
        counts = zip(behind.tolist(), np.diff(ends, prepend=0).tolist(), strict=True)
        return {tree: count for tree, count in counts if count}


@compiled
def _sort_trees(
    aims: np.ndarray,
    backlogs: np.ndarray,
    can_draw: np.ndarray,
    mixes_rows: bool,
    owners: np.ndarray,
    is_awaited: np.ndarray,
    is_asking: np.ndarray,  # This and the next are by client.
    prefill_is_due: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Marks the trees whose nodes may be read. Lists those with a long backlog, and
    those of them whose next chunk is due."""
    ready, is_behind, is_due = np.zeros((3, len(owners)), np.bool_)
    waits, has_one_due = np.zeros((2, len(is_asking)), np.bool_)
    for tree, owner in enumerate(owners):
        waits[owner] |= is_awaited[tree]
    for tree, owner in enumerate(owners):
        may_read_nodes = is_asking[owner] or aims[tree].overlaps
        if backlogs[tree] >= NEVER or not aims[tree].budget:
            continue
        # A client that waits gets passes only for what it waits for.
        if waits[owner] and not (is_awaited[tree] and may_read_nodes):
            continue
        # Without tree attention, a root must wait until its backlog has been read.
        is_apart = may_read_nodes and not mixes_rows
        is_behind[tree] = backlogs[tree] > (0 if is_apart else SHORT_BACKLOG)
        ready[tree] = may_read_nodes and can_draw[tree] and not is_behind[tree]
        # One chunk a round keeps prompts moving when there is never an idle moment.
        is_due[tree] = is_behind[tree] and (prefill_is_due[owner] or waits[owner])
        has_one_due[owner] |= is_due[tree]
    for tree, owner in enumerate(owners):
        ready[tree] &= not has_one_due[owner]
    return ready, is_behind.nonzero()[0], is_due.nonzero()[0]
