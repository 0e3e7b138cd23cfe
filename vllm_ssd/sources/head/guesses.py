"""A head's few best tokens at each depth, under the noise that the target will use."""

import torch
from torch import Tensor

from vllm_ssd.sources.source import Guesses
from vllm_ssd_kernels.noised_topk import SHARPNESS, noised_topk

CHOICES = 4  # At each depth. The first is the head's chain, and the rest are leaves.
# For a head that gives only its chain. The calibration table corrects it.
_UNSCORED = 0.5


class GuessTable:
    """The head writes here from inside its CUDA graphs, so nothing in it moves."""

    def __init__(
        self, slots: int, depth: int, device: torch.device, use_fp64: bool
    ) -> None:
        shape = slots + 1, depth, CHOICES  # vLLM gives padding the slot -1.
        self._tokens = torch.full(shape, -1, device=device)
        self._probs = torch.zeros(shape, dtype=torch.float32, device=device)
        self._unscored = self._probs.new_zeros(CHOICES)
        self._unscored[0] = _UNSCORED
        self._use_fp64 = use_fp64

    def sample(
        self,
        logits: Tensor,  # [rows, vocab]
        positions: Tensor,  # [rows]
        slots: Tensor,  # [rows]
        depths: Tensor,  # [rows], or one for all
        temperatures: Tensor,  # [slots]
        seeds: Tensor,  # [slots]
    ) -> Tensor:
        """Gives each row's best token, and keeps its few best."""
        temperatures, seeds = temperatures[slots], seeds[slots]
        sharpness = torch.full_like(temperatures, SHARPNESS)
        top = noised_topk(
            logits, temperatures, seeds, positions, CHOICES, sharpness, self._use_fp64
        )
        # A padded row's logits may be NaN, and its token must still be a valid id.
        tokens = top.tokens.clamp(0, logits.shape[1] - 1)
        places = slots, depths.expand(len(slots))
        self._tokens[places] = tokens
        self._probs[places] = top.log_probs.exp().nan_to_num(0.0)
        return tokens[:, 0]

    def around(self, chain: Tensor, slots: Tensor) -> Guesses:
        """`chain` is what the head drafted, with -1 past the depth that it reached.
        Some heads never call `sample`, and then that is all there is."""
        tokens, probs = self._tokens[slots], self._probs[slots]
        is_scored = ((tokens[..., 0] == chain) & (chain >= 0))[..., None]
        tokens = torch.where(is_scored, tokens, -1)
        tokens[..., 0] = chain
        return Guesses(tokens, torch.where(is_scored, probs, self._unscored))
