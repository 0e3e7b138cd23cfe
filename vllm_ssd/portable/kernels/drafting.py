"""Twins for vLLM's own `draft_model`, `ngram` and `suffix` speculators."""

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
from vllm_ssd.portable.kernels.sampling import argmax
from vllm_ssd.portable.kernels.views import spans

_NGRAM = f"{RUNNER}.spec_decode.ngram.speculator"
_SUFFIX = f"{RUNNER}.spec_decode.suffix.speculator"


@replaces_launcher(f"{RUNNER}.sample.greedy_argmax")
def greedy_argmax(logits: Tensor) -> Tensor:
    """vLLM needs no kernel for this on a CPU, but its PyTorch path is slow."""
    rows = logits.float().numpy().reshape(-1, logits.shape[-1])
    tokens = np.array([argmax(row) for row in rows], dtype=np.int64)
    return torch.from_numpy(tokens.reshape(logits.shape[:-1]))


@replaces_launcher(f"{RUNNER}.spec_decode.standalone_ar.speculator")
def prepare_prefill_inputs(
    input_buffers: Any,  # The draft's InputBuffers
    input_batch: Any,  # The target's InputBatch
    last_sampled: Tensor,
    num_rejected: Tensor,
    expanded_input_ids: Tensor,
    expanded_positions: Tensor,
    last_token_indices: Tensor,
    max_num_reqs: int,
    max_model_len: int,
) -> int:
    """Each query grows by one: kept tokens, the sampled one, a 0 for each rejected."""
    size = input_batch.num_reqs
    inputs, positions = input_batch.input_ids.numpy(), input_batch.positions.numpy()
    new_inputs, new_positions = expanded_input_ids.numpy(), expanded_positions.numpy()
    sampled, rejected = last_sampled.numpy().reshape(-1), num_rejected.tolist()
    last_indices = last_token_indices.numpy()
    new_bounds = input_buffers.query_start_loc.numpy()
    requests = spans(input_batch.idx_mapping[:size], input_batch.query_start_loc)
    new_end = 0
    for row, (slot, start, end) in enumerate(requests):
        new_start, new_end = start + row, end + row + 1
        last = new_end - 1 - rejected[row]
        new_inputs[new_start:last] = inputs[start : end - rejected[row]]
        new_inputs[last] = sampled[slot]
        new_inputs[last + 1 : new_end] = 0
        run = positions[start] + np.arange(new_end - new_start)
        new_positions[new_start:new_end] = np.minimum(run, max_model_len - 1)
        new_bounds[row], last_indices[row] = new_start, last

    new_lens = input_buffers.seq_lens.numpy()
    new_lens[:size] = np.minimum(input_batch.seq_lens.numpy()[:size] + 1, max_model_len)
    new_lens[size:max_num_reqs] = 0
    last_indices[size:max_num_reqs] = 0
    new_bounds[size : max_num_reqs + 1] = new_end
    return input_batch.num_tokens + size


@replaces_kernel(
    f"{_NGRAM}._ngram_scan_kernel",
    "token_ids_ptr token_ids_stride idx_mapping_ptr total_len_ptr num_sampled_ptr "
    "scratch_ptr scratch_stride L MIN_N MAX_N MAX_N_PO2 BLOCK_L",
)
def ngram_scan(
    grid: Grid,
    token_ids: Tensor,  # [max_num_reqs, max_model_len]
    token_ids_stride: int,
    idx_mapping: Tensor,  # [num_reqs]
    total_len: Tensor,  # [max_num_reqs]
    num_sampled: Tensor,  # [num_reqs]
    scratch: Tensor,  # [max_num_reqs, at least 1]
    scratch_stride: int,
    max_model_len: int,
    min_n: int,
    max_n: int,
    *tiling: int,
    **launch_options: int,
) -> None:
    """Leaves where each request's draft starts in `scratch`, for `ngram_finalize`."""
    history, lengths, starts = token_ids.numpy(), total_len.numpy(), scratch.numpy()
    counts = num_sampled.tolist()
    for row, slot in enumerate(idx_mapping[: grid[0]].tolist()):
        tokens = history[slot, : lengths[slot]]
        length, end = _longest_match(tokens, max_n)
        starts[row, 0] = end if counts[row] and length >= min_n else 0


def _longest_match(tokens: np.ndarray, max_n: int) -> tuple[int, int]:
    """The longest repeated suffix's length, and where its latest earlier copy ends."""
    best = 0, 0
    ends = np.arange(len(tokens))
    for n in range(1, min(max_n, len(tokens) - 1) + 1):
        ends = ends[ends >= n]
        ends = ends[tokens[ends - n] == tokens[-n]]
        if not len(ends):
            break
        best = n, int(ends[-1])
    return best


