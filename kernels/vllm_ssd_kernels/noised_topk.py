"""The draft's likeliest tokens under the noise that the target will sample with."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_ssd_kernels.noise import gumbel_noise

_CHUNK = 128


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
    values, tokens = _topk(scores, min(k, scores.shape[1]))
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


def _topk(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`topk`, which is scalar code on a CPU, on the k chunks with the best maxima."""
    rows, vocab_size = scores.shape
    if vocab_size % _CHUNK or vocab_size <= 2 * k * _CHUNK:
        return scores.topk(k)
    chunks = scores.view(rows, -1, _CHUNK)
    best = chunks.amax(dim=2).topk(k).indices
    picked = chunks.gather(1, best[..., None].expand(-1, -1, _CHUNK))
    values, index = picked.flatten(1).topk(k)
    return values, best.gather(1, index // _CHUNK) * _CHUNK + index % _CHUNK
