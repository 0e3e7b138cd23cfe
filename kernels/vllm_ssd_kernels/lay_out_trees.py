"""From the drafts' shapes to what the target's attention and its verifier read."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from vllm_ssd_kernels.tree_attention import GROUP_ROWS

# A shape's columns. From `PATH` on come the rows from the root to the node, then 0.
PARENT, DEPTH, PATH = range(3)


class Batch(NamedTuple):
    """A request's verified rows are its last token and its draft. They end its run of
    the batch's tokens."""

    shapes: Tensor  # [any, K + 1, PATH + K + 1] uint8
    owners: Tensor  # [requests] int64, each one's index in `shapes`
    row_starts: Tensor  # [requests + 1] int32, among the verified rows
    token_starts: Tensor  # [requests + 1] int32, in the batch
    positions: Tensor  # [tokens] int64; a node's is changed to that of its depth
    kv_slots: Tensor  # [KV groups, tokens] int64, and -1 for padding


class Sizes(NamedTuple):
    requests: int  # With any that pad a CUDA graph.
    most_rows: int  # Of one request.
    is_uniform: bool  # Every request has that many tokens, whatever the starts say.

    @property
    def groups_each(self) -> int:
        return -(-self.most_rows // GROUP_ROWS)


class Tables(NamedTuple):
    """All are int64, contiguous, and may be longer than a step needs."""

    rows: Tensor  # [6, rows], the fields of `Rows`
    groups: Tensor  # [2, groups + 1]: each group's first row, and its request
    own_slots: Tensor  # [KV groups, rows, K + 1], those of a row's path
    kv_slots: Tensor  # [KV groups, rows]


class Rows(NamedTuple):
    """Each is [verified rows]."""

    tokens: Tensor  # Each row's index in the batch.
    shared_len: Tensor
    own_len: Tensor
    chain_positions: Tensor  # As the batch had them.
    positions: Tensor
    parents: Tensor  # Counted within the request.


def lay_out_trees(batch: Batch, sizes: Sizes, tables: Tables) -> None:
    if batch.positions.is_cuda:
        from vllm_ssd_kernels.lay_out_trees_triton import lay_out_trees_triton

        lay_out_trees_triton(batch, sizes, tables)
    else:
        lay_out_trees_numpy(batch, sizes, tables)


def lay_out_trees_numpy(batch: Batch, sizes: Sizes, tables: Tables) -> None:
    shapes, owners, starts, ends, positions, slots = (one.numpy() for one in batch)
    rows, groups, own_slots, kv_slots = (one.numpy() for one in tables)
    if sizes.is_uniform:
        starts = ends = np.arange(sizes.requests + 1) * sizes.most_rows
    counts, total = starts[1:] - starts[:-1], starts[-1]
    requests = np.arange(sizes.requests).repeat(counts)
    indices = np.arange(total) - starts[requests]
    roots = (ends[1 : len(starts)] - counts)[requests]
    shape = shapes[owners.take(requests, mode="clip"), indices]
    tokens, depths = roots + indices, shape[:, DEPTH]
    shared = positions[roots] * (requests < len(owners))
    found = tokens, shared, depths + 1, positions[tokens], shared + depths
    rows[:, :total] = *found, shape[:, PARENT]
    positions[tokens] = found[-1]

    slots = np.maximum(slots, 0)  # Padding goes to the null block.
    own_slots[:, :total] = slots.take(roots[:, None] + shape[:, PATH:], axis=1)
    kv_slots[:, :total] = slots.take(tokens, axis=1)
    count = sizes.requests * sizes.groups_each
    requests, nth = np.divmod(np.arange(count), sizes.groups_each)
    offsets = np.minimum(nth * GROUP_ROWS, counts[requests])
    groups[:, :count] = starts[requests] + offsets, requests
    groups[0, count] = total
