"""Has vLLM's penalties and bad words follow the paths of a tree.

Their kernels take a row's history to be its request's text and then the rows before it.
So here each row is handed to them as a request of its own, with its path in its text.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from vllm_ssd.compat.check import overrides, require, vllm_imports

with vllm_imports():
    from vllm.v1.worker.gpu.sample import bad_words, logit_bias, penalties

require(penalties, "apply_penalties")
require(bad_words, "apply_bad_words")
require(logit_bias, "LogitBiasState")
require(
    penalties.PenaltiesState,
    *("repetition_penalty", "frequency_penalty", "presence_penalty", "use_penalty"),
    *("prompt_bin_mask", "output_bin_counts"),
)
require(
    bad_words.BadWordsState,
    *("bad_word_token_ids", "bad_word_offsets", "num_bad_words", "req_states"),
)

# Each takes a count for every token of the vocabulary, outside vLLM's memory profile.
_ROWS_AT_ONCE = 48


@contextmanager
def along_paths(sampler: Any, paths: Any) -> Iterator[None]:
    """`paths(slots, indices)` gives [rows, width]: for each row, the indices within its
    request of the nodes down to it, and then 0."""
    theirs = sampler.logits_processors
    sampler.logits_processors = [
        _FORMS[type(one)](one, paths) if type(one) in _FORMS else one for one in theirs
    ]
    try:
        yield
    finally:
        sampler.logits_processors = theirs


def follows_paths(processor: Any) -> bool:
    """Any other logits processor may read a draft as a chain, even one of vLLM's own.

    Biases depend on a row's position alone, and the other two have forms here.
    """
    return type(processor) in (logit_bias.LogitBiasState, *_FORMS)


class _AlongPaths:
    def __init__(self, state: Any, paths: Any) -> None:
        self._state, self._paths = state, paths

    def _rows(self, ctx: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Each row's slot and number, its path's tokens, and which are real."""
        slots, indices = ctx.expanded_idx_mapping, ctx.expanded_local_pos
        rows = torch.arange(len(slots), dtype=slots.dtype, device=slots.device)
        paths = self._paths(slots, indices).long()
        tokens = ctx.input_ids[(rows - indices)[:, None] + paths]
        is_real = (paths > 0) & (tokens >= 0)
        return slots, rows, tokens * is_real, is_real


@overrides(penalties.PenaltiesState)
class _Penalties(_AlongPaths):
    def apply(self, logits: Tensor, ctx: Any) -> Tensor:
        state = self._state
        if not state.use_penalty[ctx.idx_mapping_np].any():
            return logits
        whole = logits, *self._rows(ctx)
        for part in zip(*(one.split(_ROWS_AT_ONCE) for one in whole), strict=True):
            some, slots, rows, tokens, is_real = part
            counts = state.output_bin_counts[slots]
            penalties.apply_penalties(
                *(some, rows - rows[:1], ctx.input_ids, torch.zeros_like(rows)),
                state.repetition_penalty.gpu[slots],
                state.frequency_penalty.gpu[slots],
                state.presence_penalty.gpu[slots],
                state.prompt_bin_mask[slots],
                counts.scatter_add_(1, tokens.long(), is_real.to(counts.dtype)),
            )
        return logits


@overrides(bad_words.BadWordsState)
class _BadWords(_AlongPaths):
    def apply(self, logits: Tensor, ctx: Any) -> Tensor:
        state, requests = self._state, self._state.req_states
        if most := int(state.num_bad_words.np[ctx.idx_mapping_np].max()):
            slots, rows, tokens, is_real = self._rows(ctx)
            words, ends = state.bad_word_token_ids.gpu, requests.total_len.gpu[slots]
            # No word reaches further back than all of them are long together.
            reach = words.shape[1]
            columns = ends[:, None] + torch.arange(-reach, 0, device=ends.device)
            before = requests.all_token_ids.gpu[slots[:, None], columns.clamp(min=0)]
            answers_at = (requests.prompt_len.gpu[slots] - ends + reach).clamp(min=0)
            bad_words.apply_bad_words(
                *(logits, rows, words[slots], state.bad_word_offsets.gpu[slots]),
                state.num_bad_words.gpu[slots],
                torch.cat((before, tokens.to(before.dtype)), dim=1),
                *(answers_at, reach + is_real.sum(dim=1, dtype=ends.dtype)),
                *(ctx.input_ids, torch.zeros_like(ctx.expanded_local_pos)),
                most,
            )
        return logits


_FORMS = {penalties.PenaltiesState: _Penalties, bad_words.BadWordsState: _BadWords}
