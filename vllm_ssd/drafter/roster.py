"""The requests that the drafter follows, and who holds which KV blocks.

A request's blocks hold the text before its tree's root. When blocks run short, the
newest requests are shed, and each is taken up again once there is room.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from vllm_ssd.drafter.blocks import BlockPool, BlockTable, chain_hash
from vllm_ssd.drafter.sizes import BLOCK_SIZE
from vllm_ssd.link.messages import NEVER, SHORT_BACKLOG, Add

Name = tuple[bytes, int]  # A client, and its number for the request.


@dataclass(eq=False)
class Request:
    name: Name
    tree: int
    tokens: list[int]
    scope: bytes
    cap: int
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
        reuse_prefixes: bool,
        on_shed: Callable[[int], None],
    ) -> None:
        self.pool, self.table, trees = BlockPool(num_blocks), table, len(table.blocks)
        self._max_len, self._reuse, self._on_shed = max_len, reuse_prefixes, on_shed
        self._requests: dict[Name, Request] = {}  # Oldest first.
        self.by_tree: dict[int, Request] = {}
        self._unused = list(range(trees))[::-1]
        self.cached = np.zeros(trees, dtype=np.int64)  # Tokens whose KV is in blocks.
        self.backlog = np.zeros(trees, dtype=np.int64)  # The rest before the root.

    def __iter__(self) -> Iterator[Request]:
        return iter(self._requests.values())

    def __getitem__(self, name: Name) -> Request:
        return self._requests[name]

    def add(self, client: bytes, message: Add) -> Request:
        name, tree = (client, message.request), self._unused.pop()
        request = Request(name, tree, message.tokens, message.scope, message.cap)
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

    def make_room(self) -> None:
        """Give every request that fits the blocks for the text before its root."""
        admitted = [request for request in self if request.admitted]
        waiting = [request for request in self if not request.admitted]
        for request in admitted:
            if len(request.tokens) > self._max_len:
                self._shed(request)
            while request.admitted and self._lacks(request) > self.pool.free:
                self._shed(next(one for one in reversed(admitted) if one.admitted))
            if request.admitted:
                self._grow(request)
        for request in waiting:
            # Each gets room to grow by a block, so that it is not shed again at once.
            needed = self._lacks(request) + len(admitted)
            if len(request.tokens) <= self._max_len and needed < self.pool.free:
                request.admitted = True
                admitted.append(request)
                self._share_prefix(request)
                self._grow(request)

    def advance(self, tree: int, count: int) -> None:
        """More tokens have their KV. Offer the blocks that they complete for reuse."""
        self.cached[tree] += count
        self.backlog[tree] -= count
        request = self.by_tree[tree]
        full = self.cached[tree] // BLOCK_SIZE if self._reuse else 0
        for index in range(len(request.hashes), full):
            request.hashes.append(self._next_hash(request))
            self.pool.offer(request.blocks[index], request.hashes[-1])

    def long_backlogs(self) -> list[int]:
        return (self.backlog > SHORT_BACKLOG).nonzero()[0].tolist()

    def _lacks(self, request: Request) -> int:
        return -(-(len(request.tokens) - 1) // BLOCK_SIZE) - len(request.blocks)

    def _grow(self, request: Request) -> None:
        tree = request.tree
        self._append(request, self.pool.take(self._lacks(request)))
        self.backlog[tree] = len(request.tokens) - 1 - self.cached[tree]

    def _append(self, request: Request, blocks: list[int]) -> None:
        if blocks:
            self.table.put(request.tree, len(request.blocks), blocks)
            request.blocks += blocks

    def _shed(self, request: Request) -> None:
        self.pool.release(reversed(request.blocks))  # A prefix outlives its tail.
        request.blocks, request.hashes, request.admitted = [], [], False
        self.cached[request.tree], self.backlog[request.tree] = 0, NEVER
        self._on_shed(request.tree)

    def _share_prefix(self, request: Request) -> None:
        for _ in range((len(request.tokens) - 1) // BLOCK_SIZE):
            digest = self._next_hash(request)
            if (block := self.pool.share(digest)) is None:
                return
            self._append(request, [block])
            request.hashes.append(digest)
            self.cached[request.tree] += BLOCK_SIZE

    def _next_hash(self, request: Request) -> bytes:
        start = len(request.hashes) * BLOCK_SIZE
        parent = request.hashes[-1] if request.hashes else request.scope
        return chain_hash(parent, request.tokens[start : start + BLOCK_SIZE])
