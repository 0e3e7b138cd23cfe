"""From a verification's tensors to the next drafts, with one host sync."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from vllm_ssd.compat.runner import (
    InputBatch,
    NewRequestData,
    RequestState,
    async_tensor_h2d,
    gpu_sync_allowed,
)
from vllm_ssd.sources.model.proposer import Proposer, Verified
from vllm_ssd.sources.model.requests import request_of
from vllm_ssd.verify.shapes import chain_parents, shapes_of
from vllm_ssd.worker.notes import Served


class LookUp:
    def __init__(
        self, proposer: Proposer, states: RequestState, device: torch.device
    ) -> None:
        self.proposer, self._states, self._device = proposer, states, device
        self._depths = torch.arange(states.num_speculative_steps + 1, device=device)
        self._slots: dict[str, int] = {}  # By vLLM's id for the request.
        self._ids: dict[int, str] = {}

    def add(self, slot: int, new: NewRequestData, branches: bool) -> None:
        # Preemption calls no hook, so the slot or the id may still be in use here.
        self.finish([self._ids.get(slot, ""), new.req_id])
        self._slots[new.req_id], self._ids[slot] = slot, new.req_id
        self.proposer.add(slot, request_of(new, slot, self._states, branches))

    def finish(self, ids: Iterable[str]) -> None:
        for slot in (self._slots.pop(one) for one in ids if one in self._slots):
            del self._ids[slot]
            self.proposer.remove(slot)

    def serve(
        self,
        batch: InputBatch,
        num_sampled: Tensor,  # [requests]; 0 in the middle of a prompt
        seeds: Tensor,  # [slots]
        width: int,
    ) -> Served:
        self.finish(self._slots.keys() - self._states.req_id_to_index.keys())
        with gpu_sync_allowed():
            verified = self._verified(batch, num_sampled, seeds)
        rows = batch.num_tokens * (not batch.has_prefill)
        drafts, counts = self.proposer.propose(list(verified.values()), width, rows)
        return Served(np.array(list(verified), dtype=np.int64), drafts, counts)

    def tokens(self, served: Served, requests: int) -> Tensor:
        """[requests, K]: each request's draft, then -1."""
        rows, drafts, counts = served
        tokens = np.full((requests, len(self._depths) - 1), -1)
        is_served = np.arange(drafts.tokens.shape[1]) < counts[:, None]
        tokens[rows, : is_served.shape[1]] = np.where(is_served, drafts.tokens, -1)
        return async_tensor_h2d(tokens, device=self._device)

    def shapes(self, served: Served, requests: int) -> Tensor:
        """As `shapes_of` gives them. Filler hangs from the row before it."""
        rows, drafts, counts = served
        parents = chain_parents(requests, len(self._depths) - 1)
        chain = np.arange(drafts.parents.shape[1])
        is_served = chain < counts[:, None]
        parents[rows, : len(chain)] = np.where(is_served, drafts.parents, chain)
        return async_tensor_h2d(shapes_of(parents), device=self._device)

    def parents(self) -> dict[str, list[int]]:
        """By vLLM's id, for each request that may have a tree."""
        return {
            self._ids[slot]: one.draft["parent"].tolist()
            for slot, one in self.proposer.requests.items()
            if one.branches
        }

    def _verified(
        self, batch: InputBatch, num_sampled: Tensor, seeds: Tensor
    ) -> dict[int, Verified]:
        """By row of the batch, for the requests that have sampled."""
        slots, history = batch.idx_mapping, self._states.all_token_ids.gpu
        starts = (self._states.total_len.gpu[slots] - num_sampled)[:, None]
        columns = (starts + self._depths).clamp(max=history.shape[1] - 1)
        new = history[slots[:, None], columns]
        outcomes = torch.cat((starts, num_sampled[:, None], seeds[slots, None], new), 1)
        scheduled, verified = batch.num_draft_tokens_per_req, {}
        for row, (start, count, seed, *tokens) in enumerate(self._to_host(outcomes)):
            if count:
                slot, tokens = int(batch.idx_mapping_np[row]), tokens[:count]
                # Steps at width 0 were not looked at.
                if (known := len(self.proposer.requests[slot].tokens)) < start:
                    tokens = history[slot, known:start].tolist() + tokens
                drafted = 0 if scheduled is None else int(scheduled[row])
                verified[row] = Verified(slot, tokens, count - 1, drafted, seed)
        return verified

    def _to_host(self, tensor: Tensor) -> list[list[int]]:
        """While a GPU verifies, the drafter's messages are taken in."""
        copy = tensor.to("cpu", non_blocking=True)
        if tensor.is_cuda:
            done = torch.cuda.Event()
            done.record()
            while not done.query():
                self.proposer.client.listen()
        return copy.tolist()
