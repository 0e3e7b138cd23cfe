"""Tells each client what a pass will read for it, and then what it found."""

import numpy as np

from vllm_ssd.drafter.clients import Clients
from vllm_ssd.drafter.kv.roster import Roster
from vllm_ssd.link.channel import Listener
from vllm_ssd.link.messages import NAME, NODE, Plan, Read


class Replies:
    def __init__(self, listener: Listener, clients: Clients, roster: Roster) -> None:
        self._listener, self._clients, self._roster = listener, clients, roster
        self.numbers = np.zeros_like(clients.of_tree)  # The client's, for each tree.

    def plan(self, records: np.ndarray, rows: np.ndarray, has_work: np.ndarray) -> None:
        """`records` are the pass's nodes. The other two are by client."""
        clients, roster = self._clients, self._roster
        (told,) = (clients.has_news | (rows > 0)).nonzero()
        clients.has_news[:] = has_work
        if not len(told):
            return
        backlogs: dict[bytes, dict[int, int]] = {}
        for tree in roster.long_backlogs():
            name, number = roster.by_tree[tree].name
            backlogs.setdefault(name, {})[number] = int(roster.backlog[tree])
        names = self._named(records, NAME)
        for client in map(clients.by_index.__getitem__, told.tolist()):
            reading = names[self._own(records, client.index)].tobytes()
            idle, behind = not has_work[client.index], backlogs.get(client.name, {})
            rounds, client.rounds, usage = client.rounds, 0, roster.pool.usage
            plan = Plan(client.seen, idle, reading, behind, rounds, usage)
            self._listener.send(client.name, plan)

    def read(
        self,
        records: np.ndarray,
        children: np.ndarray,
        choices: np.ndarray,
        supports: np.ndarray,
        rows: np.ndarray,  # [clients]
        seconds: float,
        is_awaited: bool,
    ) -> None:
        found = self._named(records, NODE)
        found["position"], found["choice"] = records["position"], choices
        found["tokens"], found["chances"] = children["token"], children["chance"]
        total = int(rows.sum())
        for index in rows.nonzero()[0].tolist():
            client, own = self._clients.by_index[index], self._own(records, index)
            data = found[own].tobytes(), supports[own].tobytes()
            count = int(rows[index])
            read = Read(client.seen, *data, count, seconds, is_awaited, count / total)
            self._listener.send(client.name, read)

    def _own(self, records: np.ndarray, index: int) -> np.ndarray | slice:
        """Which records are that client's. Masking records is slow, so a lone client
        gets a slice."""
        if len(self._clients) == 1:
            return slice(None)
        return self._clients.of_tree[records["tree"]] == index

    def _named(self, records: np.ndarray, kind: np.dtype) -> np.ndarray:
        named = np.empty(len(records), kind)
        named["request"], named["key"] = self.numbers[records["tree"]], records["key"]
        return named
