"""Twins for the kernels that count, clear and copy a hybrid model's recurrent states.

With prefix caching, a request's state lives in the block of its last scheduled token.
It is copied when that block changes, and when a step passes a block's end.
"""

import ctypes
from typing import Any

import numpy as np
from torch import Tensor

from vllm_ssd.portable.kernels.registry import RUNNER, Grid, replaces_kernel
from vllm_ssd.portable.kernels.views import array_at, spans

_MAMBA = "vllm.v1.worker.mamba_utils"
_CACHE = (
    "block_table_ptrs_ptr block_table_stride_req state_base_addrs_ptr "
    "state_block_strides_ptr state_elem_sizes_ptr state_inner_sizes_ptr "
    "state_conv_widths_ptr state_group_indices_ptr state_dim_row_count_ptr "
    "state_dim_row_stride_ptr"
)


@replaces_kernel(
    "vllm.v1.worker.utils._zero_kv_blocks_kernel",
    "seg_addrs_ptr seg_block_strides_ptr seg_page_sizes_ptr block_ids_ptr BLOCK_SIZE",
)
def zero_blocks(
    grid: Grid,
    addresses: Tensor,
    strides: Tensor,  # In 4-byte words, as are the sizes.
    sizes: Tensor,
    blocks: Tensor,
    BLOCK_SIZE: int,
) -> None:
    for address, stride, size in _rows(addresses, strides, sizes):
        for block in blocks.tolist():
            ctypes.memset(address + 4 * block * stride, 0, 4 * size)


@replaces_kernel(
    f"{RUNNER}.model_states.mamba_hybrid._scatter_num_accepted_kernel",
    "idx_mapping_ptr num_sampled_ptr num_accepted_ptr",
)
def count_accepted(grid: Grid, slots: Tensor, sampled: Tensor, counts: Tensor) -> None:
    for slot, count in _rows(slots, sampled):
        if slot >= 0:
            counts.numpy()[slot] = max(count, 1)


@replaces_kernel(
    f"{_MAMBA}.preprocess_mamba_align_fused_kernel",
    "idx_mapping_ptr state_idx_ptr num_computed_tokens_ptr query_start_loc_ptr "
    "num_accepted_tokens_ptr src_col_ptr src_off_ptr num_reqs BLOCK_SIZE "
    "MAMBA_BLOCK_SIZE HAS_IDX_MAPPING",
)
def choose_blocks(
    grid: Grid,
    idx_mapping: Tensor,
    columns: Tensor,  # By slot, the column of the block table that holds the state.
    num_computed: Tensor,
    query_start_loc: Tensor,
    accepted: Tensor,
    old_columns: Tensor,
    shifts: Tensor,
    num_reqs: int,
    BLOCK_SIZE: int,
    MAMBA_BLOCK_SIZE: int,
) -> None:
    for slot, start, end in spans(idx_mapping[:num_reqs], query_start_loc):
        old_columns[slot] = old = int(columns[slot])
        shifts[slot] = max(int(accepted[slot]) - 1, 0)
        last = int(num_computed[slot]) + end - start - 1
        columns[slot] = new = last // MAMBA_BLOCK_SIZE
        if 0 <= old != new:
            accepted[slot] = 1


@replaces_kernel(
    f"{_MAMBA}.precopy_mamba_align_fused_kernel",
    f"mamba_state_idx_ptr src_col_ptr token_bias_ptr {_CACHE} idx_mapping_ptr num_reqs "
    "COPY_BLOCK_SIZE CONV_STATE_DIM_FIRST HAS_IDX_MAPPING ZERO_TEMPORAL_TOKEN_BIAS "
    "TEMPORAL_TILES",
)
def move_to_new_blocks(
    grid: Grid, columns: Tensor, old: Tensor, shifts: Tensor, *args: Any, **unused: Any
) -> None:
    *cache, idx_mapping, num_reqs = args
    for slot in idx_mapping[:num_reqs].tolist():
        if slot >= 0 and 0 <= old[slot] != columns[slot]:
            _copy(slot, int(old[slot]), int(columns[slot]), int(shifts[slot]), *cache)


@replaces_kernel(
    f"{_MAMBA}.postprocess_mamba_fused_kernel",
    "num_accepted_tokens_ptr mamba_state_idx_ptr num_scheduled_tokens_ptr "
    f"num_computed_tokens_ptr num_draft_tokens_ptr {_CACHE} "
    "num_accepted_tokens_out_ptr idx_mapping_ptr num_reqs block_size COPY_BLOCK_SIZE "
    "CONV_STATE_DIM_FIRST HAS_IDX_MAPPING PRECOMPUTED_NEW_COMPUTED "
    "SKIP_TEMPORAL_STATE_COPY TEMPORAL_TILES",
)
def save_at_block_ends(
    grid: Grid,
    accepted: Tensor,
    columns: Tensor,
    num_scheduled: None,
    num_computed: Tensor,  # With this step's tokens.
    num_draft: None,
    *args: Any,
    block_size: int,
    **unused: Any,
) -> None:
    *cache, new_accepted, idx_mapping, num_reqs = args
    for slot in idx_mapping[:num_reqs].tolist():
        full, beyond = divmod(int(num_computed[slot]), block_size)
        if slot >= 0 and (row := int(accepted[slot]) - 1 - beyond) >= 0:
            _copy(slot, int(columns[slot]), full - 1, row, *cache)
            if columns[slot] == full - 1:
                new_accepted[slot] = 1


def _copy(
    slot: int, old: int, new: int, row: int, tables: Tensor, width: int, *states: Tensor
) -> None:
    """From a request's state after this row of a step, to another of its blocks."""
    for address, stride, item, size, columns, group, channels, _ in _rows(*states):
        table = array_at(int(tables[group]), np.int32, slot + 1, width)[slot].tolist()
        # A convolution's inputs share one block, and other states have one for a row.
        source = address + stride * table[old + row * (columns == 0)]
        shape = max(channels, 1), max(columns, 1), size * item
        kept = array_at(source, np.uint8, *shape)[:, row * (columns > 0) :]
        destination = array_at(address + stride * table[new], np.uint8, *shape)
        destination[:, : kept.shape[1]] = kept


def _rows(*columns: Tensor) -> Any:
    return zip(*(column.tolist() for column in columns), strict=False)
