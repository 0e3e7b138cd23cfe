"""Twins for vLLM's heads: those that draft token by token, and DFlash's blocks."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_ssd.portable.kernels.registry import (
    RUNNER,
    Grid,
    original,
    replaces_kernel,
    replaces_launcher,
)
from vllm_ssd.portable.kernels.views import spans

_STEPWISE = f"{RUNNER}.spec_decode.target_dependent_ar.speculator"
_DFLASH = f"{RUNNER}.spec_decode.dflash.speculator"
_NO_SLOT = -1


@replaces_launcher(_STEPWISE)
def prepare_prefill_inputs(
    last_token_indices: Tensor,
    current_draft_step: Tensor,
    input_buffers: Any,  # The head's InputBuffers
    input_batch: Any,  # The target's InputBatch
    num_sampled: Tensor,
    num_rejected: Tensor,
    last_sampled: Tensor,
    next_prefill_tokens: Tensor,
    max_num_reqs: int,
) -> Tensor:
    """Each kept row gets the token that came after the target's own."""
    size = input_batch.num_reqs
    inputs, positions = input_batch.input_ids.numpy(), input_batch.positions.numpy()
    new_inputs, new_positions = (
        input_buffers.input_ids.numpy(),
        input_buffers.positions.numpy(),
    )
    following = _following(input_batch, num_sampled, last_sampled, next_prefill_tokens)
    lasts, rejected = last_token_indices.numpy(), num_rejected.tolist()
    requests = spans(input_batch.idx_mapping[:size], input_batch.query_start_loc)
    for row, (_, start, end) in enumerate(requests):
        lasts[row] = last = end - rejected[row] - 1
        new_inputs[start:last] = inputs[start + 1 : last + 1]
        new_inputs[last] = following[row]
        new_positions[start : last + 1] = positions[start : last + 1]

    bounds, lengths = (
        input_buffers.query_start_loc.numpy(),
        input_buffers.seq_lens.numpy(),
    )
    bounds[: size + 1] = input_batch.query_start_loc.numpy()[: size + 1]
    lengths[:size] = input_batch.seq_lens.numpy()[:size]
    bounds[size : max_num_reqs + 1] = bounds[size]
    lengths[size:max_num_reqs] = lasts[size:max_num_reqs] = 0
    current_draft_step.zero_()
    return last_token_indices


@replaces_kernel(
    f"{_STEPWISE}._prepare_decode_inputs_kernel",
    "draft_tokens_ptr draft_tokens_stride target_seq_lens_ptr num_rejected_ptr "
    "input_ids_ptr positions_ptr sample_src_positions_ptr query_start_loc_ptr "
    "seq_lens_ptr max_model_len max_num_reqs BLOCK_SIZE ADVANCE_DRAFT_POSITIONS",
)
def prepare_decode_inputs(
    grid: Grid,
    draft_tokens: Tensor,  # [num_reqs]
    draft_tokens_stride: int,
    target_seq_lens: Tensor,
    num_rejected: Tensor,
    input_ids: Tensor,
    positions: Tensor,
    sample_src_positions: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    max_model_len: int,
    max_num_reqs: int,
    ADVANCE_DRAFT_POSITIONS: bool,
    **launch_options: int,
) -> None:
    """From the first pass's rows to one row for each request."""
    size, lengths = grid[0] - 1, seq_lens.numpy()
    input_ids.numpy()[:size] = draft_tokens.numpy()[:size]
    sample_src_positions.numpy()[:size] += 1
    lengths[:size] = target_seq_lens.numpy()[:size] - num_rejected.numpy()[:size]
    lengths[size:max_num_reqs] = 0
    query_start_loc.numpy()[: max_num_reqs + 1] = np.arange(max_num_reqs + 1).clip(
        max=size
    )
    if ADVANCE_DRAFT_POSITIONS:
        _advance(positions, seq_lens, size, max_model_len)


@replaces_launcher(_STEPWISE)
def update_draft_inputs(
    draft_tokens: Tensor,
    current_draft_step: Tensor,
    hidden_states: Tensor,
    output_draft_tokens: Tensor,
    next_input_hidden_states: Tensor,
    input_buffers: Any,
    sample_src_positions: Tensor,
    num_reqs: int,
    max_model_len: Tensor,
    num_speculative_steps: int,
    advance_draft_positions: bool = True,
) -> None:
    """Keeps a pass's tokens, and feeds them to the next pass if there is one."""
    step, tokens = int(current_draft_step), draft_tokens.numpy()[:num_reqs]
    output_draft_tokens.numpy()[:num_reqs, step] = tokens
    if step + 1 >= num_speculative_steps:
        return
    input_buffers.input_ids.numpy()[:num_reqs] = tokens
    sample_src_positions.numpy()[:num_reqs] += 1
    next_input_hidden_states[:num_reqs] = hidden_states[:num_reqs]
    if advance_draft_positions:
        buffers = input_buffers.positions, input_buffers.seq_lens
        _advance(*buffers, num_reqs, int(max_model_len))


