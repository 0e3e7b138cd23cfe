"""Twins that lay out a step's inputs and record its results.

A slot is a request's row in the runner's state; `idx_mapping` gives each batch
row's slot. vLLM's launchers document the shapes.
"""

import numpy as np
import torch
from torch import Tensor

from vllm_ssd.portable.kernels.registry import (
    RUNNER,
    Grid,
    replaces_kernel,
    replaces_launcher,
)
from vllm_ssd.portable.kernels.views import spans

_INPUT_BATCH = f"{RUNNER}.input_batch"
_REJECTION_SAMPLER = f"{RUNNER}.spec_decode.rejection_sampler"


@replaces_launcher(_INPUT_BATCH)
def prepare_prefill_inputs(
    input_ids: Tensor,
    next_prefill_tokens: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    all_token_ids: Tensor,
    prefill_len: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    inputs, lookahead = input_ids.numpy(), next_prefill_tokens.numpy()
    history, prefill_lens = all_token_ids.numpy(), prefill_len.numpy()
    computed = num_computed_tokens.numpy()
    for slot, start, end in spans(idx_mapping, query_start_loc):
        if computed[slot] >= prefill_lens[slot]:
            continue
        stop = computed[slot] + end - start
        inputs[start:end] = history[slot, computed[slot] : stop]
        upcoming = history[slot, stop : prefill_lens[slot]][: len(lookahead)]
        lookahead[:, slot] = 0
        lookahead[: len(upcoming), slot] = upcoming


@replaces_launcher(_INPUT_BATCH)
def prepare_pos_seq_lens(
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    num_computed_tokens: Tensor,
    pos: Tensor,
    seq_lens: Tensor,
) -> None:
    slots = idx_mapping.numpy()
    bounds = query_start_loc.numpy()[: len(slots) + 1]
    query_lens = bounds[1:] - bounds[:-1]
    computed = num_computed_tokens.numpy()[slots]
    lengths = seq_lens.numpy()
    lengths[: len(slots)] = computed + query_lens
    lengths[len(slots) :] = 0
    shifts = (computed - bounds[:-1]).repeat(query_lens)
    pos.numpy()[bounds[0] : bounds[-1]] = np.arange(bounds[0], bounds[-1]) + shifts


@replaces_launcher(_INPUT_BATCH)
def combine_sampled_and_draft_tokens(
    input_ids: Tensor,
    idx_mapping: Tensor,
    last_sampled_tokens: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    draft_tokens: Tensor,
    cu_num_logits: Tensor,
    num_logits: int,
    num_new_sampled_tokens: int = 1,
) -> Tensor:
    inputs, drafts = input_ids.numpy(), draft_tokens.numpy()
    last_sampled = last_sampled_tokens.numpy().reshape(-1)
    bounds, lengths = query_start_loc.tolist(), seq_lens.tolist()
    prefill_lens = prefill_len.numpy()
    logits_indices = np.zeros(num_logits, dtype=np.int64)
    for row, (slot, first, last) in enumerate(spans(idx_mapping, cu_num_logits)):
        # A request's logits come from the tail of its query.
        count, end = last - first, bounds[row + 1]
        logits_indices[first:last] = range(end - count, end)
        num_generated = lengths[row] - prefill_lens[slot]
        if num_generated <= 0:
            continue
        if num_new_sampled_tokens and num_generated >= count:
            inputs[end - count] = last_sampled[slot]
        if (num_drafts := count - num_new_sampled_tokens) > 0:
            inputs[end - num_drafts : end] = drafts[slot, :num_drafts]
    return torch.from_numpy(logits_indices)


@replaces_launcher(_INPUT_BATCH)
def expand_idx_mapping(
    idx_mapping: Tensor,
    total_num_logits: int,
    cu_num_logits: Tensor,
    max_expand_len: int,
) -> tuple[Tensor, Tensor]:
    slots = idx_mapping.numpy()
    bounds = cu_num_logits.numpy()[: len(slots) + 1]
    counts, used = bounds[1:] - bounds[:-1], bounds[-1]
    expanded = np.zeros(total_num_logits, dtype=slots.dtype)
    expanded[:used] = slots.repeat(counts)
    local_pos = np.arange(total_num_logits, dtype=np.int32)
    local_pos[:used] -= bounds[:-1].repeat(counts)
    return torch.from_numpy(expanded), torch.from_numpy(local_pos)


@replaces_launcher(_INPUT_BATCH)
def get_num_sampled_and_rejected(
    num_sampled: Tensor,
    seq_lens: Tensor,
    cu_num_logits: Tensor,
    idx_mapping: Tensor,
    prefill_len: Tensor,
    single_token: bool = False,  # Then `num_sampled` arrives uninitialised.
) -> tuple[Tensor, Tensor]:
    slots = idx_mapping.numpy()
    size = len(slots)
    bounds = cu_num_logits.numpy()[: size + 1]
    past_prefill = seq_lens.numpy()[:size] >= prefill_len.numpy()[slots]
    sampled = num_sampled.numpy()
    sampled[:size] = past_prefill * (1 if single_token else sampled[:size])
    rejected = np.zeros_like(sampled)
    rejected[:size] = (bounds[1:] - bounds[:-1] - sampled[:size]) * past_prefill
    return num_sampled, torch.from_numpy(rejected)


@replaces_launcher(_INPUT_BATCH)
def post_update(
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    last_sampled_tokens: Tensor,
    output_bin_counts: Tensor | None,
    sampled_tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor | None,
    all_token_ids: Tensor,
    total_len: Tensor,
    draft_tokens: Tensor | None = None,
    draft_tokens_out: Tensor | None = None,
) -> None:
    computed, lengths = num_computed_tokens.numpy(), total_len.numpy()
    history, last_sampled = all_token_ids.numpy(), last_sampled_tokens.numpy()
    bin_counts = None if output_bin_counts is None else output_bin_counts.numpy()
    bounds = None if query_start_loc is None else query_start_loc.tolist()
    sampled, counts = sampled_tokens.tolist(), num_sampled.tolist()
    rejected = num_rejected.tolist()
    for row, slot in enumerate(idx_mapping.tolist()):
        if slot < 0:
            continue
        if draft_tokens is not None and draft_tokens_out is not None:
            draft_tokens_out[slot] = draft_tokens[row]
        query_len = 0 if bounds is None else bounds[row + 1] - bounds[row]
        computed[slot] += query_len - rejected[row]
        if not (tokens := sampled[row][: counts[row]]):
            continue
        # The last step of a request may sample past max_model_len.
        room = history[slot, lengths[slot] :][: len(tokens)]
        room[:] = tokens[: len(room)]
        lengths[slot] += len(tokens)
        last_sampled[slot] = tokens[-1]
        if bin_counts is not None:
            for token in tokens:
                bin_counts[slot, token] += 1


@replaces_launcher(_INPUT_BATCH)
def post_update_num_computed_tokens(
    idx_mapping: Tensor, num_computed_tokens: Tensor, query_start_loc: Tensor
) -> None:
    computed = num_computed_tokens.numpy()
    for slot, start, end in spans(idx_mapping, query_start_loc):
        computed[slot] += end - start


@replaces_launcher(_REJECTION_SAMPLER)
def gather_draft_sampled(
    input_ids: Tensor,
    positions: Tensor,
    logits_indices: Tensor,
    expanded_idx_mapping: Tensor,
    expanded_local_pos: Tensor,
    prefill_len: Tensor,
) -> tuple[Tensor, Tensor]:
    rows, local_pos = logits_indices.numpy(), expanded_local_pos.numpy()
    tokens, pos = input_ids.numpy()[rows], positions.numpy()[rows]
    # Drafts scheduled behind a prompt token are placeholders; -1 gets them rejected.
    in_prefill = pos - local_pos < prefill_len.numpy()[expanded_idx_mapping.numpy()]
    tokens[in_prefill & (local_pos > 0)] = -1
    return torch.from_numpy(tokens), torch.from_numpy(pos)


@replaces_kernel(
    f"{_REJECTION_SAMPLER}._flatten_sampled_kernel",
    "flat_sampled_ptr sampled_ptr sampled_stride num_sampled_ptr cu_num_logits_ptr",
)
def flatten_sampled(
    grid: Grid,
    flat_sampled: Tensor,  # [num_logits]
    sampled: Tensor,  # [num_reqs, num_speculative_steps + 1]
    sampled_stride: int,
    num_sampled: Tensor,  # [num_reqs]
    cu_num_logits: Tensor,  # [num_reqs + 1]
    num_warps: int,
) -> None:
    flat, tokens = flat_sampled.numpy(), sampled.numpy()
    starts, counts = cu_num_logits.tolist(), num_sampled.tolist()
    for row in range(grid[0]):
        flat[starts[row] : starts[row] + counts[row]] = tokens[row, : counts[row]]
