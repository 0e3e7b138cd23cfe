"""Gives vLLM's ratio test the distribution that each draft token was drawn from."""

import torch
from vllm.config import VllmConfig

from vllm_ssd.compat.runner import DraftLogitsCache, InputBatch
from vllm_ssd.drafter.model.draws import LIKELIEST
from vllm_ssd.sources.source import Draft, Wanted


class Distributions:
    wanted = Wanted(extras=2 * LIKELIEST)  # Token ids, and then their logits.

    def __init__(self, config: VllmConfig, device: torch.device) -> None:
        shape = config.scheduler_config.max_num_seqs, config.num_speculative_tokens
        vocab_size = config.model_config.get_vocab_size()
        self.cache = DraftLogitsCache(
            *shape, vocab_size, dtype=torch.float32, fill=0.0, device=device
        )

    def update(self, draft: Draft, batch: InputBatch) -> None:
        """A match's token or filler is a point mass, and so is a token whose
        distribution is not sound. The ratio test is exact with either."""
        assert draft.extras is not None
        values, slots = self.cache.values, batch.idx_mapping.long()
        tokens = draft.tokens.clamp(min=0)[..., None]
        ids, logits = draft.extras.chunk(2, dim=2)
        is_sound = (ids >= 0) & (ids < values.shape[2]) & (logits < torch.inf)
        was_drawn = (ids == tokens) & (logits > -torch.inf)
        is_known = is_sound.all(2, keepdim=True) & was_drawn.any(2, keepdim=True)
        ids = torch.where(is_known, ids.long(), tokens)
        logits = torch.where(is_known, logits, 0.0)
        depths = torch.arange(tokens.shape[1], device=tokens.device)
        starts = (slots[:, None] * len(depths) + depths) * values.shape[2]
        values.index_fill_(0, slots, -torch.inf)
        # An id may be repeated, as padding.
        places = (starts[..., None] + ids).flatten()
        values.view(-1).scatter_reduce_(0, places, logits.flatten(), "amax")
