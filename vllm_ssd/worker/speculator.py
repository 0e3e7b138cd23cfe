"""What vLLM's model runner calls after each verification, whatever drafts."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig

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
from vllm_ssd.compat.target import Target
from vllm_ssd.config import checks
from vllm_ssd.sources.source import Draft, Outcome, Source, Wanted
from vllm_ssd.verify.shape import Shape
from vllm_ssd.worker import parts

logger = logging.getLogger("vllm.ssd")


@overrides(BaseSpeculator)
class Speculator(BaseSpeculator):
    """A subclass gives the first rank its `source`, and has `propose` call `_draft`."""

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
        self._wanted, self.source = Wanted(), Source(req_states, device)

    @contextmanager
    def around_warm_up(self, worker: Any) -> Iterator[None]:
        require_verifier(worker, parts.verifier_class(self._spec))
        cache = worker.vllm_config.cache_config
        if (size := Target(worker).state_bytes) and not cache.use_replayssm:
            logger.info(
                "Each request reserves %d recurrent states of %.1f MiB on this rank. "
                "A lower num_speculative_tokens fits more requests.",
                *(self._width + 1, size / 2**20),
            )
        with self._shape.checked(worker, self._states):
            yield
        self.source.end_warm_up(bool(self._shape.trees))

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        super().add_request(req_index, new_req_data)
        # vLLM's warm-up requests do not come from the scheduler, which stamps this.
        # On CUDA some follow `around_warm_up`, and nothing trims their drafts.
        self._is_serving = hasattr(new_req_data, "ssd_scope")
        if self._is_serving and not self._has_served:
            self._has_served = True
            self.source.begin_serving()
        if trees := self._shape.trees:
            trees.shapes.reset(req_index)
        if params := new_req_data.sampling_params:
            branches = trees and self._is_serving and self._shape.can_branch(params)
            self.source.add(req_index, new_req_data, bool(branches))

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        super().on_requests_finished(finished_req_ids)
        self.source.finish(finished_req_ids)

    def shutdown(self) -> None:
        self.source.close()
        if self._shape.trees:
            self._shape.trees.release()
        super().shutdown()

    def _rests(self, batch: InputBatch, width: int) -> bool:
        """Whether this step verified no draft, and none is wanted for the next."""
        return not width and batch.num_draft_tokens_per_req is None

    def _no_drafts(self, batch: InputBatch, last_sampled: Tensor) -> Tensor:
        return last_sampled[batch.idx_mapping].repeat(1, self._width)

    def _draft(self, outcome: Outcome, width: int) -> Tensor:
        """[requests, K]: each request's draft, then filler."""
        wanted = self._wanted._replace(
            shapes=bool(self._shape.trees),
            # Unless the scheduler trims it off, -1 would crash the target's embedding.
            filler=not (self._trims and self._is_serving),
        )
        own, share = self.source.draft(outcome, width, wanted), get_tp_group().broadcast
        draft = Draft._make(part if part is None else share(part) for part in own)
        self._hand_over(draft, outcome.batch)
        return draft.tokens

    def _hand_over(self, draft: Draft, batch: InputBatch) -> None:
        """Put what the next verification needs where it will look."""
        if (trees := self._shape.trees) and draft.shapes is not None:
            trees.shapes.put(batch, draft.shapes)