@replaces_kernel(
    f"{_NGRAM}._ngram_finalize_kernel",
    "token_ids_ptr token_ids_stride idx_mapping_ptr total_len_ptr num_sampled_ptr "
    "last_sampled_ptr scratch_ptr scratch_stride drafts_ptr L N_BLOCKS K K_PO2 "
    "N_BLOCKS_PO2",
)
def ngram_finalize(
    grid: Grid,
    token_ids: Tensor,
    token_ids_stride: int,
    idx_mapping: Tensor,
    total_len: Tensor,
    num_sampled: Tensor,
    last_sampled: Tensor,  # [max_num_reqs]
    scratch: Tensor,
    scratch_stride: int,
    drafts: Tensor,  # [max_num_reqs, num_speculative_steps]
    *tiling: int,
    **launch_options: int,
) -> None:
    slots, starts = idx_mapping[: grid[0]], scratch[: grid[0], 0]
    _copy_continuations(token_ids, total_len, last_sampled, slots, starts, drafts)


@replaces_kernel(
    f"{_SUFFIX}._suffix_local_scan_kernel",
    "token_ids_ptr token_ids_stride idx_mapping_ptr total_len_ptr num_sampled_ptr "
    "scratch_ptr scratch_stride Lp1 MAX_DEPTH BLOCK",
)
def suffix_scan(
    grid: Grid,
    token_ids: Tensor,  # [max_num_reqs, max_model_len]
    token_ids_stride: int,
    idx_mapping: Tensor,  # [num_reqs]
    total_len: Tensor,  # [max_num_reqs]
    num_sampled: Tensor,  # [num_reqs]
    scratch: Tensor,  # [max_num_reqs, at least 1]
    scratch_stride: int,
    radix: int,
    MAX_DEPTH: int,
    **launch_options: int,
) -> None:
    """Leaves each request's match in `scratch`, as vLLM's next kernel expects it."""
    history, lengths, matches = token_ids.numpy(), total_len.numpy(), scratch.numpy()
    counts = num_sampled.tolist()
    for row, slot in enumerate(idx_mapping[: grid[0]].tolist()):
        length, end = _longest_match(history[slot, : lengths[slot]], MAX_DEPTH)
        matches[row, 0] = length * radix + end if counts[row] else 0


@replaces_kernel(
    f"{_SUFFIX}._suffix_finalize_kernel",
    "token_ids_ptr token_ids_stride idx_mapping_ptr total_len_ptr num_sampled_ptr "
    "last_sampled_ptr scratch_ptr scratch_stride num_blocks Lp1 corpus_ptr corpus_len "
    "table_ptr drafts_ptr num_valid_ptr stats_ptr last_bucket_ptr last_valid_ptr "
    "conf_ptr HAS_CORPUS ADAPTIVE HASH_MUL NUM_BUCKETS SLOTS MAX_DEPTH DEPTH_PO2 K "
    "K_PO2 NB_PO2",
)
def suffix_finalize(grid: Grid, *args: Any, **options: Any) -> None:
    """Earlier answers and confidences are left to vLLM's kernel, interpreted."""
    if options["HAS_CORPUS"] or options["ADAPTIVE"]:
        return original(f"{_SUFFIX}._suffix_finalize_kernel")[grid](*args, **options)
    token_ids, _, idx_mapping, total_len, _, last_sampled, scratch, _, _ = args[:9]
    radix, _, _, _, drafts, num_valid = args[9:15]
    slots, starts = idx_mapping[: grid[0]], scratch[: grid[0], 0] % radix
    num_valid.numpy()[: grid[0]] = _copy_continuations(
        token_ids, total_len, last_sampled, slots, starts, drafts
    )


def _copy_continuations(
    token_ids: Tensor,
    total_len: Tensor,
    last_sampled: Tensor,
    slots: Tensor,  # [num_reqs]
    starts: Tensor,  # [num_reqs]; 0 where nothing matched
    drafts: Tensor,
) -> list[int]:
    """Fills each draft from the text, then with filler; returns the tokens copied."""
    history, lengths, out = token_ids.numpy(), total_len.numpy(), drafts.numpy()
    filler, copied = last_sampled.numpy(), []
    rows = zip(slots.tolist(), starts.tolist(), strict=True)
    for row, (slot, start) in enumerate(rows):
        tokens = history[slot, start : lengths[slot] if start else 0][: out.shape[1]]
        out[row] = filler[slot]
        out[row, : len(tokens)] = tokens
        copied.append(len(tokens))
    return copied
