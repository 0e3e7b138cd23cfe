"""The requests that the drafter follows, and who holds which KV blocks.

A request's blocks hold the text before its tree's root. When blocks run short, the
client that holds most has its newest requests shed, and each is taken up again once
there is room.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from vllm_ssd.drafter.kv.blocks import BlockPool, BlockTable, chain_hash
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
        self._requests: dict[Name, Request] = {}  # Oldest first.
        self.by_tree: dict[int, Request] = {}
        self._held = Counter[bytes]()  # Blocks, by client.
        self._unused = list(range(trees))[::-1]
        self.cached = np.zeros(trees, dtype=np.int64)  # Tokens whose KV is in blocks.
        self.backlog = np.zeros(trees, dtype=np.int64)  # The rest before the root.

    def __iter__(self) -> Iterator[Request]:
        return iter(self._requests.values())

    def __getitem__(self, name: Name) -> Request:
        return self._requests[name]

    def add(self, client: bytes, message: Add) -> Request:
        name, tree = (client, message.request), self._unused.pop()
        scope = message.scope
        request = Request(
            name, tree, message.tokens, scope.digest, message.cap, scope.cached_tokens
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

    def grow(self, trees: Iterable[int]) -> None:
        """Give these trees' requests the blocks for their longer texts."""
        for request in map(self.by_tree.__getitem__, trees):
            if request.admitted and len(request.tokens) > self._max_len:
                self._shed(request)
            while request.admitted and self._lacks(request) > self.pool.free:
                self._shed_from(self._richest())
            if request.admitted:
                self._grow(request)

    def make_room(self) -> set[bytes]:
        """Take up the requests that fit. Gives the clients that it did so for."""
        waiting, served = [one for one in self if not one.admitted], set()
        admitted = len(self._requests) - len(waiting)
        clients = len({name for name, _ in self._requests}) if waiting else 1
        share = self.pool.capacity // clients
        for request in (one for one in waiting if len(one.tokens) <= self._max_len):
            lacks, client = self._lacks(request), request.name[0]
            # Each gets room to grow by a block, so that it is not shed again at once.
            needed = lacks + admitted
            if clients > 1 and self._held[client] + lacks < share:
                # A client within its share takes blocks from those past theirs.
                needed = lacks
                while needed >= self.pool.free and self._held[self._richest()] > share:
                    self._shed_from(self._richest())
                    admitted -= 1
            if needed < self.pool.free:
                request.admitted, admitted = True, admitted + 1
                served.add(client)
                self._share_prefix(request)
                self._grow(request)
        return served

    def advance(self, tree: int, count: int) -> None:
        """More tokens have their KV. Offer the blocks that they complete for reuse."""
        self.cached[tree] += count
        self.backlog[tree] -= count
        request = self.by_tree[tree]
        for index in range(len(request.hashes), self.cached[tree] // BLOCK_SIZE):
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
            self._held[request.name[0]] += len(blocks)

    def _richest(self) -> bytes:
        names = (request.name[0] for request in self if request.admitted)
        return max(names, key=self._held.__getitem__)

    def _shed_from(self, client: bytes) -> None:
        newest_first = reversed(self._requests.values())
        self._shed(next(r for r in newest_first if r.admitted and r.name[0] == client))

    def _shed(self, request: Request) -> None:
        self.pool.release(reversed(request.blocks))  # A prefix outlives its tail.
        self._held -= Counter({request.name[0]: len(request.blocks)})
        request.blocks, request.hashes, request.admitted = [], [], False
        request.reusable = max(request.reusable, int(self.cached[request.tree]))
        self.cached[request.tree], self.backlog[request.tree] = 0, NEVER
        self._on_shed(request.tree)

    def _share_prefix(self, request: Request) -> None:
        for _ in range(min(len(request.tokens) - 1, request.reusable) // BLOCK_SIZE):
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
