"""What reading each unread child would add, and which of them are worth most."""

import numpy as np

from vllm_ssd.tree.compiled import compiled
from vllm_ssd.tree.forest import NONE

# For each tree: the draft tokens served, the width, what a node of chance 1 adds, and
# the least chance under its outcome of a node worth reading, which is 0 for a chain.
AIM = np.dtype([("served", "i8"), ("width", "i8"), ("gain", "f8"), ("least", "f8")])
_LEAST_RUN = 0.3  # The chance below which a match is not followed within a pass.
_TINY = 1e-12


@compiled
def appraise(
    nodes: np.ndarray,
    children: np.ndarray,
    aims: np.ndarray,
    served: np.ndarray,  # [trees, K], the keys of the nodes being verified
    caps: np.ndarray,  # [trees, depth], the paper's fan-outs; or empty
    which: np.ndarray,
    place: tuple[np.ndarray, np.ndarray, np.ndarray],
    limits: tuple[float, float, float],
    max_len: int,
    worth: np.ndarray,  # [all nodes, children], to be set
) -> None:
    """A node that the next draft would not hold counts `later` times as much.

    After a chain, that draft is the first children under the outcome, which is either a
    turn off the served draft or the token after its end. After a tree, the outcome is
    a path's first node that was not served, and the draft is what is likely under it.
    """
    (chances, turns, first_turn), (later, least_chance, wait_price) = place, limits
    for row, index in enumerate(which):
        node, aim = nodes[index], aims[nodes[index].tree]
        depth, end = node.depth + 1, aim.served + 1  # The deepest outcome is at `end`.
        unserved = _first_unserved(nodes, index, served[node.tree]) if aim.least else 0
        for rank, child in enumerate(children[index]):
            outcome = first_turn[row] if turns[row] else depth if rank else end
            is_next = turns[row] + (rank > 0) <= 1 and outcome <= end
            outcome = min(unserved if aim.least else outcome, end)
            chance = chances[row, -1] * child.chance
            outcomes_chance = chances[row, outcome] if outcome < depth else chance
            if aim.least:
                is_next = chance > aim.least * outcomes_chance
            wanted = chance > 0 and aim.gain > 0 and child.node == NONE
            wanted &= depth < outcome + aim.width and node.position + 1 < max_len
            tokens = chance if is_next else chance * later
            if len(caps) or not end:
                wanted &= is_next
                if wanted and end and outcome == depth:
                    wanted = rank < caps[node.tree, depth] + (depth < end)
            else:
                wanted &= tokens > least_chance
            # A node could also be read once its outcome is known, for a wait's price.
            saved = outcomes_chance * wait_price
            worth[index, rank] = (min(tokens * aim.gain, saved) + _TINY) * wanted


@compiled
def _first_unserved(nodes: np.ndarray, index: int, served: np.ndarray) -> int:
    """The depth at which the path to this node's children leaves the served nodes."""
    while nodes[index].depth > 0 and nodes[index].key not in served:
        index = nodes[index].parent
    return nodes[index].depth + 1


@compiled
def best_of_each_tree(
    nodes: np.ndarray, worth: np.ndarray, allowed: np.ndarray, budget: int
) -> np.ndarray:
    """Flat indices into `worth`: up to `budget` for each tree, tree by tree."""
    best = np.empty((len(allowed), budget + 1), np.int64)
    counts, flat = np.zeros(len(allowed), np.int64), worth.ravel()
    for index in range(len(nodes)):
        tree = nodes[index].tree
        if tree == NONE or not allowed[tree]:
            continue
        for child in range(index * worth.shape[1], (index + 1) * worth.shape[1]):
            if flat[child] > 0:
                at = counts[tree]
                while at and flat[best[tree, at - 1]] < flat[child]:
                    best[tree, at], at = best[tree, at - 1], at - 1
                best[tree, at], counts[tree] = child, min(counts[tree] + 1, budget)
    chosen, row = np.empty(counts.sum(), np.int64), 0
    for tree, count in enumerate(counts):
        for at in range(count):
            chosen[row], row = best[tree, at], row + 1
    return chosen


@compiled
def run_lengths(
    nodes: np.ndarray,
    aims: np.ndarray,
    parents: np.ndarray,
    worth: np.ndarray,  # [parents], of each one's chosen child
    chances: np.ndarray,  # [parents, tokens], of the match that follows that child
    limits: tuple[int, int, int],
    least_worth: float,
) -> np.ndarray:
    """How many nodes to read from each child on, within `room` more in all."""
    room, budget, max_len = limits
    counts, taken = np.ones(len(parents), np.int64), np.zeros(len(aims), np.int64)
    reached = np.ones(len(parents))
    for parent in parents:
        taken[nodes[parent].tree] += 1
    for _ in range(room):
        best, most = NONE, least_worth
        for run, parent in enumerate(parents):
            node, count = nodes[parent], counts[run]
            aim, chance = aims[node.tree], reached[run] * chances[run, count - 1]
            if (
                chance > _LEAST_RUN
                and chance * worth[run] > most
                and count < chances.shape[1]
                and taken[node.tree] < budget
                and node.depth + count < aim.served + aim.width
                and node.position + count + 1 < max_len
            ):
                best, most = run, chance * worth[run]
        if best == NONE:
            break
        reached[best] *= chances[best, counts[best] - 1]
        counts[best] += 1
        taken[nodes[parents[best]].tree] += 1
    return counts
