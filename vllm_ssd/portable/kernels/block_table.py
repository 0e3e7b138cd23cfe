"""Twins for staged writes and block tables, which vLLM passes by address."""

import numpy as np
from torch import Tensor

from vllm_ssd.portable.kernels.registry import RUNNER, Grid, replaces_kernel
from vllm_ssd.portable.kernels.views import array_at


@replaces_kernel(
    f"{RUNNER}.buffer_utils._apply_write_kernel",
    "output_ptr output_stride write_indices_ptr write_starts_ptr write_contents_ptr "
    "write_cu_lens_ptr write_group_ids_ptr BLOCK_SIZE MULTI_GROUP",
)
def apply_write(
    grid: Grid,  # (num_writes, _)
    output: Tensor,  # The table, or with MULTI_GROUP [num_groups] addresses
    output_stride: Tensor | int,  # Its row stride, or [num_groups] of them
    rows: Tensor,  # [num_writes]
    columns: Tensor,  # [num_writes]
    contents: Tensor,  # Every write's values, end to end
    content_ends: Tensor,  # [num_writes]
    group_ids: Tensor | None,  # [num_writes]
    BLOCK_SIZE: int,
    MULTI_GROUP: bool,
) -> None:
    row_ids, values = rows.tolist(), contents.numpy()
    if isinstance(output_stride, int):
        tables = [output.numpy().reshape(len(output), output_stride)]
    else:
        layouts = zip(output.tolist(), output_stride.tolist(), strict=True)
        tables = [
            array_at(at, np.int32, max(row_ids) + 1, stride) for at, stride in layouts
        ]
    groups = [0] * grid[0] if group_ids is None else group_ids.tolist()
    start = 0
    for group, row, column, end in zip(
        groups, row_ids, columns.tolist(), content_ends.tolist(), strict=True
    ):
        tables[group][row, column : column + end - start] = values[start:end]
        start = end


@replaces_kernel(
    f"{RUNNER}.block_table._gather_block_tables_kernel",
    "batch_idx_to_req_idx src_block_table_ptrs dst_block_table_ptrs "
    "block_table_strides num_blocks_ptr num_blocks_stride num_reqs "
    "num_computed_tokens_ptr sliding_window_reach_ptr block_sizes_ptr "
    "MASK_SLIDING_WINDOW BLOCK_SIZE",
)
def gather_block_tables(
    grid: Grid,  # (num_groups, num_rows), where rows past num_reqs are padding
    idx_mapping: Tensor,  # [num_reqs]
    source_addresses: Tensor,  # [num_groups]
    target_addresses: Tensor,  # [num_groups]
    strides: Tensor,  # [num_groups]
    num_blocks: Tensor,  # [num_groups, max_num_reqs]
    num_blocks_stride: int,
    num_reqs: int,
    num_computed_tokens: Tensor,  # [max_num_reqs]
    window_reach: Tensor,  # [num_groups], 0 without a sliding window
    block_sizes: Tensor,  # [num_groups]
    MASK_SLIDING_WINDOW: bool,
    BLOCK_SIZE: int,
) -> None:
    slots, counts = idx_mapping.tolist(), num_blocks.numpy()
    sources, targets = source_addresses.tolist(), target_addresses.tolist()
    for group, stride in enumerate(strides.tolist()):
        source = array_at(sources[group], np.int32, counts.shape[1], stride)
        target = array_at(targets[group], np.int32, grid[1], stride)
        target[num_reqs:] = 0
        for row, slot in enumerate(slots):
            count = counts[group, slot]
            target[row, :count] = source[slot, :count]
        if MASK_SLIDING_WINDOW and (reach := int(window_reach[group])) > 0:
            window_starts = (num_computed_tokens.numpy()[slots] - reach).clip(min=0)
            num_expired = window_starts // int(block_sizes[group])
            for row, count in enumerate(np.minimum(num_expired, counts[group, slots])):
                target[row, :count] = 0


@replaces_kernel(
    f"{RUNNER}.block_table._compute_slot_mappings_kernel",
    "max_num_tokens idx_mapping query_start_loc pos block_table_ptrs "
    "block_table_strides block_sizes slot_mapping_enabled dcp_sharded "
    "slot_mappings_ptr slot_mappings_stride cp_rank CP_SIZE CP_INTERLEAVE PAD_ID "
    "TRITON_BLOCK_SIZE",
)
def compute_slot_mappings(
    grid: Grid,  # (num_groups, num_reqs + 1)
    max_num_tokens: int,
    idx_mapping: Tensor,  # [num_reqs], -1 for padding
    query_start_loc: Tensor,  # [num_reqs + 1]
    positions: Tensor,  # [num_tokens]
    addresses: Tensor,  # [num_groups]
    strides: Tensor,  # [num_groups]
    block_sizes: Tensor,  # [num_groups]
    enabled: Tensor,  # [num_groups]
    sharded: Tensor,  # [num_groups]
    slot_mappings: Tensor,  # [num_groups, max_num_tokens]
    slot_mappings_stride: int,
    cp_rank: int,
    CP_SIZE: int,
    CP_INTERLEAVE: int,
    PAD_ID: int,
    TRITON_BLOCK_SIZE: int,
) -> None:
    if CP_SIZE != 1:
        raise NotImplementedError(
            "The portable platform needs decode_context_parallel_size=1."
        )
    bounds = query_start_loc.numpy()[: grid[1]]
    start, end = bounds[0], bounds[-1]
    slots = idx_mapping.numpy().repeat(bounds[1:] - bounds[:-1])
    num_rows = int(slots.max(initial=0)) + 1
    pos, out = positions.numpy()[start:end], slot_mappings.numpy()
    out[:, start:] = PAD_ID
    for group, is_enabled in enumerate(enabled.tolist()):
        if not is_enabled:
            continue
        stride, block_size = strides.tolist()[group], block_sizes.tolist()[group]
        table = array_at(addresses.tolist()[group], np.int32, num_rows, stride)
        columns, offsets = np.divmod(pos, block_size)
        # Clipping keeps the reads of padding rows inside the table.
        blocks = table.take(slots * stride + columns, mode="clip")
        np.copyto(
            out[group, start:end], blocks * block_size + offsets, where=slots >= 0
        )
