"""How a node's logits become its children."""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_ssd.drafter.constraints.penalties import BANNED
from vllm_ssd_kernels.noise import gumbel_noise
from vllm_ssd_kernels.noised_topk import SHARPNESS, TopK, noised_topk

# A request's top-k, top-p and min-p are applied to the likeliest this many tokens.
LIKELIEST = 64


class Samplings(NamedTuple):
    """One of each for every row of logits."""

    seeds: Tensor
    top_k: Tensor  # 0 for no limit.
    positions: Tensor
    keys: Tensor  # The nodes'.
    fan_outs: Tensor  # Saguaro's F.
    temperature: Tensor
    top_p: Tensor
    min_p: Tensor


def edited(
    logits: Tensor,
    vocab_size: int,  # The target's, which may be larger than the draft's.
    places: Tensor,
    values: Tensor,
    masked: Tensor,
    masks: Tensor,
) -> Tensor:
    """In float32, after the `constraints.Edits` whose parts are the last arguments."""
    missing = vocab_size - logits.shape[1]
    logits = torch.nn.functional.pad(logits.float(), (0, missing), value=-BANNED)
    (rows, tokens), (bias, scale, penalty) = places, values
    biased = logits[rows, tokens] + bias
    scaled = torch.where(biased > 0, biased / scale, biased * scale)
    logits[rows, tokens] = (scaled - penalty).clamp(-BANNED, BANNED)
    if len(masked):
        bits = 1 << torch.arange(8, dtype=torch.uint8, device=masks.device)
        is_banned = (masks[:, :, None] & bits).flatten(1)[:, :vocab_size] == 0
        logits[masked] = logits[masked].masked_fill(is_banned, -BANNED)
    return logits


def coupled(
    logits: Tensor, s: Samplings, count: int, cuts: bool, use_fp64: bool
) -> Tensor:
    """[rows, 2 * count]: tokens, then probabilities, under the target's own noise."""
    sharpness = torch.full_like(s.temperature, SHARPNESS)
    tokens, log_probs = noised_topk(
        logits, s.temperature, s.seeds, s.positions, count, sharpness, use_fp64
    )
    if cuts:
        kept = likeliest(logits, s)
        noise = gumbel_noise(s.seeds, s.positions, kept.tokens, use_fp64).float()
        scores = (kept.log_probs + noise) * s.temperature[:, None] / SHARPNESS
        best, ranks = scores.log_softmax(dim=1).topk(tokens.shape[1])
        # A cut that keeps all of the best few removes little, and is skipped.
        is_cut = kept.log_probs[:, -1:].isinf() & (s.temperature[:, None] > 0)
        tokens = torch.where(is_cut, kept.tokens.gather(1, ranks), tokens)
        log_probs = torch.where(is_cut, best, log_probs)
    return torch.cat((padded(tokens, count, -1), padded(log_probs.exp(), count)), 1)


def truncate(log_probs: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """Of the likeliest tokens, best first, gives -inf to those that vLLM leaves out."""
    ranks = torch.arange(log_probs.shape[1], device=log_probs.device)
    top_k, top_p, min_p = top_k[:, None], top_p[:, None], min_p[:, None]
    kept = ((top_k == 0) | (ranks < top_k)) & (
        log_probs >= log_probs[:, :1] + min_p.log()
    )
    # vLLM measures top-p among the tokens that min-p and top-k leave.
    probs = log_probs.exp() * kept
    total = torch.where(kept[:, -1:], 1.0, probs.sum(dim=1, keepdim=True))
    kept &= (probs.cumsum(dim=1) - probs < top_p * total) | (top_p >= 1)
    return log_probs.masked_fill(~kept, -torch.inf)


def likeliest(logits: Tensor, s: Samplings) -> TopK:
    """The best few tokens without noise, at the request's temperature and cuts."""
    temperature = torch.where(s.temperature > 0, s.temperature, SHARPNESS)
    silent = torch.zeros_like(temperature)
    top = noised_topk(logits, silent, s.seeds, s.positions, LIKELIEST, temperature)
    return TopK(top.tokens, truncate(top.log_probs, s.top_k, s.top_p, s.min_p))


def padded(columns: Tensor, count: int, value: float = 0) -> Tensor:
    """In float32, and wider where the vocabulary has fewer than `count` tokens."""
    missing = count - columns.shape[1]
    return torch.nn.functional.pad(columns.float(), (0, missing), value=value)
