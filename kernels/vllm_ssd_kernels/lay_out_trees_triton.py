"""`lay_out_trees` in Triton: one program for each request."""

import triton
import triton.language as tl

from vllm_ssd_kernels import lay_out_trees as twin
from vllm_ssd_kernels.lay_out_trees import Batch, Sizes, Tables
from vllm_ssd_kernels.tree_attention import GROUP_ROWS

_PARENT, _DEPTH, _PATH = map(tl.constexpr, (twin.PARENT, twin.DEPTH, twin.PATH))
_GROUP_ROWS = tl.constexpr(GROUP_ROWS)


# These change from step to step, which must not compile the kernel again.
@triton.jit(do_not_specialize=["real", "uniform", "groups_each", "slots_stride"])
def lay_out_trees_kernel(
    shapes: tl.tensor,
    owners: tl.tensor,
    row_starts: tl.tensor,
    token_starts: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    rows_out: tl.tensor,
    groups_out: tl.tensor,
    own_slots_out: tl.tensor,
    slots_out: tl.tensor,
    real: tl.tensor,  # The requests that are not padding.
    uniform: tl.tensor,  # Every request's tokens, or 0 if they differ.
    groups_each: tl.tensor,
    slots_stride: tl.tensor,
    ROWS: tl.constexpr,  # The tables' lengths.
    GROUPS: tl.constexpr,
    KV_GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    request, indices = tl.program_id(0), tl.arange(0, BLOCK)
    first, count, root = request * uniform, uniform, request * uniform
    if uniform == 0:
        first = tl.load(row_starts + request)
        count = tl.load(row_starts + request + 1) - first
        root = tl.load(token_starts + request + 1) - count
    rows, tokens, live = first + indices, root + indices, indices < count
    owner = tl.load(owners + tl.minimum(request, real - 1))
    shape = shapes + (owner * WIDTH + indices) * (_PATH + WIDTH)
    depths = tl.load(shape + _DEPTH, live, 0).to(tl.int64)
    shared = tl.load(positions + root) * (request < real)
    chain_positions = tl.load(positions + tokens, live, 0)
    tl.debug_barrier()  # Every thread has read the positions before any is written.
    tl.store(positions + tokens, shared + depths, live)
    tl.store(rows_out + rows, tokens, live)
    tl.store(rows_out + ROWS + rows, shared, live)
    tl.store(rows_out + 2 * ROWS + rows, depths + 1, live)
    tl.store(rows_out + 3 * ROWS + rows, chain_positions, live)
    tl.store(rows_out + 4 * ROWS + rows, shared + depths, live)
    tl.store(rows_out + 5 * ROWS + rows, tl.load(shape + _PARENT, live, 0), live)

    in_path = live[:, None] & (indices < WIDTH)[None, :]
    paths = tl.load(shape[:, None] + _PATH + indices[None, :], in_path, 0).to(tl.int32)
    for group in range(KV_GROUPS):
        own = slots + group * slots_stride + root
        written = tl.maximum(tl.load(own + indices, live, 0), 0)
        tl.store(slots_out + group * ROWS + rows, written, live)
        seen = tl.maximum(tl.load(own + paths, in_path, 0), 0)
        at = (group * ROWS + rows[:, None]) * WIDTH + indices[None, :]
        tl.store(own_slots_out + at, seen, in_path)

    # The last request also writes where its last group ends.
    is_last = (request == tl.num_programs(0) - 1).to(tl.int32)
    groups = groups_out + request * groups_each + indices
    starts = first + tl.minimum(indices * _GROUP_ROWS, count)
    tl.store(groups, starts, indices < groups_each + is_last)
    tl.store(groups + GROUPS, request, indices < groups_each)


def lay_out_trees_triton(batch: Batch, sizes: Sizes, tables: Tables) -> None:
    kv_groups, rows, width = tables.own_slots.shape
    lay_out_trees_kernel[(sizes.requests,)](
        *(*batch, *tables, len(batch.owners), sizes.most_rows * sizes.is_uniform),
        *(sizes.groups_each, batch.kv_slots.stride(0)),
        ROWS=rows,
        GROUPS=tables.groups.shape[1],
        KV_GROUPS=kv_groups,
        WIDTH=width,
        BLOCK=triton.next_power_of_2(width),
    )
