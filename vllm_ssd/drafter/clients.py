"""The workers that the drafter serves, and what it tells each of them about a pass."""

from dataclasses import dataclass

import numpy as np

from vllm_ssd.drafter.kv.roster import Roster
from vllm_ssd.link.channel import Listener
from vllm_ssd.link.messages import Plan, Read
from vllm_ssd.tree.compiled import compiled
from vllm_ssd.tree.copy import NAME, NODE
from vllm_ssd.tree.forest import Forest
from vllm_ssd.tree.grower import CHILDREN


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
        roster, told = self._roster, (self.has_news | (rows > 0)).nonzero()[0]
        self.has_news[:] = has_work
        self.is_asking &= has_work & (rows == 0)
        if not len(told):
            return
        backlogs: dict[bytes, dict[int, int]] = {}
        for tree in roster.long_backlogs():
            name, number = roster.by_tree[tree].name
            backlogs.setdefault(name, {})[number] = int(roster.backlog[tree])
        names, given = np.empty(len(nodes), NAME), (nodes, self.numbers, self.of_tree)
        for client in map(self._by_index.__getitem__, told.tolist()):
            reading = names[: _name(names, *given, client.index)].tobytes()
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
        counts, found = rows.tolist(), np.empty(len(nodes), NODE)
        given = nodes, children, choices, self.numbers, self.of_tree
        for index in rows.nonzero()[0].tolist():
            client, count = self._by_index[index], counts[index]
            data, own = found[: _describe(found, *given, index)].tobytes(), b""
            if extras.size:
                own = extras[self.of_tree[nodes["tree"]] == index].tobytes()
            read = Read(client.seen, data, own, count, seconds, count / sum(counts))
            self._listener.send(client.name, read)


def rehearse() -> None:
    """Compile the loops, which a request must not wait for."""
    forest, none = Forest(1, 1, 1, CHILDREN), np.zeros(0, np.int64)
    nodes, children = forest.nodes[:0], forest.children[:0]
    _name(np.empty(0, NAME), nodes, none, none, 0)
    _describe(np.empty(0, NODE), nodes, children, none, none, none, 0)


@compiled
def _name(
    names: np.ndarray,
    nodes: np.ndarray,
    numbers: np.ndarray,
    of_tree: np.ndarray,
    client: int,
) -> int:
    """Writes the names of this client's nodes. Gives how many there are."""
    count = 0
    for node in nodes:
        if of_tree[node.tree] == client:
            names[count].request, names[count].key = numbers[node.tree], node.key
            count += 1
    return count


@compiled
def _describe(
    found: np.ndarray,
    nodes: np.ndarray,
    children: np.ndarray,
    choices: np.ndarray,
    numbers: np.ndarray,
    of_tree: np.ndarray,
    client: int,
) -> int:
    """Likewise, with all that the worker is told of each node."""
    count = 0
    for index, node in enumerate(nodes):
        if of_tree[node.tree] == client:
            sent, count = found[count], count + 1
            sent.request, sent.key = numbers[node.tree], node.key
            sent.position, sent.choice = node.position, choices[index]
            for rank in range(CHILDREN):
                child = children[index, rank]
                sent.tokens[rank], sent.chances[rank] = child.token, child.chance
    return count
