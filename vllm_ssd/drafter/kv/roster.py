"""The requests that the drafter follows, and who holds which KV blocks.

A request's blocks hold the text before its tree's root. When blocks run short, the
newest requests are shed, and each is taken up again once there is room.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from vllm_ssd.drafter.kv.blocks import BlockPool, BlockTable, chain_hash
from vllm_ssd.drafter.sizes import BLOCK_SIZE
from vllm_ssd.link.messages import NEVER, SHORT_BACKLOG, Add

Name = tuple[bytes, int]  # A client, and its number for the request.


@dataclass(eq=False)
class Followed:
    name: Name
    tree: int
    tokens: list[int]
    scope: bytes
    reusable: int  # The most tokens whose KV it may take from the cache.
    admitted: bool = False
    blocks: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)  # Of its first full blocks.


class Roster:
    """The arrays have an entry for each tree."""

    def __init__(
        self,
        table: BlockTable,
        num_blocks: int,
        max_len: int,
        on_shed: Callable[[int], None],
    ) -> None:
        self.pool, self.table, trees = BlockPool(num_blocks), table, len(table.blocks)
        self._max_len, self._on_shed = max_len, on_shed
        self._requests: dict[Name, Followed] = {}  # Oldest first.
        self.by_tree: dict[int, Followed] = {}
        self._unused = list(range(trees))[::-1]
        self.cached = np.zeros(trees, dtype=np.int64)  # Tokens whose KV is in blocks.
        self.backlog = np.zeros(trees, dtype=np.int64)  # The rest before the root.

    def __iter__(self) -> Iterator[Followed]:
        return iter(self._requests.values())

    def __getitem__(self, name: Name) -> Followed:
        return self._requests[name]

    def add(self, client: bytes, message: Add) -> Followed:
        name, tree = (client, message.request), self._unused.pop()
        scope = message.scope
        request = Followed(
            name, tree, message.tokens, scope.digest, scope.cached_tokens
        )
        self._requests[name] = self.by_tree[tree] = request
        self.backlog[tree] = NEVER
        return request

    def remove(self, name: Name) -> None:
        request = self._requests.pop(name)
        self._shed(request)
        self.backlog[request.tree] = 0
        del self.by_tree[request.tree]
        self._unused.append(request.tree)

    def forget_kv(self) -> None:
        """Every block is out of date. `make_room` takes the requests up again."""
        for request in self:
            self._shed(request)
        self.pool = BlockPool(self.pool.capacity + 1)

    def accept(self, paths: dict[int, list[int]]) -> tuple[np.ndarray, np.ndarray]:
        """These trees' texts have grown, at first by these read nodes. Gives the nodes
        whose KV is kept, and their slots."""
        for request in map(self.by_tree.__getitem__, paths):
            if request.admitted and len(request.tokens) > self._max_len:
                self._shed(request)
            while request.admitted and self._lacks(request) > self.pool.free:
                self._shed(self._first_to_shed())
            if request.admitted:
                self._grow(request)
        kept = []
        for tree, path in paths.items():
            if self.by_tree[tree].admitted:
                kept += [(tree, *one) for one in enumerate(path, self.cached[tree])]
                self.advance(tree, len(path))
        trees, positions, nodes = np.array(kept, np.int64).reshape(-1, 3).T
        return nodes, self.table.slots(trees, positions)

    def make_room(self) -> np.ndarray:
        """Take up the requests that fit. Gives their trees."""
        waiting, trees = [one for one in self if not one.admitted], list[int]()
        for request in waiting:
            admitted = len(self._requests) - len(waiting) + len(trees)
            if len(request.tokens) <= self._max_len and self._fits(request, admitted):
                request.admitted = True
                trees.append(request.tree)
                self._share_prefix(request)
                self._grow(request)
        return np.array(trees, np.int64)

    def advance(self, tree: int, count: int) -> None:
        """More tokens have their KV. Offer the blocks that they complete for reuse."""
        self.cached[tree] += count
        self.backlog[tree] -= count
        request = self.by_tree[tree]
        for index in range(len(request.hashes), self.cached[tree] // BLOCK_SIZE):
            request.hashes.append(self._next_hash(request))
            self.pool.offer(request.blocks[index], request.hashes[-1])

    def readers(self, trees: np.ndarray) -> np.ndarray:
        """These trees, oldest first, but for those that can take their next block from
        an older one once that has read it."""
        wanted, readers, blocks = set(trees.tolist()), [], set()
        for request in (one for one in self if one.tree in wanted):
            digest = self._next_hash(request)
            if not (digest in blocks and self._may_share_a_block(request)):
                readers.append(request.tree)
            blocks.add(digest)
        return np.array(readers, np.int64)

    def share_prefixes(self) -> None:
        """Requests that are behind take the blocks that others have read since."""
        for tree in self.long_backlogs():
            if (request := self.by_tree[tree]).admitted:
                self._share_prefix(request)
                self._grow(request)

    def long_backlogs(self) -> list[int]:
        return (self.backlog > SHORT_BACKLOG).nonzero()[0].tolist()

    def _lacks(self, request: Followed) -> int:
        return -(-(len(request.tokens) - 1) // BLOCK_SIZE) - len(request.blocks)

    def _grow(self, request: Followed) -> None:
        tree = request.tree
        self._append(request, self.pool.take(self._lacks(request)))
        self.backlog[tree] = len(request.tokens) - 1 - self.cached[tree]

    def _append(self, request: Followed, blocks: list[int]) -> None:
        if blocks:
            self.table.put(request.tree, len(request.blocks), blocks)
            request.blocks += blocks

    def _fits(self, request: Followed, admitted: int) -> bool:
        """Each keeps room to grow by a block, so that it is not shed again at once."""
        return self._lacks(request) + admitted < self.pool.free

    def _first_to_shed(self) -> Followed:
        return next(one for one in reversed(self._requests.values()) if one.admitted)

    def _shed(self, request: Followed) -> None:
        self.pool.release(reversed(request.blocks))  # A prefix outlives its tail.
        request.blocks, request.hashes, request.admitted = [], [], False
        request.reusable = max(request.reusable, int(self.cached[request.tree]))
        self.cached[request.tree], self.backlog[request.tree] = 0, NEVER
        self._on_shed(request.tree)

    def _share_prefix(self, request: Followed) -> None:
        while self._may_share_a_block(request):
            digest, index = self._next_hash(request), len(request.hashes)
            if (block := self.pool.share(digest)) is None:
                return
            if index < len(request.blocks):  # It has a block there, which is not full.
                self.pool.release([request.blocks[index]])
                self.table.put(request.tree, index, [block])
                request.blocks[index] = block
            else:
                self._append(request, [block])
            request.hashes.append(digest)
            self.cached[request.tree] = len(request.hashes) * BLOCK_SIZE

    def _may_share_a_block(self, request: Followed) -> bool:
        end = (len(request.hashes) + 1) * BLOCK_SIZE
        return end <= min(len(request.tokens) - 1, request.reusable)

    def _next_hash(self, request: Followed) -> bytes:
        start = len(request.hashes) * BLOCK_SIZE
        parent = request.hashes[-1] if request.hashes else request.scope
        return chain_hash(parent, request.tokens[start : start + BLOCK_SIZE])
