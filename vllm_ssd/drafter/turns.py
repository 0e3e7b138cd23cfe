"""Chooses what the next pass reads: some trees' nodes, or chunks of long backlogs."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from vllm_ssd.drafter.clients import Clients
from vllm_ssd.drafter.kv.roster import Roster
from vllm_ssd.link.messages import NEVER, SHORT_BACKLOG
from vllm_ssd.tree.grower import Grower
from vllm_ssd.tree.terms import WAITING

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
        grower, clients, backlog = self._grower, self._clients, self._roster.backlog
        admitted, owners = backlog < NEVER, clients.of_tree
        awaited = admitted & (grower.served == WAITING)
        # A client that waits gets passes only for what it waits for.
        waits, overlaps = clients.count(awaited) > 0, clients.overlaps
        awaited &= (clients.is_asking | overlaps)[owners]
        wanted = np.where(waits[owners], awaited, admitted & (grower.gain > 0))
        may_read = (waits | overlaps)[owners]
        # Without tree attention, a root must wait until its backlog has been read.
        most = SHORT_BACKLOG if self._model.mixes_rows else SHORT_BACKLOG * ~may_read
        is_near = backlog <= most
        (behind,) = (wanted & ~is_near).nonzero()
        ready = wanted & is_near & may_read & can_draw

        # One chunk a round keeps prompts moving when there is never an idle moment.
        due = behind[(clients.prefill_is_due | waits)[owners[behind]]]
        if len(due):
            ready &= clients.count(due)[owners] == 0
        children = self._candidates(ready, awaited)
        trees = grower.trees_of(children)
        has_work = clients.count(np.concatenate((behind, trees))) > 0
        if len(trees) and (
            not len(due) or clients.usage(due).min() > clients.usage(trees).mean()
        ):
            return Turn(*self._nodes(children, trees, awaited), has_work)
        chunks = self._chunks(behind)
        got_none = clients.count(np.array(list(chunks), np.int64)) == 0
        clients.prefill_is_due &= got_none & (clients.count(behind) > 0)
        return Turn(chunks, _NOTHING, has_work)

    def _candidates(self, ready: np.ndarray, awaited: np.ndarray) -> np.ndarray:
        grower, clients, found = self._grower, self._clients, [_NOTHING]
        room = self._model.max_nodes
        if len(clients) > 1:
            room, forest = self._model.limits.nodes, grower.forest
            read = forest.tree[forest.trees :]
            ready = ready & ~clients.hoarders(read[read >= 0], room)
        for is_awaited in (True, False):
            if (trees := ready & (awaited == is_awaited)).any():
                grower.terms = clients.usual_terms(trees)
                found.append(grower.choose(trees, room, is_awaited))
        return np.concatenate(found)

    def _nodes(
        self, children: np.ndarray, trees: np.ndarray, awaited: np.ndarray
    ) -> tuple[dict[int, int], np.ndarray]:
        """A root is read together with the few committed tokens before it."""
        grower, model = self._grower, self._model
        if len(self._clients) > 1:
            room = min(model.max_nodes, grower.forest.free)
            worth = grower.worth_of(children)
            kept = self._clients.share_out(trees, worth, awaited[trees], room)
            children, trees = children[kept], trees[kept]
        backlogs = self._roster.backlog[trees]
        if not backlogs.any():
            return {}, children
        fits = (backlogs + 1).cumsum() <= model.max_tokens
        chunks = np.column_stack((trees, backlogs))[fits & (backlogs > 0)]
        return dict(chunks.tolist()), children[fits]

    def _chunks(self, behind: np.ndarray) -> dict[int, int]:
        backlog = self._roster.backlog
        behind = behind[np.lexsort((backlog[behind], self._clients.usage(behind)))]
        ends = backlog[behind].cumsum().clip(max=self._model.max_tokens)
        counts = zip(behind.tolist(), np.diff(ends, prepend=0).tolist(), strict=True)
        return {tree: count for tree, count in counts if count}
