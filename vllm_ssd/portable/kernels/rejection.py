"""The twin of vLLM's rejection sampler, for its standard method."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_ssd.portable.kernels.registry import RUNNER, original, replaces_launcher
from vllm_ssd.portable.kernels.sampling import argmax, noisy_argmax

_REJECTION = f"{RUNNER}.spec_decode.rejection_sampler_utils"

# Options that select the synthetic, block, fly and watermarked methods.
_OTHER_METHODS = (
    "synthetic_conditional_rates",
    "use_block_verification",
    "fly_window_size",
    "contexts",
)
# Triton's `uint_to_uniform_float` scale, which vLLM also takes as the least draw.
_UNIFORM_STEP = 4.6566127342e-10


@replaces_launcher(_REJECTION)
def rejection_sample(
    target_logits: Tensor,  # [num_logits, vocab_size], after temperature
    draft_logits_cache: Any,  # A DraftLogitsCache, or None for greedy drafts
    draft_sampled: Tensor,  # [num_logits]: each request's last token, then its drafts
    cu_num_logits: Tensor,
    pos: Tensor,
    idx_mapping: Tensor,
    expanded_idx_mapping: Tensor,
    expanded_local_pos: Tensor,
    temperature: Tensor,
    seed: Tensor,
    num_speculative_steps: int,
    synthetic_conditional_rates: Tensor | None = None,
    use_fp64: bool = False,
    use_block_verification: bool = False,
    contexts: Tensor | None = None,
    watermarking: Tensor | None = None,
    watermarking_skip_mask: Tensor | None = None,
    watermark_key: int | None = None,
    fly_window_size: int = 0,
    fly_entropy_threshold: float = 0.3,
    fly_entropy_top_k: int = 3,
    skip_masked_vocab_blocks: bool = False,
    draft_temperature: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    given = {name: value for name, value in locals().items() if value is not None}
    if any(_is_set(given.get(name)) for name in _OTHER_METHODS):
        # vLLM 0.35 has no `draft_temperature`, so it must not be passed as None.
        given["draft_logits_cache"] = draft_logits_cache
        return original(f"{_REJECTION}.rejection_sample")(**given)

    if draft_temperature is None:
        draft_temperature = temperature
    if draft_logits_cache is not None:
        # The vocabularies may differ in padding.
        target_logits = target_logits[:, : draft_logits_cache.values.shape[-1]]
    bounds, inputs = cu_num_logits.tolist(), draft_sampled.tolist()
    temperatures, seeds, positions = temperature.numpy(), seed.numpy(), pos.tolist()
    size = len(bounds) - 1
    sampled = np.zeros((size, num_speculative_steps + 1), dtype=np.int64)
    num_sampled = np.zeros(size, dtype=np.int32)
    for row, slot in enumerate(idx_mapping[:size].tolist()):
        start, end = bounds[row], bounds[row + 1]
        logits, drafts = target_logits[start:end], inputs[start + 1 : end]
        if temperatures[slot] == 0:
            tokens = _verify_greedily(logits, drafts)
        else:
            tokens = _verify_by_ratio(
                logits,
                drafts,
                _cached_logits(draft_logits_cache, slot),
                float(draft_temperature[slot]),
                int(seeds[slot]),
                positions[start:end],
                use_fp64,
            )
        sampled[row, : len(tokens)] = tokens
        num_sampled[row] = len(tokens)
    return torch.from_numpy(sampled), torch.from_numpy(num_sampled)


def _is_set(option: Any) -> bool:
    return isinstance(option, Tensor) or bool(option)


def _cached_logits(cache: Any, slot: int) -> Tensor | None:
    if cache is None:
        return None
    row = slot if cache.row_mapping is None else int(cache.row_mapping[slot])
    return cache.values[max(row, 0)]


def _verify_greedily(logits: Tensor, drafts: list[int]) -> list[int]:
    for step, draft in enumerate(drafts):
        if (token := argmax(logits[step].float().numpy())) != draft:
            return [*drafts[:step], token]
    return [*drafts, argmax(logits[-1].float().numpy())]


def _verify_by_ratio(
    logits: Tensor,  # [len(drafts) + 1, vocab_size]
    drafts: list[int],  # -1 is a placeholder
    draft_logits: Tensor | None,  # [num_steps, at least vocab_size], before temperature
    draft_temperature: float,
    seed: int,
    positions: list[int],
    use_fp64: bool,
) -> list[int]:
    """Accept a draft x with probability p(x) / q(x), else sample from (p - q)+."""

    def finish(step: int, scores: np.ndarray) -> list[int]:
        key = np.array([seed]), np.array([positions[step]])
        return [*drafts[:step], int(noisy_argmax(scores[None], *key, use_fp64)[0])]

    for step, draft in enumerate(drafts):
        target = logits[step].float()
        if draft < 0:
            return finish(step, target.numpy())
        p = target.softmax(0).numpy()
        if draft_logits is None:
            q = np.zeros_like(p)
            q[draft] = 1
        else:
            scaled = draft_logits[step, : len(p)].float() / draft_temperature
            q = scaled.softmax(0).numpy()
        if not p[draft] > _uniform(seed, positions[step]) * q[draft]:
            residual = np.log(p - q, where=p > q, out=np.full_like(p, -np.inf))
            return finish(step, residual)
    return finish(len(drafts), logits[-1].float().numpy())


def _uniform(seed: int, position: int) -> float:
    """`tl.rand(seed, position)`: the first word of Philox4x32-10."""
    word = 1 << 32
    key_high, key_low = divmod(seed % word**2, word)
    b, a = divmod(position, word)
    c = d = 0
    for _ in range(10):
        a_high, a_low = divmod(a * 0xD2511F53, word)
        c_high, c_low = divmod(c * 0xCD9E8D57, word)
        a, b, c, d = c_high ^ b ^ key_low, c_low, a_high ^ d ^ key_high, a_low
        key_low = (key_low + 0x9E3779B9) % word
        key_high = (key_high + 0xBB67AE85) % word
    # Triton folds the upper half of the range onto the lower.
    return max(min(a, word - 1 - a), 1) * _UNIFORM_STEP
