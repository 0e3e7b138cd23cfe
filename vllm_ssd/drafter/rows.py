"""The arrays that describe one pass: first committed tokens, then nodes."""

from typing import NamedTuple

import numpy as np

from vllm_ssd.drafter.kv.roster import Roster
from vllm_ssd.link.messages import Sampling
from vllm_ssd.tree.compiled import compiled
from vllm_ssd.tree.forest import Forest
from vllm_ssd_kernels.tree_attention import GROUP_ROWS


class Rows(NamedTuple):
    trees: np.ndarray  # [rows]
    tokens: np.ndarray  # [rows]
    positions: np.ndarray  # [rows]
    slots: np.ndarray  # [committed tokens], in their requests' blocks
    paths: np.ndarray  # [nodes, depth], from the root to each node
    depths: np.ndarray  # [nodes]


class Draws(NamedTuple):
    """How each node's children are drawn, in the order of `draws.Samplings`."""

    integers: np.ndarray  # [5, nodes] int64
    floats: np.ndarray  # [3, nodes] float32
    cuts: bool  # Whether any has a top-k, top-p or min-p.


def lay_out(
    chunks: dict[int, int], nodes: np.ndarray, forest: Forest, roster: Roster
) -> Rows:
    """`chunks` gives, for some trees, how many committed tokens to read."""
    trees, tokens, positions = list[int](), list[int](), list[int]()
    for tree, count in chunks.items():
        start = int(roster.cached[tree])
        trees += [tree] * count
        tokens += roster.by_tree[tree].tokens[start : start + count]
        positions += range(start, start + count)
    columns = np.empty((3, len(trees) + len(nodes)), dtype=np.int64)
    for column, name in zip(columns, ("tree", "token", "position"), strict=True):
        column[len(trees) :] = forest.nodes[name][nodes]
    slots, paths, depths = nodes[:0], forest.paths(nodes), forest.depth[nodes]
    if chunks:
        columns[:, : len(trees)] = trees, tokens, positions
        slots = roster.table.slots(np.array(trees), np.array(positions))
    return Rows(columns[0], columns[1], columns[2], slots, paths, depths)


@compiled
def pack(rows: tuple, size: int, first_slot: int) -> tuple[np.ndarray, np.ndarray]:
    """Inputs for tree attention: seven columns, and each row's own slots.

    The rows are padded at the front to `size`, with rows of tree 0 that write and see
    only the null block. Node `n` has the slot `first_slot + n`.
    """
    trees, tokens, positions, slots, paths, depths = rows
    columns = np.zeros((7, size + 1), np.int64)
    own_slots = np.zeros((size, paths.shape[1]), np.int64)
    groups, group_start, last_tree = 0, 0, -1
    for row in range(size):
        given, node = row - size + len(trees), row - size + len(paths)
        tree, own = (trees[given] if given >= 0 else 0), 0 if given >= 0 else 1
        if given >= 0:
            columns[0, row], columns[1, row] = tokens[given], positions[given]
        if node >= 0:
            own = depths[node] + 1
            for level in range(own):
                own_slots[row, level] = first_slot + paths[node, level]
            columns[2, row] = own_slots[row, own - 1]
        elif given >= 0:
            columns[2, row] = slots[given]
        columns[3, row], columns[4, row] = columns[1, row] + 1 - own, own
        if tree != last_tree or given == 0 or row - group_start == GROUP_ROWS:
            columns[5, groups], columns[6, groups] = row, tree
            groups, group_start, last_tree = groups + 1, row, tree
    for group in range(groups, size + 1):
        columns[5, group] = size
    return columns, own_slots


class Samplers:
    """Each tree's sampling parameters."""

    def __init__(self, trees: int) -> None:
        self._integers = np.zeros((5, trees), dtype=np.int64)
        self._floats = np.zeros((3, trees), dtype=np.float32)
        self._cuts = np.zeros(trees, dtype=bool)
        self.is_seeded = np.zeros(trees, dtype=bool)  # Or greedy, which needs no seed.

    def set(self, tree: int, s: Sampling) -> None:
        self._integers[:2, tree] = s.seed or 0, s.top_k
        self._floats[:, tree] = s.temperature, s.top_p, s.min_p
        self._cuts[tree] = s.truncates
        self.is_seeded[tree] = s.seed is not None or not s.temperature

    def set_seed(self, tree: int, seed: int) -> None:
        self._integers[0, tree], self.is_seeded[tree] = seed, True

    def of(self, nodes: np.ndarray, fan_outs: np.ndarray | int) -> Draws:
        """`nodes` are records of the forest."""
        trees = nodes["tree"]
        integers = self._integers.take(trees, axis=1)
        integers[2], integers[3] = nodes["position"], nodes["key"].view(np.int64)
        integers[4] = fan_outs
        floats = self._floats.take(trees, axis=1)
        return Draws(integers, floats, True in self._cuts[trees].tolist())
