"""The workers that the drafter serves, and what it tells each of them about a pass."""

from dataclasses import dataclass

import numpy as np

from vllm_ssd.drafter.kv.roster import Roster
from vllm_ssd.link.channel import Listener
from vllm_ssd.link.messages import NAME, NODE, Plan, Read


@dataclass(eq=False)
class Client:
    name: bytes
    index: int
    seen: int = 0  # Its messages.
    rounds: int = 0  # Its steps with an outcome, since it was last told of them.


class Clients:
    def __init__(self, most: int, roster: Roster, listener: Listener) -> None:
        self._roster, self._listener = roster, listener
        self._by_name: dict[bytes, Client] = {}
        self._by_index: dict[int, Client] = {}
        # For each tree: its client, that client's number for the request, and whether
        # the client's last step waited for it.
        self.of_tree, self.numbers = np.zeros((2, len(roster.cached)), dtype=np.int64)
        self.is_awaited = np.zeros(len(roster.cached), dtype=bool)
        # The rest have an entry for each client.
        self._flags = np.zeros((3, most), dtype=bool)
        self.is_asking = self._flags[0]  # Its worker waits for the next pass.
        self.prefill_is_due = self._flags[1]  # It has had a round since its last chunk.
        self.has_news = self._flags[2]  # The last plan that it got is out of date.

    def __len__(self) -> int:
        return len(self._by_name)

    def __getitem__(self, name: bytes) -> Client:
        """A name that is new makes a client."""
        if name not in self._by_name:
            index = min(set(range(len(self.has_news))) - self._by_index.keys())
            self._by_name[name] = self._by_index[index] = Client(name, index)
        return self._by_name[name]

    def remove(self, client: Client) -> None:
        del self._by_name[client.name], self._by_index[client.index]
        self._flags[:, client.index] = False

    def count(self, trees: np.ndarray) -> np.ndarray:
        """How many of these trees are each client's. They may come as a mask."""
        return np.bincount(self.of_tree[trees], minlength=len(self.has_news))

    def send_plan(
        self, nodes: np.ndarray, rows: np.ndarray, has_work: np.ndarray
    ) -> None:
        """`nodes` are the forest's records for the pass. The others are by client."""
        roster, told = self._roster, np.flatnonzero(self.has_news | (rows > 0))
        self.has_news[:] = has_work
        self.is_asking &= has_work & (rows == 0)
        if not len(told):
            return
        backlogs: dict[bytes, dict[int, int]] = {}
        for tree in roster.long_backlogs():
            name, number = roster.by_tree[tree].name
            backlogs.setdefault(name, {})[number] = int(roster.backlog[tree])
        names, owners = self._named(nodes, NAME), self.of_tree[nodes["tree"]]
        for client in map(self._by_index.__getitem__, told.tolist()):
            reading = names.compress(owners == client.index).tobytes()
            idle, behind = not has_work[client.index], backlogs.get(client.name, {})
            usage = roster.pool.usage
            plan = Plan(client.seen, idle, reading, behind, client.rounds, usage)
            self._listener.send(client.name, plan)
            client.rounds = 0

    def send_nodes(
        self,
        nodes: np.ndarray,
        children: np.ndarray,
        choices: np.ndarray,
        extras: np.ndarray,
        rows: np.ndarray,  # [clients]
        seconds: float,
    ) -> None:
        found, owners = self._named(nodes, NODE), self.of_tree[nodes["tree"]]
        found["position"], found["choice"] = nodes["position"], choices
        found["tokens"], found["chances"] = children["token"], children["chance"]
        total = int(rows.sum())
        for index in np.flatnonzero(rows).tolist():
            client, own = self._by_index[index], owners == index
            count = int(rows[index])
            data = found.compress(own).tobytes(), extras[own].tobytes()
            read = Read(client.seen, *data, count, seconds, count / total)
            self._listener.send(client.name, read)

    def _named(self, nodes: np.ndarray, kind: np.dtype) -> np.ndarray:
        named = np.empty(len(nodes), kind)
        named["request"], named["key"] = self.numbers[nodes["tree"]], nodes["key"]
        return named
