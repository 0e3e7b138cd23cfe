"""Hands vLLM what the drafter noted: draft distributions, or confidences."""

import math

import numpy as np
import torch
from vllm.config import VllmConfig

from vllm_ssd.compat.runner import (
    DraftLogitsCache,
    InputBatch,
    async_tensor_h2d,
    get_tp_group,
)
from vllm_ssd.link.client import DrafterClient
from vllm_ssd.link.notes import IDS, LOG_PROB, LOGITS, LONG, SHORT
from vllm_ssd.options import Options

_GUESS_LOG_PROB = math.log(0.3)  # Of an n-gram's token, which has no note.


def note_words(config: VllmConfig, options: Options) -> int:
    """0 where the worker needs only the tokens."""
    if options.verify == "ratio":
        return LONG
    return SHORT if config.speculative_config.enable_adaptive_verification else 0


class Notes:
    def __init__(self, config: VllmConfig, words: int, device: torch.device) -> None:
        self._words, self._device = words, device
        shape = config.scheduler_config.max_num_seqs, config.num_speculative_tokens
        self.confidences = torch.zeros(shape, device=device)  # By row of the batch.
        self.draft_logits: DraftLogitsCache | None = None  # By slot.
        if words == LONG:
            vocab_size = config.model_config.get_vocab_size()
            self.draft_logits = DraftLogitsCache(
                *shape, vocab_size, dtype=torch.float32, fill=0.0, device=device
            )

    def update(self, client: DrafterClient | None, batch: InputBatch) -> None:
        """For the drafts just served. Only the first rank has a client."""
        shape = batch.num_reqs, self.confidences.shape[1], self._words
        host = np.zeros(shape, dtype=np.float32)
        if client:
            for rows, slot in zip(host, batch.idx_mapping_np.tolist(), strict=True):
                _fill(rows, *client.served(slot))
        notes = get_tp_group().broadcast(async_tensor_h2d(host, device=self._device))
        self.confidences[: batch.num_reqs] = notes[..., LOG_PROB].exp()
        if self.draft_logits:
            values, slots = self.draft_logits.values, batch.idx_mapping.long()
            depths = torch.arange(shape[1], device=self._device)
            starts = (slots[:, None] * shape[1] + depths) * values.shape[2]
            places = (starts[..., None] + notes[..., IDS].long()).flatten()
            values.index_fill_(0, slots, -torch.inf)
            # An id may be repeated, as padding.
            values.view(-1).scatter_reduce_(
                0, places, notes[..., LOGITS].flatten(), "amax"
            )


def _fill(
    rows: np.ndarray, filler: int, draft: list[int], notes: list[np.ndarray]
) -> None:
    """A token that was not drawn from the draft model is a point mass."""
    rows[:, LOG_PROB], rows[:, IDS] = -np.inf, filler
    for row, token in zip(rows, draft, strict=False):
        row[LOG_PROB], row[IDS] = _GUESS_LOG_PROB, token
    for row, note in zip(rows, notes, strict=False):
        row[:] = note
