"""The draft's likeliest tokens under the noise that the target will sample with."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_ssd_kernels import native
from vllm_ssd_kernels.noise import gumbel_noise

# The draft's scores are read as the target's with an error. Dividing by this before
# the softmax gives about the rates at which the target picks each token.
SHARPNESS = 0.75


class TopK(NamedTuple):
    tokens: Tensor  # [rows, k], best first
    log_probs: Tensor  # [rows, k], of softmax(score / sharpness)


def noised_topk(
    logits: Tensor,  # [rows, vocab]
    temperature: Tensor,  # [rows] float32
    seeds: Tensor,  # [rows] int64
    positions: Tensor,  # [rows] int64, of the token that gave each row of logits
    k: int,
    sharpness: Tensor,  # [rows] float32
    use_fp64: bool = False,
) -> TopK:
    """Rank tokens by `logit + temperature * noise`, whose argmax is vLLM's sample."""
    if logits.is_cuda and not use_fp64:
        from vllm_ssd_kernels.noised_topk_triton import noised_topk_triton

        return noised_topk_triton(logits, temperature, seeds, positions, k, sharpness)
    return noised_topk_torch(
        logits, temperature, seeds, positions, k, sharpness, use_fp64
    )


def noised_topk_torch(
    logits: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    positions: Tensor,
    k: int,
    sharpness: Tensor,  # [rows] float32
    use_fp64: bool = False,
) -> TopK:
    scores = logits.to(torch.float32, copy=True)
    add_noise = _add_cached_noise if scores.is_cpu else _add_noise
    add_noise(scores, temperature, seeds, positions, use_fp64)
    (rows, vocab_size), k = scores.shape, min(k, scores.shape[1])
    if scores.is_cpu and (kernel := _kernel(vocab_size)):
        top = TopK(torch.empty(rows, k, dtype=torch.int64), scores.new_empty(rows, k))
        tensors = scores.contiguous(), sharpness.float().contiguous(), *top
        kernel(*map(Tensor.data_ptr, tensors), rows, vocab_size, k)
        return top
    values, tokens = scores.topk(k)
    best, sharpness = values[:, :1], sharpness[:, None]
    total = scores.sub_(best).div_(sharpness).exp_().sum(dim=1, keepdim=True)
    return TopK(tokens, (values - best) / sharpness - total.log())


def _add_noise(
    scores: Tensor, temperature: Tensor, seeds: Tensor, positions: Tensor, fp64: bool
) -> None:
    noise = gumbel_noise(seeds, positions, scores.shape[1], fp64)
    scores += temperature[:, None] * noise.float()


def _add_cached_noise(
    scores: Tensor, temperature: Tensor, seeds: Tensor, positions: Tensor, fp64: bool
) -> None:
    rows = zip(temperature.tolist(), seeds.tolist(), positions.tolist(), strict=True)
    for row, (scale, seed, position) in zip(scores, rows, strict=True):
        if scale:
            row.add_(_noise_row(seed, position, len(row), fp64), alpha=scale)


@lru_cache(maxsize=256)
def _noise_row(seed: int, position: int, vocab_size: int, use_fp64: bool) -> Tensor:
    """Nodes and rounds come back to the same few positions."""
    seeds, positions = torch.tensor([seed]), torch.tensor([position])
    return gumbel_noise(seeds, positions, vocab_size, use_fp64)[0].float()


def _kernel(vocab_size: int) -> Callable[..., None] | None:
    """PyTorch's `topk` is scalar code on a CPU."""
    kernel = native.load("best_scores", 4, 3)
    return kernel if kernel and vocab_size % native.LANES == 0 else None
