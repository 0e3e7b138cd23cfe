"""From a verification's tensors to the next drafts, with one host sync."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig

from vllm_ssd.compat.runner import (
    InputBatch,
    NewRequestData,
    RequestState,
    gpu_sync_allowed,
)
from vllm_ssd.config.placement import Placement
from vllm_ssd.control.width import SchedulerFeedback
from vllm_ssd.link.client import Drafters
from vllm_ssd.link.request import Request
from vllm_ssd.sources.model import launch
from vllm_ssd.sources.model.log import DrafterLog, say_choices
from vllm_ssd.sources.model.meter import Verified
from vllm_ssd.sources.model.proposer import Proposer
from vllm_ssd.sources.model.requests import request_of
from vllm_ssd.sources.source import HostDraft, Outcome, Source
from vllm_ssd.sources.speedup import StepSize
from vllm_ssd.trace import Trace
from vllm_ssd.tree.matches import Matches


class ModelSource(Source):
    def __init__(
        self, states: RequestState, device: torch.device, proposer: Proposer
    ) -> None:
        super().__init__(states, device)
        self.proposer = proposer
        self._log: DrafterLog | None = None
        self._depths = torch.arange(states.num_speculative_steps + 1, device=device)
        self._slots: dict[str, int] = {}  # By vLLM's id for the request.
        self._ids: dict[int, str] = {}
        # The slots of requests that want more than one token. Others never decode.
        self._drafted: set[int] = set()

    def rest(self, batch: InputBatch) -> None:
        self.proposer.trace.end("verify")
        self.proposer.rest(self._size_of(batch))
        self._begin_verification(batch, {}, {})

    def add(self, slot: int, new: NewRequestData, branches: bool) -> None:
        # Preemption calls no hook, so the slot or the id may still be in use here.
        self._remove([self._ids.get(slot, ""), new.req_id])
        if new.sampling_params.max_tokens != 1:
            self._drafted.add(slot)
        self._slots[new.req_id], self._ids[slot] = slot, new.req_id
        self.proposer.add(slot, request_of(new, slot, self._states, branches))

    def finish(self, ids: Iterable[str]) -> None:
        self._remove(ids)
        if not self._slots:
            self.proposer.trace.end("verify")

    def begin_serving(self) -> None:
        self.proposer.reset()
        self._log = DrafterLog()

    def is_idle(self) -> bool:
        return self.proposer.client.is_idle()

    def _fill(self, outcome: Outcome, width: int, draft: HostDraft) -> None:
        batch, (tokens, parents, chances, extras) = outcome.batch, draft
        self.proposer.trace.end("verify")
        self._remove(self._slots.keys() - self._states.req_id_to_index.keys())
        with gpu_sync_allowed():
            verified = self._verified(outcome)
        size, indices = self._size_of(batch), np.array(list(verified), np.int64)
        outcomes = list(verified.values())
        requests, drafts, counts = self.proposer.propose(outcomes, size, width)
        served = which, columns = np.nonzero(np.arange(width) < counts[:, None])
        places = indices[which], columns
        tokens[places], parents[places] = drafts.tokens[served], drafts.parents[served]
        chances[places] = drafts.chances[served] / drafts.parent_chances[served]

        rows, trees = {}, {}
        for at, (index, request) in enumerate(zip(verified, requests, strict=True)):
            rows[batch.req_ids[index]] = len(request.draft)
            if request.branches and batch.has_structured_output_reqs:
                trees[batch.req_ids[index]] = request.draft["parent"].tolist()
            if extras.size:
                _copy_extras(request, drafts.rows[at, : counts[at]], extras[index])
        self._begin_verification(batch, rows, trees)

    def _remove(self, ids: Iterable[str]) -> None:
        for slot in (self._slots.pop(one) for one in ids if one in self._slots):
            del self._ids[slot]
            self._drafted.discard(slot)
            self.proposer.remove(slot)

    def _begin_verification(
        self, batch: InputBatch, rows: dict[str, int], parents: dict[str, list[int]]
    ) -> None:
        width = self.proposer.next_width()
        self.feedback = SchedulerFeedback(width, batch.num_reqs, rows, parents)
        if self._log:
            self._log.maybe_write(self.proposer.stats)
        self.proposer.trace.begin("verify", requests=batch.num_reqs)

    def _verified(self, outcome: Outcome) -> dict[int, Verified]:
        """By row of the batch, for the requests that have sampled."""
        batch, num_sampled, seeds, _ = outcome
        slots, history = batch.idx_mapping, self._states.all_token_ids.gpu
        starts = (self._states.total_len.gpu[slots] - num_sampled)[:, None]
        columns = (starts + self._depths).clamp(max=history.shape[1] - 1)
        new = history[slots[:, None], columns]
        outcomes = torch.cat((starts, num_sampled[:, None], seeds[slots, None], new), 1)
        scheduled, verified = batch.num_draft_tokens_per_req, {}
        for row, (start, count, seed, *tokens) in enumerate(self._to_host(outcomes)):
            slot, tokens = int(batch.idx_mapping_np[row]), tokens[:count]
            if count and slot in self._drafted:
                # Steps at width 0 were not looked at.
                if (known := len(self.proposer.requests[slot].tokens)) < start:
                    tokens = history[slot, known:start].tolist() + tokens
                drafted = 0 if scheduled is None else int(scheduled[row])
                verified[row] = Verified(slot, tokens, count - 1, drafted, seed)
        return verified

    def _size_of(self, batch: InputBatch) -> StepSize:
        size = StepSize.of(batch)
        if not size.prompt_rows:
            return size
        left = batch.prefill_len_np - batch.num_computed_prefill_tokens_np
        ends = (left > 0) & (batch.num_scheduled_tokens >= left)
        ended = self._drafted.intersection(batch.idx_mapping_np[ends].tolist())
        return size._replace(ended_prompts=len(ended))

    def _to_host(self, tensor: Tensor) -> list[list[int]]:
        """While a GPU verifies, the drafter's messages are taken in."""
        copy = tensor.to("cpu", non_blocking=True)
        if tensor.is_cuda:
            done = torch.cuda.Event()
            done.record()
            while not done.query():
                self.proposer.client.listen()
        return copy.tolist()


