"""Hands vLLM what is known of a draft: its confidences, or its distributions."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig

from vllm_ssd.compat.runner import (
    DraftLogitsCache,
    InputBatch,
    async_tensor_h2d,
    get_tp_group,
)
from vllm_ssd.config.options import RATIO_SUPPORT
from vllm_ssd.tree.drafts import Drafts


class Served(NamedTuple):
    rows: np.ndarray  # Of the batch, one for each draft.
    drafts: Drafts
    counts: np.ndarray  # Of each draft's tokens that the target verifies.


class Confidences:
    """For adaptive verification. Only the first rank knows what was served."""

    def __init__(self, config: VllmConfig, device: torch.device) -> None:
        shape = config.scheduler_config.max_num_seqs, config.num_speculative_tokens
        self.values = torch.zeros(shape, device=device)  # By row of the batch.

    def update(self, served: Served | None, batch: InputBatch, tokens: Tensor) -> None:
        host = np.zeros(tokens.shape, dtype=np.float32)
        if served:
            rows, drafts, counts = served
            steps = drafts.chances / drafts.parent_chances.clip(1e-30)
            is_served = np.arange(steps.shape[1]) < counts[:, None]
            host[rows, : steps.shape[1]] = steps * is_served
        self.values[: batch.num_reqs] = _shared(host, tokens.device)


class Distributions:
    """For the ratio test. A token that the draft did not draw is a point mass."""

    def __init__(self, config: VllmConfig, device: torch.device) -> None:
        shape = config.scheduler_config.max_num_seqs, config.num_speculative_tokens
        vocab_size = config.model_config.get_vocab_size()
        self.cache = DraftLogitsCache(
            *shape, vocab_size, dtype=torch.float32, fill=0.0, device=device
        )

    def update(self, served: Served | None, batch: InputBatch, tokens: Tensor) -> None:
        host = np.zeros((*tokens.shape, 2, RATIO_SUPPORT), dtype=np.float32)
        host[..., 0, :] = -1
        if served:
            rows, drafts, counts = served
            for row, path, count in zip(rows, drafts.paths, counts, strict=True):
                for depth, node in enumerate(path[:count]):
                    host[row, depth] = node.support
        ids, logits = _shared(host, tokens.device).unbind(2)
        ids = torch.where(ids < 0, tokens.clamp(min=0)[..., None], ids.long())
        values, slots = self.cache.values, batch.idx_mapping.long()
        depths = torch.arange(tokens.shape[1], device=tokens.device)
        starts = (slots[:, None] * len(depths) + depths) * values.shape[2]
        values.index_fill_(0, slots, -torch.inf)
        # An id may be repeated, as padding.
        places = (starts[..., None] + ids).flatten()
        values.view(-1).scatter_reduce_(0, places, logits.flatten(), "amax")


def _shared(host: np.ndarray, device: torch.device) -> Tensor:
    return get_tp_group().broadcast(async_tensor_h2d(host, device=device))
