"""`gather_outcomes` in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_ssd_kernels import gather_outcomes as twin
from vllm_ssd_kernels.gather_outcomes import TOKENS, Texts

_START, _COUNT, _SEED = map(tl.constexpr, (twin.START, twin.COUNT, twin.SEED))
_TOKENS = tl.constexpr(TOKENS)


@triton.jit
def gather_outcomes_kernel(
    tokens: tl.tensor,
    lengths: tl.tensor,
    seeds: tl.tensor,
    slots: tl.tensor,
    counts: tl.tensor,
    outcomes: tl.tensor,
    tokens_stride: tl.tensor,
    max_len: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    request, depths = tl.program_id(0), tl.arange(0, BLOCK)
    slot, count = tl.load(slots + request), tl.load(counts + request)
    start = tl.load(lengths + slot) - count
    is_new = (depths < count) & (start + depths < max_len)
    new = tl.load(tokens + slot * tokens_stride + start + depths, is_new, 0)
    row = outcomes + request * (_TOKENS + WIDTH)
    tl.store(row + _START, start)
    tl.store(row + _COUNT, count)
    tl.store(row + _SEED, tl.load(seeds + slot))
    tl.store(row + _TOKENS + depths, new, depths < WIDTH)


def gather_outcomes_triton(
    texts: Texts, slots: Tensor, counts: Tensor, width: int
) -> Tensor:
    outcomes = slots.new_empty(len(slots), TOKENS + width, dtype=torch.int64)
    gather_outcomes_kernel[(len(slots),)](
        *(*texts, slots, counts, outcomes),
        *(texts.tokens.stride(0), texts.tokens.shape[1]),
        WIDTH=width,
        BLOCK=triton.next_power_of_2(width),
        num_warps=1,
    )
    return outcomes
