"""The speculator for a standalone draft model, which runs in another process."""

import weakref
from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode, VllmConfig

from vllm_ssd.compat.check import overrides
from vllm_ssd.compat.runner import (
    BaseSpeculator,
    InputBatch,
    NewRequestData,
    RequestState,
    get_tp_group,
)
from vllm_ssd.config.placement import place
from vllm_ssd.sources.source import Draft, Outcome, Wanted
from vllm_ssd.worker import parts
from vllm_ssd.worker.cores import TargetCores
from vllm_ssd.worker.host import describe_host
from vllm_ssd.worker.speculator import Speculator


@overrides(BaseSpeculator)
class ModelSpeculator(Speculator):
    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        super().__init__(vllm_config, device, req_states)
        spec = self._spec

        # vLLM's adaptive verification and its ratio test read these attributes.
        self.enable_adaptive_verification = spec.enable_adaptive_verification
        self._wanted = Wanted(chances=spec.enable_adaptive_verification)
        self.draft_token_confidence_probs = req_states.draft_tokens.float()
        self._distributions = parts.distributions(vllm_config, device)
        if self._distributions:
            self.draft_logits = self._distributions.cache
            self._wanted = self._distributions.wanted

        is_first = get_tp_group().rank_in_group == 0
        host = describe_host(vllm_config, device, may_book=is_first)
        where = place(spec.ssd_options.draft_device, host)
        ranks = vllm_config.parallel_config.local_world_size
        self._cores = TargetCores(where, ranks, where.borrows(spec.ssd_options))
        self._restore_cores = weakref.finalize(self, self._cores.restore)
        if is_first:
            self.source = parts.make_source(req_states, device, vllm_config, where)

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        """The last call before vLLM serves. Until now both models loaded at once."""
        self.source.wait_until_started()
        self._cores.borrow_when(self.source.is_idle)
        self._cores.borrow(False)

    def capture(self) -> None:
        pass

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        self._cores.borrow(True)  # A prompt costs the target far more than the draft.
        super().add_request(req_index, new_req_data)

    def propose(
        self,
        input_batch: InputBatch,
        attn_metadata: Any,
        slot_mappings: Any,
        last_hidden_states: Any,
        aux_hidden_states: Any,
        num_sampled: Tensor,  # [requests]; 0 in the middle of a prompt
        num_rejected: Tensor,
        last_sampled: Tensor,  # [slots, 1]
        next_prefill_tokens: Tensor,
        temperature: Tensor,
        seeds: Tensor,  # [slots]
        dp_sync_state: Any = None,
        dummy_run: bool = False,
        *,
        num_speculative_tokens: int | None = None,
        **unused: Any,
    ) -> Tensor:
        """[requests, K]: each request's draft, then filler."""
        batch = input_batch
        width = (
            self._width if num_speculative_tokens is None else num_speculative_tokens
        )
        if dummy_run:
            return self._no_drafts(batch, last_sampled)
        if self._rests(batch, width):
            self._cores.borrow(True)
            self.source.rest(batch)
            return self._no_drafts(batch, last_sampled)

        self._cores.borrow(False)
        tokens = self._draft(Outcome(batch, num_sampled, seeds), width)
        prefilled = batch.num_computed_prefill_tokens_np + batch.num_scheduled_tokens
        self._cores.borrow(bool((prefilled < batch.prefill_len_np).any()))
        return tokens

    def shutdown(self) -> None:
        super().shutdown()
        self._restore_cores()

    def _hand_over(self, draft: Draft, batch: InputBatch) -> None:
        super()._hand_over(draft, batch)
        if draft.chances is not None:
            self.draft_token_confidence_probs[: batch.num_reqs] = draft.chances
        if self._distributions:
            self._distributions.update(draft, batch)
