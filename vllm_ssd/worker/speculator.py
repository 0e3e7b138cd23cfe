"""The speculator: what vLLM's model runner calls after each verification."""

import logging
import weakref
from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode, VllmConfig

from vllm_ssd.compat.runner import (
    BaseSpeculator,
    InputBatch,
    NewRequestData,
    RequestState,
    get_tp_group,
    is_warm_up,
)
from vllm_ssd.compat.sampler import choose_verifier_with
from vllm_ssd.link.client import DrafterClient
from vllm_ssd.link.messages import Sampling
from vllm_ssd.link.supervisor import Supervisor
from vllm_ssd.options import Options
from vllm_ssd.trace import Trace
from vllm_ssd.worker import checks, launch, verifier
from vllm_ssd.worker.cores import TargetCores
from vllm_ssd.worker.look_up import HostLookUp, make_look_up
from vllm_ssd.worker.notes import Notes, note_words
from vllm_ssd.worker.placement import place

logger = logging.getLogger("vllm.ssd")


class SSDSpeculator(BaseSpeculator):
    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        checks.check_engine(vllm_config)
        choose_verifier_with(verifier.verifier_class)
        spec = vllm_config.speculative_config
        options = Options.parse(spec.speculator_options)
        self.rejection_sampler_cls = verifier.verifier_class(spec)
        self._notes = None
        if words := note_words(vllm_config, options):
            self._notes = Notes(vllm_config, words, device)
            self.draft_logits = self._notes.draft_logits
            self.draft_token_confidence_probs = self._notes.confidences
        self.enable_adaptive_verification = spec.enable_adaptive_verification
        self._states, self._serving = req_states, False
        self._draft_len: int = vllm_config.num_speculative_tokens
        self._placement = place(
            options.draft_device, launch.describe_host(vllm_config, device)
        )
        ranks = vllm_config.parallel_config.local_world_size
        self._cores = TargetCores(self._placement, ranks, options.borrow_cores)
        self._restore_cores = weakref.finalize(self, self._cores.restore)
        self._link: HostLookUp | None = None
        if get_tp_group().rank_in_group != 0:
            return  # The first rank owns the drafter, and broadcasts its drafts.

        load = launch.load_message(vllm_config, options, self._placement)
        env = launch.environment(self._placement)
        self._supervisor = Supervisor(load, env, self._placement.cores)
        self._close = weakref.finalize(self, self._supervisor.close)
        self._trace, self._verifying = Trace("target"), False
        client = DrafterClient(self._supervisor, options, load.vocab_size, self._trace)
        self._link = make_look_up(client, req_states, device)
        if self._placement.shares_gpu:
            logger.warning(
                "The SSD drafter does not have %s to itself. Unless CUDA MPS is on, "
                "processes take turns on a GPU, and cannot overlap their work.",
                self._placement,
            )
            self._supervisor.wait_until_started()

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        """The last call before vLLM serves. Until now both models loaded at once."""
        if self._link:
            drafter = self._supervisor.wait_until_started()
            logger.info(
                "SSD drafter (pid %d) is ready on %s, with %s.",
                drafter.pid,
                self._placement,
                drafter.ready.memory,
            )
            self._cores.borrow_when(self._link.client.drafter_is_idle)
        self._cores.borrow(False)

    def capture(self) -> None:
        pass

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        if not (self._serving or is_warm_up(new_req_data)):
            self._serving = True
            self.reset_state()
        self._cores.borrow(True)  # A prompt costs the target far more than the draft.
        if self._link and (params := new_req_data.sampling_params):
            sampling = Sampling(
                float(params.temperature),
                None if params.seed is None else int(params.seed),
                int(params.top_k) if 0 < params.top_k < self._states.vocab_size else 0,
                float(params.top_p),
                float(params.min_p),
            )
            # vLLM's warm-up requests do not come from the scheduler, which stamps this.
            scope = getattr(new_req_data, "ssd_scope", b"")
            self._link.add(req_index, new_req_data.prefill_token_ids, sampling, scope)

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        if self._link:
            running = self._states.req_id_to_index.items()
            slots = {slot for req_id, slot in running if req_id not in finished_req_ids}
            self._link.keep_only(slots)
            if not slots:
                self._end_verification()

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
        num_speculative_tokens: int | None = None,
        **unused: Any,
    ) -> Tensor:
        """[requests, K]: each request's draft, then filler."""
        # Filler must be a valid id: -1 would crash the target's embedding.
        last = last_sampled[input_batch.idx_mapping]
        if dummy_run:
            return last.repeat(1, self._draft_len)
        self._cores.borrow(False)
        if self._link is None:
            drafts = last.new_empty(input_batch.num_reqs, self._draft_len)
        else:
            self._end_verification()
            # Preemption calls no hook: the request is just gone from its slot.
            self._link.keep_only(self._states.index_to_req_id.keys())
            wanted = (
                self._draft_len
                if num_speculative_tokens is None
                else num_speculative_tokens
            )
            drafts = self._link.drafts(input_batch, num_sampled, last, seeds, wanted)
            self._trace.begin("verify", requests=input_batch.num_reqs)
            self._verifying = True
        if self._notes and num_speculative_tokens != 0:
            self._notes.update(self._link.client if self._link else None, input_batch)
        prefilled = (
            input_batch.num_computed_prefill_tokens_np
            + input_batch.num_scheduled_tokens
        )
        self._cores.borrow(bool((prefilled < input_batch.prefill_len_np).any()))
        return get_tp_group().broadcast(drafts)

    def stats(self) -> dict[str, Any] | None:
        own_gpu = self._placement.gpu is not None and not self._placement.shares_gpu
        placed = {"drafter_gpus": int(own_gpu)}
        return self._link.stats() | placed if self._link else None

    def reset_state(self) -> None:
        """vLLM's warm-up requests are over, and do not count."""
        if self._link:
            self._link.reset()

    def shutdown(self) -> None:
        if self._link:
            self._close()
            self._link.close()
        self._restore_cores()
        super().shutdown()

    def _end_verification(self) -> None:
        if self._verifying:
            self._trace.end("verify")
            self._verifying = False
