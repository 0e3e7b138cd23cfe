"""A head's few best tokens at each depth, under the noise that the target will use."""

import torch
from torch import Tensor

from vllm_ssd.sources.source import Guesses
from vllm_ssd_kernels.merge_drafts import CHOICES
from vllm_ssd_kernels.noised_topk import SHARPNESS, noised_topk

# For a head that gives only its chain. The calibration table corrects it.
_UNSCORED = 0.5


def guesses_at_a_depth(has_children: bool) -> int:
    return CHOICES + (CHOICES - 1) * has_children


class GuessTable:
    """The head writes here from inside its CUDA graphs, so nothing in it moves."""

    def __init__(
        self,
        slots: int,
        depth: int,
        has_children: bool,
        device: torch.device,
        use_fp64: bool,
    ) -> None:
        # vLLM gives padding the slot -1.
        shape = slots + 1, depth, guesses_at_a_depth(has_children)
        self._tokens = torch.full(shape, -1, device=device)
        self._probs = torch.zeros(shape, dtype=torch.float32, device=device)
        self._unscored = self._probs.new_zeros(shape[2])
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
        tokens, probs = self._best(logits, positions, temperatures[slots], seeds[slots])
        places = slots, depths.expand(len(slots)), slice(CHOICES)
        self._tokens[places], self._probs[places] = tokens, probs
        return tokens[:, 0]

    def side_nodes(self, slots: Tensor) -> Tensor:
        """[requests, depth - 1, sides]: the tokens that can have a child."""
        return self._tokens[slots, :-1, 1:CHOICES].clamp(min=0)

    def sample_children(
        self,
        logits: Tensor,  # [requests, depth - 1, sides, vocab], after each side node
        positions: Tensor,  # [requests, depth - 1]
        slots: Tensor,  # [requests]
        temperatures: Tensor,
        seeds: Tensor,
    ) -> None:
        shape = logits.shape[:3]
        each = slots[:, None, None].expand(shape).flatten()
        positions = positions[..., None].expand(shape).flatten()
        best = self._best(
            logits.flatten(0, 2), positions, temperatures[each], seeds[each]
        )
        for table, found in zip((self._tokens, self._probs), best, strict=True):
            table[slots, 1:, CHOICES:] = found[:, 0].view(shape)

    def forget_children(self) -> None:
        self._tokens[..., CHOICES:].fill_(-1)

    def around(self, chain: Tensor, slots: Tensor) -> Guesses:
        """`chain` is what the head drafted, with -1 past the depth that it reached.
        Some heads never call `sample`, and then that is all there is."""
        tokens, probs = self._tokens[slots], self._probs[slots]
        is_scored = ((tokens[..., 0] == chain) & (chain >= 0))[..., None]
        tokens = torch.where(is_scored, tokens, -1)
        tokens[..., 0] = chain
        return Guesses(tokens, torch.where(is_scored, probs, self._unscored))

    def _best(
        self, logits: Tensor, positions: Tensor, temperatures: Tensor, seeds: Tensor
    ) -> tuple[Tensor, Tensor]:
        sharpness = torch.full_like(temperatures, SHARPNESS)
        top = noised_topk(
            logits, temperatures, seeds, positions, CHOICES, sharpness, self._use_fp64
        )
        # A padded row's logits may be NaN, and its token must still be a valid id.
        tokens = top.tokens.clamp(0, logits.shape[1] - 1)
        return tokens, top.log_probs.exp().nan_to_num(0.0)