@replaces_launcher(_DFLASH)
def prepare_dflash_inputs(
    input_buffers: Any,
    query_slot_mapping: Tensor,
    context_positions: Tensor,
    context_slot_mapping: Tensor,
    sample_indices: Tensor,
    sample_pos: Tensor,
    sample_idx_mapping: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    input_batch: Any,
    num_sampled: Tensor,
    num_rejected: Tensor,
    last_sampled: Tensor,
    next_prefill_tokens: Tensor,
    input_temperature: Tensor,
    input_seeds: Tensor,
    block_table: Tensor,
    block_size: int,
    block_stride: int,
    cp_rank: int,
    cp_size: int,
    cp_interleave: int,
    parallel_drafting_token_id: int,
    num_query_per_req: int,
    num_speculative_steps: int,
    max_num_reqs: int,
    max_num_tokens: int,
    max_model_len: int,
    sample_from_anchor: bool = False,
    num_reqs_override: int | None = None,
) -> None:
    """The target's kept rows become context, and each request gets a block of queries:
    its next token, and then masks. Context parallelism is left to vLLM's kernel."""
    if cp_size > 1:
        return original(f"{_DFLASH}.prepare_dflash_inputs")(**locals())
    size = input_batch.num_reqs if num_reqs_override is None else num_reqs_override
    slots, rejected = input_batch.idx_mapping[:size], num_rejected.tolist()
    temperature[slots], seeds[slots] = input_temperature[slots], input_seeds[slots]
    following = _following(input_batch, num_sampled, last_sampled, next_prefill_tokens)
    positions, tables = input_batch.positions.numpy(), block_table.numpy()
    ids, places = input_buffers.input_ids.numpy(), input_buffers.positions.numpy()
    lengths, query_slots = input_buffers.seq_lens.numpy(), query_slot_mapping.numpy()
    known, known_slots = context_positions.numpy(), context_slot_mapping.numpy()
    samples = [one.numpy() for one in (sample_indices, sample_pos, sample_idx_mapping)]

    def slots_at(row: int, at: np.ndarray) -> np.ndarray:
        blocks = tables[row].take(at // block_size, mode="clip").astype(np.int64)
        return np.where(blocks, blocks * block_stride + at % block_size, _NO_SLOT)

    depth, queries = num_speculative_steps, size * num_query_per_req
    for row, (slot, start, end) in enumerate(spans(slots, input_batch.query_start_loc)):
        kept = end - rejected[row]
        known[start:kept], known[kept:end] = positions[start:kept], 0
        known_slots[start:kept] = slots_at(row, positions[start:kept])
        known_slots[kept:end] = _NO_SLOT
        rows = row * num_query_per_req + np.arange(num_query_per_req)
        at = positions[kept - 1] + 1 + np.arange(num_query_per_req)
        ids[rows], places[rows] = (
            parallel_drafting_token_id,
            at.clip(max=max_model_len - 1),
        )
        ids[rows[0]], lengths[row] = following[row], min(at[-1] + 1, max_model_len)
        query_slots[rows] = np.where(at < max_model_len, slots_at(row, at), _NO_SLOT)
        sampled = rows[-depth:], at[-depth:] + sample_from_anchor, slot
        for array, values in zip(samples, sampled, strict=True):
            array[row * depth : (row + 1) * depth] = values

    bounds = np.arange(max_num_reqs + 1).clip(max=size) * num_query_per_req
    input_buffers.query_start_loc.numpy()[: max_num_reqs + 1] = bounds
    input_buffers.is_padding[:max_num_tokens] = torch.arange(max_num_tokens) >= queries
    ids[queries:max_num_tokens] = places[queries:max_num_tokens] = 0
    lengths[size:max_num_reqs], query_slots[queries:max_num_tokens] = 0, _NO_SLOT
    for array, padding in zip(samples, (0, 0, -1), strict=True):
        array[size * depth : max_num_reqs * depth] = padding


def _following(
    batch: Any, num_sampled: Tensor, last_sampled: Tensor, next_prefill_tokens: Tensor
) -> np.ndarray:
    """The token after each request's kept rows: its sample, or more of its prompt."""
    slots = batch.idx_mapping.numpy()[: batch.num_reqs]
    sampled, ahead = (
        one.numpy().ravel()[slots] for one in (last_sampled, next_prefill_tokens)
    )
    return np.where(num_sampled.numpy()[: len(slots)] > 0, sampled, ahead)


def _advance(positions: Tensor, seq_lens: Tensor, size: int, longest: int) -> None:
    for tensor, limit in ((positions, longest - 1), (seq_lens, longest)):
        values = tensor.numpy()[:size]
        np.minimum(values + 1, limit, out=values)
