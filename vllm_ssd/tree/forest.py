"""The token trees of all requests, in flat arrays.

A tree's root is its request's last committed token. Only nodes that have been read
have an index; each lists its likeliest children, read or not. Index `t` is the stem of
tree `t`, a stand-in parent whose only child is the root.
"""

from collections.abc import Sequence

import numpy as np

from vllm_ssd.tree.compiled import compiled
from vllm_ssd.tree.keys import FIRST_KEY, MASK, key_after, key_step
from vllm_ssd.tree.matches import TAIL, tail_of

NONE = -1
# A free index has no tree. A rank is a place among the parent's children, and the
# root's depth is 0.
_WHOLE = ("tree", "parent", "rank", "depth", "position", "token")
_NODE = np.dtype([*((name, "i8") for name in _WHOLE), ("key", "u8")])
# A child's chance is the one that it has if its parent is reached.
_CHILD = np.dtype([("token", "i8"), ("chance", "f8"), ("node", "i8")])


class Forest:
    def __init__(self, trees: int, capacity: int, depth: int, children: int) -> None:
        self.trees, self.free, self._depth = trees, capacity, depth
        self.end = trees  # No index from this one on has been used yet.
        self.nodes = np.zeros(trees + capacity, _NODE)
        self.children = np.zeros((trees + capacity, children), _CHILD)
        self.tree, self.depth = self.nodes["tree"], self.nodes["depth"]
        self.tree[:trees], self.tree[trees:] = range(trees), NONE
        self.depth[:trees] = -1
        self.children["node"], self.children["chance"][:trees, 0] = NONE, 1
        self._root_keys, self._root_positions = [FIRST_KEY] * trees, [1] * trees
        self._tails = np.zeros((trees, TAIL), dtype=np.int64)  # Each ends at the stem.

    def root_position(self, tree: int) -> int:
        return self._root_positions[tree]

    def plant(self, tree: int, text: list[int]) -> None:
        self.clear(tree)
        self._root_keys[tree] = FIRST_KEY
        self._set_stem(tree, text, NONE)

    def clear(self, tree: int) -> None:
        nodes = self.nodes_of([tree])
        self.tree[nodes], self.children["node"][tree] = NONE, NONE
        self.free += len(nodes)

    def nodes_of(self, trees: Sequence[int] | np.ndarray) -> np.ndarray:
        chosen = np.zeros(self.trees + 1, dtype=bool)  # The last is for NONE.
        chosen[trees] = True
        return self.trees + chosen[self.tree[self.trees : self.end]].nonzero()[0]

    def walk(self, tree: int, tokens: list[int]) -> list[int]:
        """The root and the nodes of these tokens, as far as they have been read."""
        return _walk(self.children, tree, np.array(tokens, dtype=np.int64)).tolist()

    def move_roots(self, texts: dict[int, list[int]], roots: dict[int, int]) -> None:
        """Each tree's text has grown. Its new root's subtree stays, if that is read."""
        for tree, text in texts.items():
            position = self.root_position(tree)
            new = text[position + 1 :]
            self._root_keys[tree] = key_after(self._root_keys[tree], position, new)
            self._set_stem(tree, text, roots[tree])
        self.free += _prune(self.nodes, self.children, self.nodes_of(list(texts)))

    def open(
        self,
        parents: np.ndarray,  # [runs]
        firsts: np.ndarray,  # [runs], the token of each run's first node
        more: np.ndarray,  # [runs, tokens], those of the nodes under it
        counts: np.ndarray,  # [runs], nodes in each
    ) -> np.ndarray:
        """Give indices to runs of nodes, each the child of the one before."""
        new = _open(self.nodes, parents, firsts, more, counts)
        self.free -= len(new)
        self.end = max(self.end, int(new[-1]) + 1) if len(new) else self.end
        return new

    def add_children(
        self, nodes: np.ndarray, tokens: np.ndarray, chances: np.ndarray
    ) -> None:
        """The nodes have been read. A parent among them lists its child's token."""
        _add_children(self.nodes, self.children, nodes, tokens, chances)

    def paths(self, nodes: np.ndarray) -> np.ndarray:
        """[nodes, depth]: the indices from the root to each node itself, then NONE."""
        return _paths(self.nodes, nodes, self._depth)

    def path_tokens(self, nodes: np.ndarray) -> np.ndarray:
        """[nodes, depth - 1]: the tokens after the root down to each, then NONE."""
        paths = self.paths(nodes)[:, 1:]
        return np.where(paths == NONE, NONE, self.nodes["token"][paths])

    def tails(self, parents: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """[parents, TAIL]: the end of each one's text, with one more token."""
        return _tails(self.nodes, self._tails, parents, tokens)

    def _set_stem(self, tree: int, text: list[int], root: int) -> None:
        position = self._root_positions[tree] = len(text) - 1
        key = (self._root_keys[tree] - key_step(text[-1], position)) & MASK
        self.nodes[tree] = tree, NONE, 0, -1, position - 1, 0, key
        self.children[tree, 0] = text[-1], 1.0, root
        self._tails[tree] = tail_of(text[-TAIL - 1 : -1])


@compiled
def _walk(children: np.ndarray, tree: int, tokens: np.ndarray) -> np.ndarray:
    path, count = np.empty(len(tokens) + 1, np.int64), 0
    node = children[tree, 0].node
    while node != NONE:
        path[count], parent, node = node, node, NONE
        for child in children[parent]:
            if node == NONE and count < len(tokens) and child.token == tokens[count]:
                node = child.node
        count += 1
    return path[:count]


@compiled
def _prune(nodes: np.ndarray, children: np.ndarray, moved: np.ndarray) -> int:
    """Free those that are not under their tree's new root. Gives how many."""
    freed = 0
    for index in moved:
        node = nodes[index]
        stem, root, above = node.tree, children[node.tree, 0].node, index
        node.depth = node.position - nodes[stem].position - 1
        for _ in range(node.depth):
            above = nodes[above].parent
        if above != root:
            node.tree, freed = NONE, freed + 1
        elif index == root:
            node.parent, node.rank = stem, 0
    return freed


@compiled
def _open(
    nodes: np.ndarray,
    parents: np.ndarray,
    firsts: np.ndarray,
    more: np.ndarray,
    counts: np.ndarray,
) -> np.ndarray:
    new, row, index = np.empty(counts.sum(), np.int64), 0, 0
    for run, parent in enumerate(parents):
        for step in range(counts[run]):
            while nodes[index].tree != NONE:
                index += 1
            node, above = nodes[index], nodes[parent]
            node.tree, node.parent, node.rank = above.tree, parent, 0
            node.depth, node.position = above.depth + 1, above.position + 1
            node.token = more[run, step - 1] if step else firsts[run]
            node.key = above.key + key_step(node.token, node.position)
            new[row], row, parent = index, row + 1, index
    return new


@compiled
def _add_children(
    nodes: np.ndarray,
    children: np.ndarray,
    new: np.ndarray,
    tokens: np.ndarray,
    chances: np.ndarray,
) -> None:
    for row, index in enumerate(new):
        node = nodes[index]
        for rank in range(children.shape[1] - 1, -1, -1):
            child = children[index, rank]
            child.token, child.chance = tokens[row, rank], chances[row, rank]
            child.node = NONE
            if children[node.parent, rank].token == node.token:
                node.rank = rank
        children[node.parent, node.rank].node = index


@compiled
def _paths(nodes: np.ndarray, which: np.ndarray, depth: int) -> np.ndarray:
    paths = np.full((len(which), depth), NONE)
    for row, index in enumerate(which):
        for level in range(nodes[index].depth, -1, -1):
            paths[row, level], index = index, nodes[index].parent
    return paths


@compiled
def _tails(
    nodes: np.ndarray, stems: np.ndarray, parents: np.ndarray, tokens: np.ndarray
) -> np.ndarray:
    length = stems.shape[1]
    tails = np.empty((len(parents), length), np.int64)
    for row, index in enumerate(parents):
        tails[row, -1], behind = tokens[row], 0
        for column in range(length - 2, -1, -1):
            node = nodes[index]
            if node.depth >= 0:
                tails[row, column], index = node.token, node.parent
            else:
                behind += 1
                tails[row, column] = stems[index, -behind]
    return tails
