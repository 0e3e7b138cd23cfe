"""The requests that the drafter follows, and who holds which KV blocks.

When blocks run short, branches go first and the newest requests second. A request
that was shed is taken up again once there is room.
"""

from collections.abc import Iterator
from itertools import takewhile

from msgspec.structs import replace

from vllm_ssd.drafter.blocks import BlockPool, chain_hash
from vllm_ssd.drafter.state import Branch, Request
from vllm_ssd.link.messages import Add, Load, Progress
from vllm_ssd.link.table import Outcome, Table


class Roster:
    def __init__(
        self,
        load: Load,
        table: Table,
        pool: BlockPool,
        block_size: int,
        blocks_a_branch: int,
        max_len: int,
    ) -> None:
        self.pool = pool
        self._table, self._block_size, self._max_len = table, block_size, max_len
        self._draft_len, self._reuse_prefixes = load.draft_len, load.reuse_prefixes
        self._branch_blocks = blocks_a_branch
        self._requests: dict[int, Request] = {}  # By slot, oldest first.

    def __iter__(self) -> Iterator[Request]:
        return (request for request in self._requests.values() if request.admitted)

    def __getitem__(self, slot: int) -> Request:
        return self._requests[slot]

    def add(self, message: Add) -> None:
        self.remove(message.slot)  # Preemption frees a slot without a word.
        self._requests[message.slot] = Request(
            message.slot,
            message.generation,
            message.tokens,
            message.sampling,
            message.scope,
        )

    def remove(self, slot: int) -> None:
        if request := self._requests.pop(slot, None):
            self.shed(request)

    def advance(self, progress: Progress) -> None:
        request, tokens = self._requests[progress.slot], progress.tokens
        if tokens:
            start = len(request.tokens)
            pairs = zip(request.draft or [], tokens[:-1], strict=False)
            kept = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
            request.cached = min(request.cached, start + kept)
            request.outcome = Outcome(
                request.generation, start, len(tokens) - 1, tokens[-1]
            )
            request.tokens += tokens
        if request.sampling.seed != progress.seed:
            request.sampling = replace(request.sampling, seed=progress.seed)
        request.draft = progress.draft
        request.needs_table = progress.draft is not None
        request.cut_short = any(
            b.cut_short and (b.outcome, b.draft) == (request.outcome, request.draft)
            for b in request.branches
        )
        # Only a late hit is still of use.
        self.drop_branches(
            request, keep=None if request.needs_table else request.outcome
        )
        if len(request.tokens) > self._max_len:
            self.shed(request)

    def admit(self) -> None:
        """Give every request that fits room for its context, and for one branch."""
        waiting = []
        for request in self._requests.values():
            if request.admitted:
                self._grow(request)
            elif len(request.tokens) <= self._max_len:
                waiting.append(request)
        for request in waiting:
            # Room to grow by a block each, so that it is not shed again at once.
            if self._context_blocks(request) + self._branch_blocks < self._spare(1):
                request.admitted = True
                self._share_prefix(request)
                self._grow(request)

    def shed(self, request: Request) -> None:
        self.drop_branches(request)
        self.pool.release(reversed(request.blocks))  # A prefix outlives its tail.
        request.blocks, request.hashes, request.cached = [], [], 0
        request.admitted, request.needs_table = False, True
        self.set_followed(request, False)

    def set_followed(self, request: Request, followed: bool) -> None:
        request.followed = followed
        self._table.set_followed(request.slot, request.generation if followed else None)

    def set_cached(self, request: Request, cached: int) -> None:
        """Record a pass, and offer the blocks that it completed for reuse."""
        request.cached = cached
        size, hashes = self._block_size, request.hashes
        final = min(cached, len(request.tokens) - 1) if self._reuse_prefixes else 0
        for index in range(len(hashes), final // size):
            hashes.append(self._next_hash(request))
            self.pool.offer(request.blocks[index], hashes[-1])

    def affordable_branches(self) -> int:
        return self.pool.free // self._branch_blocks

    def open_branch(
        self, request: Request, outcome: Outcome, row: int, predicted: bool
    ) -> Branch | None:
        """None past the draft's context limit, or for a prediction with no room."""
        limit = min(request.draft_len, self._max_len - outcome.start - outcome.accepted)
        if not predicted:
            self._reclaim(self._branch_blocks)
        if limit <= 0 or self.pool.free < self._branch_blocks:
            return None
        blocks = self.pool.take(self._branch_blocks)
        request.branches.append(Branch(request, outcome, row, predicted, limit, blocks))
        return request.branches[-1]

    def drop_branches(self, request: Request, keep: Outcome | None = None) -> None:
        for branch in request.branches:
            if branch.outcome != keep:
                self.pool.release(branch.blocks)
        request.branches = [b for b in request.branches if b.outcome == keep]

    def _context_blocks(self, request: Request) -> int:
        length = min(len(request.tokens) + self._draft_len, self._max_len)
        return -(-length // self._block_size)

    def _spare(self, margin: int = 0) -> int:
        """Blocks left if each request kept its context, a branch and `margin` more."""
        spare = self.pool.free
        for request in self:
            spare += (len(request.branches) - 1) * self._branch_blocks - margin
        return spare

    def _grow(self, request: Request) -> None:
        needed = self._context_blocks(request) - len(request.blocks)
        while needed > 0 and request.admitted and self._spare() < needed:
            self.shed(list(self)[-1])
        if needed > 0 and request.admitted:
            self._reclaim(needed)
            request.blocks += self.pool.take(needed)

    def _reclaim(self, count: int) -> None:
        """Free blocks by ending the unlikeliest branches that nobody waits for."""
        while self.pool.free < count:
            holders = [r for r in self if r.branches and r.draft is not None]
            if not holders:
                return
            widest = max(holders, key=lambda request: len(request.branches))
            self.pool.release(widest.branches.pop().blocks)

    def _share_prefix(self, request: Request) -> None:
        while request.backlog >= self._block_size:
            digest = self._next_hash(request)
            if (block := self.pool.share(digest)) is None:
                return
            request.blocks.append(block)
            request.hashes.append(digest)
            request.cached += self._block_size

    def _next_hash(self, request: Request) -> bytes:
        start = len(request.hashes) * self._block_size
        parent = request.hashes[-1] if request.hashes else request.scope
        return chain_hash(parent, request.tokens[start : start + self._block_size])


def branch_blocks(block_size: int, draft_len: int) -> int:
    """Blocks for K tokens that may start at any offset."""
    return -(-(block_size - 1 + draft_len) // block_size)
