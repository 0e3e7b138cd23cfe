"""Accounting for the drafter's KV pool, with reuse of common prefixes."""

import hashlib
from array import array
from collections.abc import Iterable, Sequence

import numpy as np

from vllm_ssd.drafter.sizes import BLOCK_SIZE


def chain_hash(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full block by all the tokens up to its end."""
    return hashlib.blake2b(parent + array("q", tokens).tobytes()).digest()


class BlockPool:
    """Block 0 is vLLM's null block and is never handed out."""

    def __init__(self, num_blocks: int) -> None:
        self.capacity = num_blocks - 1
        self._users = [0] * num_blocks
        self._blank = list(range(num_blocks - 1, 0, -1))
        self._idle: dict[int, None] = {}  # Unused but reusable, oldest first.
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def usage(self) -> float:
        return 1 - self.free / self.capacity

    def take(self, count: int) -> list[int]:
        """The caller has checked `free`."""
        blocks = [
            self._blank.pop() if self._blank else self._evict() for _ in range(count)
        ]
        for block in blocks:
            self._users[block] = 1
        return blocks

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._users[block] -= 1
            if self._users[block] == 0:
                if block in self._hash_of:
                    self._idle[block] = None
                else:
                    self._blank.append(block)

    def offer(self, block: int, digest: bytes) -> None:
        """Let others share a full block, which its user will not write again."""
        if digest not in self._by_hash:
            self._by_hash[digest], self._hash_of[block] = block, digest

    def share(self, digest: bytes) -> int | None:
        block = self._by_hash.get(digest)
        if block is not None:
            self._idle.pop(block, None)
            self._users[block] += 1
        return block

    def _evict(self) -> int:
        block = next(iter(self._idle))
        del self._idle[block], self._by_hash[self._hash_of.pop(block)]
        return block


class BlockTable:
    """Each tree's blocks, and which rows have changed since a device last got them."""

    def __init__(self, trees: int, max_len: int) -> None:
        # Triton compiles a kernel again for a stride that is not a multiple of 16.
        columns = -(-max_len // (16 * BLOCK_SIZE)) * 16
        self.blocks = np.zeros((trees, columns), dtype=np.int32)
        self._changed: set[int] = set()

    def put(self, tree: int, start: int, blocks: list[int]) -> None:
        self.blocks[tree, start : start + len(blocks)] = blocks
        self._changed.add(tree)

    def take_changed(self) -> set[int]:
        changed, self._changed = self._changed, set()
        return changed

    def slots(self, trees: np.ndarray, positions: np.ndarray) -> np.ndarray:
        blocks = self.blocks[trees, positions // BLOCK_SIZE].astype(np.int64)
        return blocks * BLOCK_SIZE + positions % BLOCK_SIZE
