"""Twins that forbid or favour tokens: logit bias, bad words and grammars."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_ssd.portable.kernels.registry import (
    RUNNER,
    replaces_kernel,
    replaces_launcher,
)
from vllm_ssd.portable.kernels.views import unpack_bits


@replaces_launcher(f"{RUNNER}.sample.logit_bias")
def apply_logit_bias(
    logits: Tensor,  # [num_logits, vocab_size] float32
    expanded_idx_mapping: Tensor,
    pos: Tensor,
    num_allowed_token_ids: Tensor,
    allowed_token_ids: Tensor,
    num_logit_bias: Tensor,
    logit_bias_token_ids: Tensor,
    logit_bias: Tensor,
    min_lens: Tensor,
    num_stop_token_ids: Tensor,
    restore_when_all_masked: Tensor,
    stop_token_ids: Tensor,
    check_all_masked_rows: bool = False,
) -> None:
    slots, positions = expanded_idx_mapping.tolist(), pos.tolist()
    for index, row in enumerate(logits.numpy()):
        slot = slots[index]
        if len(allowed := _entries(allowed_token_ids, num_allowed_token_ids, slot)):
            kept = row[allowed]
            row[:] = -np.inf
            row[allowed] = kept
        if len(biased := _entries(logit_bias_token_ids, num_logit_bias, slot)):
            row[biased] += _entries(logit_bias, num_logit_bias, slot)
        if positions[index] + 1 < min_lens.numpy()[slot]:
            stops = _entries(stop_token_ids, num_stop_token_ids, slot)
            kept = row[stops]
            row[stops] = -np.inf
            # min_tokens gives way to a grammar that allows nothing but a stop.
            may_restore = check_all_masked_rows and restore_when_all_masked[slot]
            if may_restore and row.max() == -np.inf:
                row[stops] = np.where(np.isfinite(kept), kept, -np.inf)


def _entries(table: Tensor, counts: Tensor, slot: int) -> np.ndarray:
    return table.numpy()[slot, : counts.numpy()[slot]]


@replaces_launcher(f"{RUNNER}.sample.bad_words")
def apply_bad_words(
    logits: Tensor,  # [num_logits, vocab_size] float32
    expanded_idx_mapping: Tensor,
    bad_word_token_ids: Tensor,  # [max_num_reqs, _]: a request's words, end to end
    bad_word_offsets: Tensor,
    num_bad_words: Tensor,
    all_token_ids: Tensor,
    prompt_len: Tensor,
    total_len: Tensor,
    input_ids: Tensor,  # [num_logits]: each request's last token, then its drafts
    expanded_local_pos: Tensor,
    max_num_bad_words: int,
) -> None:
    slots, steps = expanded_idx_mapping.tolist(), expanded_local_pos.tolist()
    inputs, history = input_ids.tolist(), all_token_ids.numpy()
    for index, row in enumerate(logits.numpy()):
        slot = slots[index]
        if not (count := num_bad_words.numpy()[slot]):
            continue
        offsets = bad_word_offsets.numpy()[slot, : count + 1].tolist()
        words = bad_word_token_ids.numpy()[slot, : offsets[-1]].tolist()
        output = history[slot, prompt_len.numpy()[slot] : total_len.numpy()[slot]]
        tail = output[-len(words) :].tolist()
        tail += inputs[index + 1 - steps[index] : index + 1]
        for start, end in pairwise(offsets):
            *prefix, last = words[start:end]
            if not prefix or tail[-len(prefix) :] == prefix:
                row[last] = -np.inf


@replaces_kernel(
    f"{RUNNER}.structured_outputs._apply_grammar_bitmask_kernel",
    "logits_ptr logits_stride logits_indices_ptr cu_num_logits_ptr bitmask_ptr "
    "bitmask_stride vocab_size MASK_STRIDE BLOCK_SIZE",
)
def apply_grammar_bitmask(
    grid: Any,
    logits: Tensor,  # [num_logits, vocab_size], in the model's dtype
    logits_stride: int,
    targets: Tensor,  # [num_masks]: batch row * MASK_STRIDE + position in the request
    cu_num_logits: Tensor,  # [num_reqs + 1]
    bitmask: Tensor,  # [num_masks, vocab_size / 32], a set bit per allowed token
    bitmask_stride: int,
    vocab_size: int,
    MASK_STRIDE: int,
) -> None:
    bounds = cu_num_logits.tolist()
    for target, words in zip(targets.tolist(), bitmask.numpy(), strict=True):
        row, step = divmod(target, MASK_STRIDE)
        if bounds[row] + step < bounds[row + 1]:
            forbidden = torch.from_numpy(~unpack_bits(words, vocab_size))
            logits[bounds[row] + step].masked_fill_(forbidden, -np.inf)
