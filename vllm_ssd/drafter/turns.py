"""Chooses what the next pass reads: some trees' nodes, or chunks of long backlogs."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from vllm_ssd.drafter.clients import Clients
from vllm_ssd.drafter.kv.roster import Roster
from vllm_ssd.link.messages import NEVER, SHORT_BACKLOG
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

    def next(self, can_draw: np.ndarray) -> Turn:
        """`can_draw` marks the trees whose seeds and grammars are known."""
        clients, backlog, aims = self._clients, self._roster.backlog, self._grower.aims
        owners = clients.of_tree
        may_read_nodes = clients.is_asking[owners] | aims["overlaps"]
        # A client that waits gets passes only for what it waits for.
        waits = (clients.count(clients.is_awaited) > 0)[owners]
        wanted = (backlog < NEVER) & (aims["budget"] > 0)
        wanted &= ~waits | (clients.is_awaited & may_read_nodes)
        # Without tree attention, a root must wait until its backlog has been read.
        is_apart = may_read_nodes & (not self._model.mixes_rows)
        is_near = backlog <= np.where(is_apart, 0, SHORT_BACKLOG)
        is_behind = wanted & ~is_near

        # One chunk a round keeps prompts moving when there is never an idle moment.
        is_due = is_behind & (clients.prefill_is_due[owners] | waits)
        ready = wanted & is_near & may_read_nodes & can_draw
        children = self._candidates(ready & (clients.count(is_due) == 0)[owners])
        trees, behind = self._grower.trees_of(children), np.flatnonzero(is_behind)
        has_work = clients.count(np.concatenate((behind, trees))) > 0
        if len(trees) and self._nodes_go_first(trees, is_due):
            return Turn(*self._with_backlogs(children), has_work)
        readers = self._roster.readers(behind) if len(behind) > 1 else behind
        chunks = self._chunks(readers[backlog[readers].argsort(kind="stable")])
        got_none = clients.count(np.array(list(chunks), np.int64)) == 0
        clients.prefill_is_due &= got_none & (clients.count(readers) > 0)
        return Turn(chunks, _NOTHING, has_work)

    def _nodes_go_first(self, trees: np.ndarray, is_due: np.ndarray) -> bool:
        return not is_due.any()

    def _candidates(self, ready: np.ndarray) -> np.ndarray:
        is_awaited = self._clients.is_awaited[ready].any()
        return self._grower.choose(ready, self._model.max_nodes, bool(is_awaited))

    def _with_backlogs(self, children: np.ndarray) -> tuple[dict[int, int], np.ndarray]:
        """A root is read together with the few committed tokens before it."""
        trees = self._grower.trees_of(children)
        backlogs = self._roster.backlog[trees]
        fits = (backlogs + 1).cumsum() <= self._model.max_tokens
        chunks = np.column_stack((trees, backlogs))[fits & (backlogs > 0)]
        return dict(chunks.tolist()), children[fits]

    def _chunks(self, behind: np.ndarray) -> dict[int, int]:
        """As much of these trees' backlogs as fits, in their order."""
        ends = self._roster.backlog[behind].cumsum().clip(max=self._model.max_tokens)
        counts = zip(behind.tolist(), np.diff(ends, prepend=0).tolist(), strict=True)
        return {tree: count for tree, count in counts if count}
