"""All that the host needs to know of a verification, in one tensor."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# The columns: the text's length before the step, the count of new tokens, and the seed.
# From `TOKENS` on come those tokens, and then 0.
START, COUNT, SEED, TOKENS = range(4)


class Texts(NamedTuple):
    """By request slot."""

    tokens: Tensor  # [slots, max_len] int32
    lengths: Tensor  # [slots] int32
    seeds: Tensor  # [slots] int64


def gather_outcomes(
    texts: Texts,
    slots: Tensor,  # [requests] int64
    counts: Tensor,  # [requests] int32, of the tokens that the step added to each text
    width: int,  # K + 1
) -> Tensor:
    """[requests, TOKENS + width] int64."""
    if slots.is_cuda:
        from vllm_ssd_kernels.gather_outcomes_triton import gather_outcomes_triton

        return gather_outcomes_triton(texts, slots, counts, width)
    return gather_outcomes_numpy(texts, slots, counts, width)


def gather_outcomes_numpy(
    texts: Texts, slots: Tensor, counts: Tensor, width: int
) -> Tensor:
    tokens, lengths, seeds = (one.numpy() for one in texts)
    outcomes = np.zeros((len(slots), TOKENS + width), np.int64)
    for row, slot, count in zip(outcomes, slots.tolist(), counts.tolist(), strict=True):
        start = lengths[slot] - count
        new = tokens[slot, start : start + count]  # The table may end before they do.
        row[:TOKENS], row[TOKENS:][: len(new)] = (start, count, seeds[slot]), new
    return torch.from_numpy(outcomes)
