"""vLLM's `suffix` speculator, as a search of each request's own text on the device."""

import torch
from torch import Tensor
from vllm.config import VllmConfig

from vllm_ssd.compat.check import require, vllm_imports
from vllm_ssd.compat.heads import stock_config
from vllm_ssd.compat.runner import InputBatch, RequestState

with vllm_imports():
    from vllm.v1.worker.gpu.spec_decode.suffix.speculator import SuffixSpeculator

require(SuffixSpeculator, "propose", "scratch", "num_valid", "max_model_len")
require(RequestState, "last_sampled_tokens")


class Matcher:
    def __init__(
        self, config: VllmConfig, device: torch.device, states: RequestState
    ) -> None:
        # vLLM would share finished answers between all requests, whatever their salts.
        width = config.num_speculative_tokens
        alone = stock_config(config, width, suffix_decoding_corpus_tokens=0)
        self._suffix, self._states = SuffixSpeculator(alone, device, states), states
        self._columns = torch.arange(width, device=device)

    def find(self, batch: InputBatch, num_sampled: Tensor) -> tuple[Tensor, ...]:
        """For each request: the K tokens after its longest earlier match, how many of
        them are real, and that match's length. If the text ends before those K do, it
        is repeating itself, and is taken to go on so."""
        suffix, size = self._suffix, batch.num_reqs
        tokens = suffix.propose(
            batch,
            attn_metadata=None,
            slot_mappings=None,
            last_hidden_states=None,
            aux_hidden_states=None,
            num_sampled=num_sampled,
            num_rejected=None,
            last_sampled=self._states.last_sampled_tokens,
            next_prefill_tokens=None,
            temperature=None,
            seeds=None,
        )
        # Each entry packs a match's length above its position.
        lengths = suffix.scratch[:size].amax(1) // (suffix.max_model_len + 1)
        periods = suffix.num_valid[:size]
        tokens = tokens.gather(1, self._columns % periods.clamp(min=1)[:, None])
        # A prompt's multimodal placeholders may have ids that the embedding lacks.
        is_known = (tokens >= 0) & (tokens < self._states.vocab_size)
        return tokens, is_known.cumprod(1).sum(1) * (periods > 0), lengths