class ConnectedSource(ModelSource):
    """Made from an engine's config. A subclass connects to the drafter."""

    def __init__(
        self,
        states: RequestState,
        device: torch.device,
        config: VllmConfig,
        where: Placement,
        proposer_class: type[Proposer],
    ) -> None:
        self._config, self._where = config, where
        proposer = proposer_class(
            self._connect(),
            config.speculative_config.ssd_options,
            launch.rule_setting(config, where),
            Matches(config.model_config.get_vocab_size()),
            Trace("target"),
            config.parallel_config.pipeline_parallel_size,
        )
        super().__init__(states, device, proposer)

    def end_warm_up(self, has_trees: bool) -> None:
        self.proposer.reset()
        say_choices(self._config, self._where, self.proposer, has_trees)

    def stats(self) -> dict[str, Any]:
        where = self._where
        own_gpu = where.gpu is not None and not (where.shares_gpu or where.is_guest)
        return self.proposer.stats() | {"drafter_gpus": int(own_gpu)}

    def _connect(self) -> Drafters:
        raise NotImplementedError


def _copy_extras(request: Request, parents: np.ndarray, extras: np.ndarray) -> None:
    """For a chain, as far as its tokens come from the drafter and not from a match."""
    for parent, floats in zip(parents, extras, strict=False):
        node = request.tree.nodes.get(int(parent["key"]))
        if not node or len(node.extra) != floats.nbytes:
            return
        floats[:] = np.frombuffer(node.extra, np.float32)
