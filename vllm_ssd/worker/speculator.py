"""The speculator: what vLLM's model runner calls after each verification."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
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
    send_feedback,
)
from vllm_ssd.compat.sampler import choose_verifier_with, require_verifier
from vllm_ssd.config import checks
from vllm_ssd.config.placement import place
from vllm_ssd.sources.source import Draft, Outcome, Source, Wanted
from vllm_ssd.verify.shape import Shape
from vllm_ssd.worker import parts
from vllm_ssd.worker.cores import TargetCores
from vllm_ssd.worker.host import describe_host


@overrides(BaseSpeculator)
class SSDSpeculator(BaseSpeculator):
    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        checks.check_engine(vllm_config)
        choose_verifier_with(parts.verifier_class)
        send_feedback()
        self._spec = spec = vllm_config.speculative_config
        self._shape, self._states = Shape(vllm_config), req_states
        self._width: int = vllm_config.num_speculative_tokens
        self._trims = spec.speculator_config.trims(vllm_config)
        self._is_serving = self._has_served = False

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
        self.source = Source(req_states, device)
        if is_first:
            self.source = parts.make_source(req_states, device, vllm_config, where)

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        """The last call before vLLM serves. Until now both models loaded at once."""
        self.source.wait_until_started()
        self._cores.borrow_when(self.source.is_idle)
        self._cores.borrow(False)

    @contextmanager
    def around_warm_up(self, worker: Any) -> Iterator[None]:
        require_verifier(worker, parts.verifier_class(self._spec))
        with self._shape.checked(worker, self._states):
            yield
        self.source.end_warm_up(bool(self._shape.trees))

    def capture(self) -> None:
        pass

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        # vLLM's warm-up requests do not come from the scheduler, which stamps this.
        # On CUDA some follow `around_warm_up`, and nothing trims their drafts.
        self._is_serving = hasattr(new_req_data, "ssd_scope")
        if self._is_serving and not self._has_served:
            self._has_served = True
            self.source.begin_serving()
        self._cores.borrow(True)  # A prompt costs the target far more than the draft.
        if trees := self._shape.trees:
            trees.reset(req_index)
        if params := new_req_data.sampling_params:
            branches = trees and self._is_serving and self._shape.can_branch(params)
            self.source.add(req_index, new_req_data, bool(branches))

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        self.source.finish(finished_req_ids)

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
        batch, last = input_batch, last_sampled[input_batch.idx_mapping]
        width = (
            self._width if num_speculative_tokens is None else num_speculative_tokens
        )
        if dummy_run:
            return last.repeat(1, self._width)
        if not width and batch.num_draft_tokens_per_req is None:
            self._cores.borrow(True)
            self.source.rest(batch)
            return last.repeat(1, self._width)

        if trees := self._shape.trees:
            trees.keep_accepted()
        self._cores.borrow(False)
        wanted = self._wanted._replace(shapes=bool(trees))
        own = self.source.draft(Outcome(batch, num_sampled, seeds), width, wanted)
        share = get_tp_group().broadcast
        draft = Draft._make(part if part is None else share(part) for part in own)
        if not (self._trims and self._is_serving):
            # Filler must be a valid id: -1 would crash the target's embedding.
            filled = torch.where(draft.tokens < 0, last, draft.tokens)
            draft = draft._replace(tokens=filled)
        self._hand_over(draft, batch)
        prefilled = batch.num_computed_prefill_tokens_np + batch.num_scheduled_tokens
        self._cores.borrow(bool((prefilled < batch.prefill_len_np).any()))
        return draft.tokens

    def shutdown(self) -> None:
        self.source.close()
        self._restore_cores()
        if self._shape.trees:
            self._shape.trees.release()
        super().shutdown()

    def _hand_over(self, draft: Draft, batch: InputBatch) -> None:
        """Put what the next verification needs where it will look."""
        if (trees := self._shape.trees) and draft.shapes is not None:
            trees.shapes[batch.idx_mapping] = draft.shapes
        if draft.chances is not None:
            self.draft_token_confidence_probs[: batch.num_reqs] = draft.chances
        if self._distributions:
            self._distributions.update(draft, batch)
