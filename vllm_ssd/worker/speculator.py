"""The speculator: what vLLM's model runner calls after each verification."""

import logging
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
from vllm_ssd.config.options import AUTO_BUDGET, Options
from vllm_ssd.control.width import Wish
from vllm_ssd.sources.model import launch
from vllm_ssd.sources.model.drafters import OwnDrafter, SharedDrafters
from vllm_ssd.sources.model.look_up import LookUp
from vllm_ssd.sources.model.proposer import Proposer
from vllm_ssd.trace import Trace
from vllm_ssd.tree.matches import Matches
from vllm_ssd.verify import verifier
from vllm_ssd.verify.shape import Shape
from vllm_ssd.verify.trees import Trees
from vllm_ssd.worker.cores import TargetCores
from vllm_ssd.worker.log import PeriodicLog, say_choices
from vllm_ssd.worker.notes import Confidences, Distributions, Served
from vllm_ssd.worker.placement import place

logger = logging.getLogger("vllm.ssd")


@overrides(BaseSpeculator)
class SSDSpeculator(BaseSpeculator):
    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        checks.check_engine(vllm_config)
        choose_verifier_with(verifier.verifier_class)
        send_feedback()
        spec = vllm_config.speculative_config
        options = Options.parse(spec.speculator_options)
        self.rejection_sampler_cls = verifier.verifier_class(spec)
        self._shape, self._states = Shape(vllm_config, options), req_states
        self._notes: Confidences | Distributions | None = None
        if options.verify == "ratio":
            self._notes = Distributions(vllm_config, device)
            self.draft_logits = self._notes.cache
        elif spec.enable_adaptive_verification:
            self._notes = Confidences(vllm_config, device)
            self.draft_token_confidence_probs = self._notes.values
        self.enable_adaptive_verification = spec.enable_adaptive_verification
        self._width: int = vllm_config.num_speculative_tokens
        self._trims = spec.speculator_config.trims(vllm_config)
        self._serving = self._has_served = False
        self._wish: Wish | None = None
        # The first rank owns the drafter, and broadcasts its drafts.
        is_first = get_tp_group().rank_in_group == 0
        host = launch.describe_host(vllm_config, device, may_book=is_first)
        self._placement = where = place(options.draft_device, host)
        ranks = vllm_config.parallel_config.local_world_size
        self._cores = TargetCores(where, ranks, where.borrows(options))
        self._restore_cores = weakref.finalize(self, self._cores.restore)
        self._look_up: LookUp | None = None  # It stays None on the other ranks.
        if not is_first:
            return

        kind = SharedDrafters if where.is_guest else OwnDrafter
        self._drafter = kind(vllm_config, options, where)
        self._client = self._drafter.client
        self._close = weakref.finalize(self, self._drafter.close)
        self._trace, self._verifying = Trace("target"), False
        setting = launch.rule_setting(vllm_config, options, where)
        matches = Matches(vllm_config.model_config.get_vocab_size())
        stages = vllm_config.parallel_config.pipeline_parallel_size
        proposer = Proposer(
            self._client, options, setting, matches, self._trace, stages
        )
        self._config, self._options, self._shares = vllm_config, options, setting.share
        self._look_up, self._log = LookUp(proposer, req_states, device), PeriodicLog()
        if self._placement.shares_gpu:
            logger.warning(
                "The SSD drafter does not have %s to itself. Unless CUDA MPS is on, "
                "processes take turns on a GPU, and cannot overlap their work.",
                self._placement,
            )
            self._drafter.wait_until_started()

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        """The last call before vLLM serves. Until now both models loaded at once."""
        if self._look_up:
            self._drafter.wait_until_started()
            self._cores.borrow_when(self._client.is_idle)
        self._cores.borrow(False)

    @contextmanager
    def around_warm_up(self, worker: Any) -> Iterator[None]:
        require_verifier(worker, self.rejection_sampler_cls)
        with self._shape.checked(worker, self._states):
            yield
        self.reset_state()
        if self._look_up:
            self._say_choices()

    def capture(self) -> None:
        pass

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        # vLLM's warm-up requests do not come from the scheduler, which stamps this.
        # On CUDA some follow `reset_state`, and nothing trims their drafts.
        self._serving = hasattr(new_req_data, "ssd_scope")
        if self._serving and not self._has_served:
            self._has_served = True
            self.reset_state()
        self._cores.borrow(True)  # A prompt costs the target far more than the draft.
        if trees := self._shape.trees:
            trees.reset(req_index)
        if self._look_up and (params := new_req_data.sampling_params):
            branches = bool(trees and self._serving and self._shape.can_branch(params))
            self._look_up.add(req_index, new_req_data, branches)

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        if self._look_up:
            self._look_up.finish(finished_req_ids)
            if not self._look_up.proposer.requests:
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
            self._rest(batch)
            return last.repeat(1, self._width)

        if trees := self._shape.trees:
            trees.keep_accepted()
        self._cores.borrow(False)
        served, tokens = None, last.new_empty(batch.num_reqs, self._width)
        if self._look_up:
            self._end_verification()
            served = self._look_up.serve(batch, num_sampled, seeds, width)
            tokens = self._look_up.tokens(served, batch.num_reqs)
            self._begin_step(batch, served)
        tokens = get_tp_group().broadcast(tokens)
        if trees:
            trees.shapes[batch.idx_mapping] = self._shapes(trees, served, batch)
        if not (self._trims and self._serving):
            # Filler must be a valid id: -1 would crash the target's embedding.
            tokens = torch.where(tokens < 0, last, tokens)
        if self._notes and width:
            self._notes.update(served, batch, tokens)
        prefilled = batch.num_computed_prefill_tokens_np + batch.num_scheduled_tokens
        self._cores.borrow(bool((prefilled < batch.prefill_len_np).any()))
        return tokens

    def feedback(self) -> Wish | None:
        """What the scheduler gets with this step's output."""
        return self._wish

    def stats(self) -> dict[str, Any] | None:
        where = self._placement
        own_gpu = where.gpu is not None and not (where.shares_gpu or where.is_guest)
        placed = {"drafter_gpus": int(own_gpu)}
        return self._look_up.proposer.stats() | placed if self._look_up else None

    def sleep(self) -> None:
        if self._look_up:
            self._drafter.sleep()

    def wake_up(self) -> None:
        if self._look_up:
            self._drafter.wake()

    def load_draft(self, model: str) -> str | None:
        """Gives the error, if there is one."""
        return self._drafter.load(model) if self._look_up else None

    def reset_state(self) -> None:
        """vLLM's warm-up requests are over, and do not count."""
        if self._look_up:
            self._look_up.proposer.reset()
            self._client.counters.reset()
            self._log = PeriodicLog()

    def shutdown(self) -> None:
        if self._look_up:
            self._close()
            self._client.listen()  # It finds the drafter gone, and closes the link.
        self._restore_cores()
        if self._shape.trees:
            self._shape.trees.release()
        super().shutdown()

    def _say_choices(self) -> None:
        options, spec = self._options, self._config.speculative_config
        steers = spec.speculator_config.steers(self._config)
        is_priced = self._shares and options.fallback == "auto"
        self._client.listen()
        chosen = {
            "draft_device": str(self._placement),
            "shape": "tree" if self._shape.trees else "chain",
            "overlap": "where it pays" if is_priced else "always",
            "budget": f"up to {AUTO_BUDGET} nodes",
            "fallback": "waits and rows as they pay" if steers else "waits as they pay",
            "draft_threshold": "none",
            "timeout_ms": f"{1000 * self._client.patience(self._width):.0f} at first",
        }
        say_choices(options, self._width, chosen)

    def _shapes(self, trees: Trees, served: Served | None, batch: InputBatch) -> Tensor:
        if self._look_up and served:
            shapes = self._look_up.shapes(served, batch.num_reqs)
        else:
            shapes = torch.empty_like(trees.shapes[: batch.num_reqs])
        return get_tp_group().broadcast(shapes)

    def _rest(self, batch: InputBatch) -> None:
        """No sync and no work for each request, so that it costs what plain does."""
        self._cores.borrow(True)
        if self._look_up:
            self._end_verification()
            self._look_up.proposer.rest(batch.num_tokens * (not batch.has_prefill))
            self._begin_step(batch, None)

    def _begin_step(self, batch: InputBatch, served: Served | None) -> None:
        assert self._look_up
        rows, parents = {}, {}
        if served:
            pairs = zip(served.rows.tolist(), served.counts.tolist(), strict=True)
            rows = {batch.req_ids[row]: count for row, count in pairs}
            if batch.has_structured_output_reqs:
                parents = self._look_up.parents()
        width = self._look_up.proposer.rule.width(batch.num_reqs)
        self._wish = Wish(width, batch.num_reqs, rows, parents)
        if self._serving:  # The times of the warm-up would mislead.
            self._log.maybe_write(self._look_up.proposer.stats)
        self._trace.begin("verify", requests=batch.num_reqs)
        self._verifying = True

    def _end_verification(self) -> None:
        if self._verifying:
            self._trace.end("verify")
            self._verifying = False
