"""`noised_topk` in Triton: the logits are read once, and the noise is never stored."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_ssd_kernels.noised_topk import TopK

_BLOCK = 2048


@triton.jit
def _absorb(state: tl.tensor, word: tl.tensor) -> tl.tensor:
    """One word of MurmurHash3; see noise.py."""
    word = word.to(tl.uint32) * 0xCC9E2D51
    state = state ^ ((word << 15 | word >> 17) * 0x1B873593)
    return (state << 13 | state >> 19) * 5 + 0xE6546B64


@triton.jit
def _gumbel(seed: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    state = _absorb(_absorb(tl.zeros((), tl.uint32), seed), seed >> 32)
    bits = _absorb(_absorb(state, position), tokens) ^ 16
    bits = (bits ^ bits >> 16) * 0x85EBCA6B
    bits = (bits ^ bits >> 13) * 0xC2B2AE35
    bits = bits ^ bits >> 16
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) / 4294967296.0, 1 - 2.0**-24)
    # -log(1 - u). The winners have u near 0, where the subtraction would lose it.
    small = uniform * (1 + uniform * (0.5 + uniform * (1 / 3 + uniform * 0.25)))
    return -tl.log(tl.where(uniform < 1 / 16, small, -tl.log(1 - uniform)))


@triton.jit
def noised_topk_kernel(
    logits: tl.tensor,
    temperature: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    top_scores: tl.tensor,
    top_tokens: tl.tensor,
    log_totals: tl.tensor,
    row_stride: tl.tensor,
    vocab_size: tl.tensor,
    sharpness: tl.tensor,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each block of the vocabulary gives its best K, and its share of the softmax."""
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    scores = tl.load(
        logits + row * row_stride + tokens,
        mask=tokens < vocab_size,
        other=-float("inf"),
    ).to(tl.float32)
    scale = tl.load(temperature + row)
    if scale != 0:
        scores += scale * _gumbel(
            tl.load(seeds + row), tl.load(positions + row), tokens
        )
    scores = scores / tl.load(sharpness + row)

    part = row * tl.num_programs(1) + block
    best = tl.maximum(tl.max(scores), -1e30)  # The whole block may be cut off.
    tl.store(log_totals + part, best + tl.log(tl.sum(tl.exp(scores - best))))
    for rank in range(K):
        score, index = tl.max(scores, axis=0, return_indices=True)
        token = block * BLOCK + index
        tl.store(top_scores + part * K + rank, score)
        tl.store(top_tokens + part * K + rank, tl.minimum(token, vocab_size - 1))
        scores = tl.where(tokens == token, -float("inf"), scores)


def noised_topk_triton(
    logits: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    positions: Tensor,
    k: int,
    sharpness: Tensor,
) -> TopK:
    rows, vocab_size = logits.shape
    assert logits.stride(1) == 1
    k, blocks = min(k, vocab_size), triton.cdiv(vocab_size, _BLOCK)
    scores = logits.new_empty(rows, blocks * k, dtype=torch.float32)
    tokens = torch.empty_like(scores, dtype=torch.int64)
    log_totals = scores.new_empty(rows, blocks)
    noised_topk_kernel[(rows, blocks)](
        logits,
        *(vector.contiguous() for vector in (temperature, seeds, positions)),
        scores,
        tokens,
        log_totals,
        logits.stride(0),
        vocab_size,
        sharpness.contiguous(),
        K=k,
        BLOCK=_BLOCK,
    )
    best, index = scores.max(dim=1, keepdim=True) if k == 1 else scores.topk(k)
    return TopK(tokens.gather(1, index), best - log_totals.logsumexp(1, keepdim=True))
