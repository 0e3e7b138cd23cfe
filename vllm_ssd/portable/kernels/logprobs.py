"""Twins that report on logits: log-probabilities, ranks and NaN counts."""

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

_LOGPROB = f"{RUNNER}.sample.logprob"


@replaces_launcher(_LOGPROB)
def compute_token_logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    # By rows, because a prompt's logits are too large to copy in float32.
    ids = token_ids.long()
    logprobs = torch.empty(ids.shape, dtype=torch.float32)
    for index, row in enumerate(logits):
        logprobs[index] = row.log_softmax(0, dtype=torch.float32)[ids[index]]
    return logprobs


@replaces_kernel(
    f"{_LOGPROB}._ranks_kernel",
    "output_ptr logits_ptr logits_stride token_ids_ptr vocab_size BLOCK_SIZE",
)
def rank_tokens(
    grid: Grid,
    ranks: Tensor,  # [n]
    logits: Tensor,  # [n, vocab_size]
    logits_stride: int,
    token_ids: Tensor,  # [n]
    vocab_size: int,
    BLOCK_SIZE: int,
) -> None:
    out = ranks.numpy()
    for index, token in enumerate(token_ids[: grid[0]].tolist()):
        row = logits[index].float().numpy()
        out[index] = np.count_nonzero(row >= row[token])


@replaces_kernel(
    f"{_LOGPROB}._fill_logprob_token_ids_kernel",
    "out_token_ids_ptr out_token_ids_stride out_valid_mask_ptr out_valid_mask_stride "
    "sampled_token_ids_ptr topk_indices_ptr topk_indices_stride "
    "expanded_idx_mapping_ptr num_per_req_token_ids_ptr per_req_token_ids_ptr "
    "per_req_token_ids_stride NUM_TOPK PADDED_COLS",
)
def choose_logprob_tokens(
    grid: Grid,
    token_ids: Tensor,  # [n, 1 + num_cols]
    token_ids_stride: int,
    is_valid: Tensor,  # [n, 1 + num_cols]
    is_valid_stride: int,
    sampled: Tensor,  # [n]
    top_ids: Tensor,  # [n, NUM_TOPK], or any table if NUM_TOPK is 0
    top_ids_stride: int,
    expanded_idx_mapping: Tensor,  # [n]
    num_requested: Tensor,  # [max_num_reqs]
    requested_ids: Tensor,  # [max_num_reqs, _]
    requested_ids_stride: int,
    NUM_TOPK: int,
    PADDED_COLS: int,
) -> None:
    """The sampled token, then those the request named or else the likeliest."""
    out, valid, slots = (
        token_ids.numpy(),
        is_valid.numpy(),
        expanded_idx_mapping.numpy(),
    )
    for index, token in enumerate(sampled[: grid[0]].tolist()):
        slot, chosen = slots[index], [token]
        if count := num_requested.numpy()[slot]:
            chosen.extend(requested_ids.numpy()[slot, :count])
        elif NUM_TOPK:
            chosen.extend(top_ids.numpy()[index])
        out[index, : len(chosen)] = chosen
        valid[index, : len(chosen)] = True


@replaces_launcher(f"{RUNNER}.sample.prompt_logprob")
def get_prompt_logprobs_token_ids(
    num_tokens: int,
    query_start_loc: Tensor,
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    all_token_ids: Tensor,
) -> Tensor:
    history, computed = all_token_ids.numpy(), num_computed_tokens.numpy()
    next_tokens = np.zeros(num_tokens, dtype=np.int64)
    for slot, start, end in spans(idx_mapping, query_start_loc):
        # One short at max_model_len, where no token follows.
        following = history[slot, computed[slot] + 1 :][: end - start]
        next_tokens[start : start + len(following)] = following
    return torch.from_numpy(next_tokens)


@replaces_launcher(f"{RUNNER}.metrics.logits")
def get_num_nans(logits: Tensor) -> Tensor:
    return logits.isnan().sum(dim=1, dtype=torch.int32)
