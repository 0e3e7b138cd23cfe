"""Which unread nodes the next draft could use, and which of them are likeliest."""

from typing import NamedTuple

import numpy as np

from vllm_ssd.tree.compiled import compiled
from vllm_ssd.tree.forest import NONE

_LEAST_RUN = 0.3  # The chance below which a match is not followed within a pass.


class Aim(NamedTuple):
    """What the worker wants read in one request's tree.

    A path's *outcome* is its first node that is not being verified. If the verification
    ends there, the next draft will be taken from under that node.
    """

    budget: int = 0  # The most nodes in a pass. With 0 the drafter rests.
    least: float = 0.0  # Of a node that is worth reading, the chance given its outcome.
    width: int = 0  # Of the next draft.
    branches: bool = False  # That draft may be a tree, and not just a chain.
    overlaps: bool = False  # Nodes are read even while nobody waits for them.
    # The keys of the nodes that are being verified, the root's first. While the worker
    # waits there are none, so the outcome is the root.
    served: bytes = b""


AIM = np.dtype({"names": Aim._fields[:-1], "formats": ["i8", "f8", "i8", "?", "?"]})


@compiled
def prioritize(
    nodes: np.ndarray,
    children: np.ndarray,
    aims: np.ndarray,
    served: np.ndarray,  # [trees, 1 + K] keys
    parents: np.ndarray,
    paths: np.ndarray,  # [parents, depth], from the root to each
    floor: float,  # The least chance of a node that nobody waits for.
    max_len: int,
    priorities: np.ndarray,  # [all nodes, children], to be set
) -> None:
    """A child's priority is its chance, or 0 if it is read or not worth reading."""
    for row, index in enumerate(parents):
        parent = nodes[index]
        aim, keys = aims[parent.tree], served[parent.tree]
        # `below` counts the levels from the outcome down to the children.
        chance, given_outcome, below, has_turned = 1.0, 1.0, 0, False
        for level in range(parent.depth + 1):
            node = nodes[paths[row, level]]
            step = children[node.parent, node.rank].chance
            chance *= step
            if below:
                given_outcome *= step
                has_turned |= node.rank > 0
            if below or node.key not in keys:
                below += 1
        is_in_reach = below < aim.width and parent.position + 1 < max_len
        is_in_reach &= parent.depth + 1 < paths.shape[1]
        is_awaited = not keys[0]
        least_chance = 0.0 if is_awaited else floor
        for rank, child in enumerate(children[index]):
            is_wanted = is_in_reach and child.node == NONE
            is_wanted &= chance * child.chance > least_chance
            if below:
                is_wanted &= given_outcome * child.chance >= aim.least
                is_wanted &= aim.branches or not (has_turned or rank)
            priorities[index, rank] = chance * child.chance * is_wanted


@compiled
def best_of_each_tree(
    nodes: np.ndarray, priorities: np.ndarray, budgets: np.ndarray
) -> np.ndarray:
    """Flat indices into `priorities`: for each tree in turn, up to its budget."""
    best = np.empty((len(budgets), budgets.max() + 1), np.int64)
    counts, flat = np.zeros(len(budgets), np.int64), priorities.ravel()
    listed = priorities.shape[1]
    for index in range(len(nodes)):
        tree = nodes[index].tree
        if tree == NONE or not budgets[tree]:
            continue
        for child in range(index * listed, (index + 1) * listed):
            if flat[child] > 0:
                at = counts[tree]
                while at and flat[best[tree, at - 1]] < flat[child]:
                    best[tree, at] = best[tree, at - 1]
                    at -= 1
                best[tree, at] = child
                counts[tree] = min(counts[tree] + 1, budgets[tree])
    return best.ravel()[(np.arange(best.shape[1]) < counts[:, None]).ravel()]


@compiled
def run_lengths(
    nodes: np.ndarray,
    aims: np.ndarray,
    served: np.ndarray,
    parents: np.ndarray,
    priorities: np.ndarray,  # [parents], of each one's chosen child
    chances: np.ndarray,  # [parents, tokens], of the match that follows that child
    room: int,
    budget: int,
    max_len: int,
    floor: float,
) -> np.ndarray:
    """How many nodes to read from each child on, within `room` more in all.

    A match names a node's child before that node is read, so one pass can read a run.
    """
    counts, taken = np.ones(len(parents), np.int64), np.zeros(len(aims), np.int64)
    reached = np.ones(len(parents))
    for parent in parents:
        taken[nodes[parent].tree] += 1
    for _ in range(room):
        best, most = NONE, floor
        for run, parent in enumerate(parents):
            node, count = nodes[parent], counts[run]
            chance = reached[run] * chances[run, count - 1]
            if chance > _LEAST_RUN and chance * priorities[run] > most:
                deepest = np.count_nonzero(served[node.tree]) + aims[node.tree].width
                if (
                    count < chances.shape[1]
                    and taken[node.tree] < budget
                    and node.depth + count + 1 < deepest
                    and node.position + count + 1 < max_len
                ):
                    best, most = run, chance * priorities[run]
        if best == NONE:
            break
        reached[best] *= chances[best, counts[best] - 1]
        counts[best] += 1
        taken[nodes[parents[best]].tree] += 1
    return counts
