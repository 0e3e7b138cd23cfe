"""Attention for the nodes of token trees, which read their request's context once."""

import ctypes
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_ssd_kernels import native
from vllm_ssd_kernels.paged import (
    additive_mask,
    attend_in_pytorch,
    read_slots,
    slots_of,
    suits_native,
)
from vllm_ssd_kernels.scoring import Scoring

GROUP_ROWS = 16
_KERNEL = ("tree_attention", 10, 9)


class TreeLayout(NamedTuple):
    """Where the rows of a pass find their keys. All but the table are int64.

    A row sees the first `shared_len` positions of its request, and then the first
    `own_len` of its own slots, which are its ancestors' and last its own. A group is
    up to `GROUP_ROWS` adjacent rows of one request, and may be empty.
    """

    group_starts: Tensor  # [groups + 1]
    group_owners: Tensor  # [groups], each a row of the block table
    block_table: Tensor  # [requests, blocks] int32
    shared_len: Tensor  # [rows]
    own_len: Tensor  # [rows]
    own_slots: Tensor  # [rows, depth]


def has_kernel(device_type: str, dtype: torch.dtype, head_size: int) -> bool:
    """On a GPU, a block of larger keys would not fit every card's shared memory."""
    fits = head_size in (32, 64, 128, 256, 512) and head_size * dtype.itemsize <= 1024
    return device_type == "cpu" or fits


def tree_attention(
    query: Tensor,  # [rows, heads, head_size]
    cache: Tensor,  # [blocks, kv_heads, block_size, 2 * head_size]
    layout: TreeLayout,
    scoring: Scoring,
    output: Tensor,  # [rows, heads, head_size]
) -> None:
    if query.is_cuda:
        from vllm_ssd_kernels.tree_attention_triton import tree_attention_triton

        tree_attention_triton(query, cache, layout, scoring, output)
    elif suits_native(query, cache, scoring, output) and (
        kernel := native.load(*_KERNEL)
    ):
        _, kv_heads, page, _ = cache.shape
        kernel(
            *map(Tensor.data_ptr, (query, cache, *layout)),
            ctypes.byref(ctypes.c_float(scoring.scale)),
            output.data_ptr(),
            *(query.stride(0), layout.block_table.stride(0)),
            *(layout.own_slots.stride(0), len(layout.group_owners), page),
            *(scoring.window or 2**30, query.shape[1], kv_heads, query.shape[2]),
        )
    else:
        tree_attention_torch(query, cache, layout, scoring, output)


def tree_attention_torch(
    query: Tensor,
    cache: Tensor,
    layout: TreeLayout,
    scoring: Scoring,
    output: Tensor,
) -> None:
    bounds = pairwise(layout.group_starts.tolist())
    for (start, end), owner in zip(bounds, layout.group_owners.tolist(), strict=True):
        if start == end:
            continue
        shared_len, own_len = (one[start:end, None] for one in layout[3:5])
        context = int(shared_len.max())
        positions = torch.arange(context, device=query.device)
        depths = torch.arange(layout.own_slots.shape[1], device=query.device)
        shared, own = positions < shared_len, depths < own_len
        if window := scoring.window:
            shared &= positions >= shared_len + own_len - window
            own &= depths >= own_len - window
        rows = own.nonzero()[:, 0]
        is_own = torch.arange(end - start, device=query.device)[:, None] == rows
        slots = slots_of(layout.block_table[owner], cache.shape[2], 0, context)
        keys = read_slots(cache, torch.cat((slots, layout.own_slots[start:end][own])))
        mask = additive_mask(torch.cat((shared, is_own), dim=1))
        output[start:end] = attend_in_pytorch(query[start:end], keys, mask, scoring)
