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
from vllm_ssd.tree.compiled import compiled
from vllm_ssd.tree.drafts import ROW
from vllm_ssd.tree.matches import Matches
from vllm_ssd_kernels.gather_outcomes import COUNT, TOKENS, Texts, gather_outcomes


class Download:
    """A copy to the host, which a GPU makes once it has done the work before it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self._event = tensor.to("cpu", non_blocking=True), None
        if tensor.is_cuda:
            self._event = torch.cuda.Event()
            self._event.record()

    def is_done(self) -> bool:
        return self._event is None or self._event.query()


class ModelSource(Source):
    def __init__(
        self, states: RequestState, device: torch.device, proposer: Proposer
    ) -> None:
        super().__init__(states, device)
        self.proposer = proposer
        self._log: DrafterLog | None = None
        self._next_width = self._most
        # This compiles the loop, which a request must not wait for.
        nothing, none = np.zeros((0, 1), np.int64), np.zeros(0, np.int64)
        rows, chances = np.zeros((0, 1), ROW), nothing.astype(np.float32)
        _write_out(rows, none, none, nothing, nothing, chances)
        self._slots: dict[str, int] = {}  # By vLLM's id for the request.
        self._ids: dict[int, str] = {}
        # The slots of requests that want more than one token. Others never decode.
        self._drafted: set[int] = set()

    def rest(self, batch: InputBatch) -> None:
        self.proposer.rest(self._size_of(batch))
        self._choose_width()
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
        batch, proposer = outcome.batch, self.proposer
        download = self._download(outcome)
        self._remove(self._slots.keys() - self._states.req_id_to_index.keys())
        size = self._size_of(batch)
        proposer.expect(self._sampling(batch), size, width, download.is_done())
        self._choose_width()
        with gpu_sync_allowed():
            outcomes = self._wait_for(download)
            verified = self._verified(batch, outcomes)
        if draft.has_filler:
            last = [one[TOKENS + max(0, one[COUNT] - 1)] for one in outcomes]
            draft.tokens.T[:] = last
        requests, drafts, counts = proposer.propose([*verified.values()], size, width)
        _write_out(drafts.rows, counts, np.array([*verified], np.int64), *draft[:3])

        rows, trees, names = {}, {}, batch.req_ids
        for at, (index, request) in enumerate(zip(verified, requests, strict=True)):
            rows[names[index]] = len(request.draft)
            if request.branches and batch.has_structured_output_reqs:
                trees[names[index]] = request.draft["parent"].tolist()
            if draft.extras.size:
                parents = drafts.rows[at, : counts[at]]
                _copy_extras(request, parents, draft.extras[index])
        self._begin_verification(batch, rows, trees)

    def _remove(self, ids: Iterable[str]) -> None:
        for slot in (self._slots.pop(one) for one in ids if one in self._slots):
            del self._ids[slot]
            self._drafted.discard(slot)
            self.proposer.remove(slot)

    def _choose_width(self) -> None:
        self._next_width = self.proposer.next_width()
        if self._log:
            self._log.maybe_write(self.proposer.stats)

    def _begin_verification(
        self, batch: InputBatch, rows: dict[str, int], parents: dict[str, list[int]]
    ) -> None:
        self.feedback = SchedulerFeedback(
            self._next_width, batch.num_reqs, rows, parents
        )
        self.proposer.trace.begin("verify", requests=batch.num_reqs)

    def _sampling(self, batch: InputBatch) -> list[int]:
        """The slots of the requests that sample in this step, and will go on."""
        read = batch.num_computed_prefill_tokens_np + batch.num_scheduled_tokens
        slots = batch.idx_mapping_np[read >= batch.prefill_len_np].tolist()
        return [slot for slot in slots if slot in self._drafted]

    def _download(self, outcome: Outcome) -> Download:
        states, slots = self._states, outcome.batch.idx_mapping
        texts = Texts(states.all_token_ids.gpu, states.total_len.gpu, outcome.seeds)
        return Download(
            gather_outcomes(texts, slots, outcome.num_sampled, 1 + self._most)
        )

    def _wait_for(self, download: Download) -> list[list[int]]:
        """While a GPU verifies, the drafter's messages are taken in."""
        while not download.is_done():
            self.proposer.client.listen()
        return download.tensor.tolist()

    def _verified(
        self, batch: InputBatch, outcomes: list[list[int]]
    ) -> dict[int, Verified]:
        """By row of the batch, for the requests that have sampled."""
        verified, scheduled = {}, batch.num_draft_tokens_per_req
        drafted = [0] * batch.num_reqs if scheduled is None else scheduled.tolist()
        for row, slot in enumerate(batch.idx_mapping_np.tolist()):
            start, count, seed = outcomes[row][:TOKENS]
            if count and slot in self._drafted:
                tokens = outcomes[row][TOKENS : TOKENS + count]
                # Steps at width 0 were not looked at.
                if (known := len(self.proposer.requests[slot].tokens)) < start:
                    history = self._states.all_token_ids.gpu
                    tokens = history[slot, known:start].tolist() + tokens
                verified[row] = Verified(slot, tokens, count - 1, drafted[row], seed)
        return verified

    def _size_of(self, batch: InputBatch) -> StepSize:
        size = StepSize.of(batch)
        if not size.prompt_rows:
            return size
        left = batch.prefill_len_np - batch.num_computed_prefill_tokens_np
        ends = (left > 0) & (batch.num_scheduled_tokens >= left)
        ended = self._drafted.intersection(batch.idx_mapping_np[ends].tolist())
        return size._replace(ended_prompts=len(ended))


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
        extra = request.tree.extras.get(int(parent["key"]), b"")
        if len(extra) != floats.nbytes:
            return
        floats[:] = np.frombuffer(extra, np.float32)


@compiled
def _write_out(
    rows: np.ndarray,
    counts: np.ndarray,
    indices: np.ndarray,  # [drafts], each one's row of the batch
    tokens: np.ndarray,
    parents: np.ndarray,
    chances: np.ndarray,
) -> None:
    for at, index in enumerate(indices):
        for column in range(counts[at]):
            row = rows[at, 1 + column]
            tokens[index, column], parents[index, column] = row.token, row.parent
            chances[index, column] = row.chance / rows[at, row.parent].chance
