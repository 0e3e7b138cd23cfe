"""Has the target verify drafts as trees, while the rest of vLLM sees chains.

A draft's nodes travel as draft tokens, and have consecutive KV slots. For the pass,
each gets the position of its depth and sees only its ancestors. Afterwards the accepted
path's KV moves into the first of those slots. Recurrent layers are in `recurrence`.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_ssd.compat.attention import (
    CustomAttention,
    scoring_of,
    write_cache,
    writes_cache_in_attention,
)
from vllm_ssd.compat.runner import InputBatch, RequestState, async_tensor_h2d
from vllm_ssd.compat.target import Target
from vllm_ssd.verify.shapes import DEPTH, PARENT, PATH, chain_parents, shapes_of
from vllm_ssd_kernels.coupled_accept import coupled_accept
from vllm_ssd_kernels.keep_paths import Caches, keep_paths
from vllm_ssd_kernels.tree_attention import GROUP_ROWS, TreeLayout, tree_attention


class _Step(NamedTuple):
    """The rows that are verified: each request's last token and its draft."""

    batch: InputBatch
    rows: Tensor  # [rows], of the batch
    owners: Tensor  # [rows], each one's request slot
    shapes: Tensor  # [rows, columns]
    positions: Tensor  # [rows], as vLLM gave them
    kv_slots: Tensor  # [KV groups, rows]


class Trees:
    def __init__(self, target: Target, states: RequestState) -> None:
        groups = target.groups
        self._groups, self._states = groups, states
        self._layers = {name for group in groups for name in group}
        requests, width = states.draft_tokens.shape
        self._device = device = states.draft_tokens.device
        self._chain = torch.from_numpy(shapes_of(chain_parents(1, width))).to(device)
        self.shapes = self._chain.repeat(requests, 1, 1)  # By request slot.
        self._step: _Step | None = None
        # [requests, K + 1]: the last step's accepted paths, if it had drafts.
        self.accepted_paths: Tensor | None = None

        # A CUDA graph reads the layout from where it lay at the capture.
        rows = requests * (width + 1)
        self._runs = torch.zeros(2, rows + 1, dtype=torch.int64, device=device)
        self._lengths = torch.zeros_like(self._runs)
        self._own_slots = self._runs.new_zeros(len(groups), rows, width + 1)
        self._kv_slots = self._runs.new_zeros(len(groups), rows)
        alike = defaultdict(list)
        for index, group in enumerate(groups):
            for layer in group.values():
                if not layer.kv_sharing_target_layer_name:  # Or it would move twice.
                    cache = layer.kv_cache
                    kind = cache.dtype, cache.shape[1:], cache.stride()
                    alike[index, kind].append(cache)
        self._caches = [(key[0], Caches(caches)) for key, caches in alike.items()]
        self._recurrence = None
        if target.recurrent:  # Its layers are slow to import.
            from vllm_ssd.verify.recurrence import Recurrence

            self._recurrence = Recurrence(
                target.recurrent, target.max_tokens, target.state_block_size
            )

    def reset(self, slot: int) -> None:
        """A new request has no draft yet, but vLLM may pad its prompt as if it had."""
        self.shapes[slot] = self._chain[0]

    def release(self) -> None:
        """The runner may outlive a shutdown, and must not keep the KV cache alive."""
        self._groups, self._caches, self._recurrence = [], [], None

    def prepare(
        self,
        batch: InputBatch,
        metadata: dict[str, Any],
        kv_slots: Tensor,  # [KV groups, tokens]
        is_graph: bool,
    ) -> dict[str, Any]:
        """Just before the pass. If it has drafts, the layers get tree attention."""
        self._step = None
        if is_graph:  # All of its requests have as many rows, padding included.
            requests = batch.num_reqs_after_padding
            counts = np.full(requests, batch.num_tokens_after_padding // requests)
            ends = counts.cumsum()
        else:
            counts = np.diff(batch.cu_num_logits_np)
            ends = batch.query_start_loc_np[1 : batch.num_reqs + 1]
        # A head may ask for the metadata of its own layers alone.
        if counts.max() <= 1 or metadata.keys().isdisjoint(self._layers):
            return metadata

        host, groups = _index_rows(counts, ends, batch.idx_mapping_np)
        indexed = async_tensor_h2d(host, device=self._device)
        self._runs[:, : groups + 1] = indexed[5:, : groups + 1]
        rows, roots, indices, owners, is_real = indexed[:5, :-1]
        shapes, positions = self.shapes[owners, indices].long(), batch.positions[rows]
        shared_len, own_len = self._lengths[:, : len(rows)]
        torch.mul(batch.positions[roots], is_real, out=shared_len)
        torch.add(shapes[:, DEPTH], 1, out=own_len)
        batch.positions[rows] = shared_len + shapes[:, DEPTH]
        kv_slots = kv_slots.clamp(min=0)  # Padding goes to the null block.
        own_slots = self._own_slots[:, : len(rows)]
        own_slots.copy_(kv_slots[:, roots[:, None] + shapes[:, PATH:]])
        written = self._kv_slots[:, : len(rows)].copy_(kv_slots[:, rows])
        self._step = _Step(batch, rows, owners, shapes, positions, written)

        runs = self._runs[0, : groups + 1], self._runs[1, :groups]
        mixed = None
        if len(rows) < batch.num_tokens:
            (drafted,) = np.repeat(counts > 1, counts).nonzero()
            drafted = async_tensor_h2d(drafted, device=self._device)
            mixed = _Mixed(rows, drafted, rows[drafted])
        ours: dict[str, Any] = {}
        if self._recurrence:
            ours = self._recurrence.prepare(rows, shapes[:, PARENT], metadata)
        for index, group in enumerate(self._groups):
            made: dict[int, _Attention] = {}  # Most layers share their metadata.
            for name in group:
                if id(theirs := metadata[name]) not in made:
                    # A backend may split vLLM's blocks, and so has its own table.
                    table, slots = theirs.block_table, own_slots[index]
                    layout = TreeLayout(*runs, table, shared_len, own_len, slots)
                    made[id(theirs)] = _Attention(layout, written[index], mixed, theirs)
                ours[name] = made[id(theirs)]
        return metadata | ours  # A head's layers keep vLLM's.

    def restore_positions(self) -> None:
        """vLLM's verifier finds a request's first position from each row's index."""
        if step := self._step:
            step.batch.positions[step.rows] = step.positions

    def lineage(self, slots: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
        shapes = self.shapes[slots, indices, :PATH].int()
        return shapes[:, PARENT], shapes[:, DEPTH]

    def paths(self, slots: Tensor, indices: Tensor) -> Tensor:
        """[rows, K]: the rows after the root down to each of these, and then 0."""
        return self.shapes[slots, indices, PATH + 1 :]

    def keep_accepted(self) -> None:
        """Moves the accepted paths' KV and states to where a chain would have them.

        Each rank finds the paths from the committed tokens, since with batch-sharded
        sampling its verifier has seen only some of the requests.
        """
        step, self._step, self.accepted_paths = self._step, None, None
        if not (step and step.batch.num_draft_tokens):
            return
        batch, history = step.batch, self._states.all_token_ids.gpu
        # A row's sample is the token at the position after the row's own.
        after = self._lengths[:, : len(step.rows)].sum(0)
        committed = history[step.owners, after.clamp(max=history.shape[1] - 1)]
        inputs, starts = batch.input_ids[step.rows], batch.cu_num_logits
        parents, width = step.shapes[:, PARENT], self.shapes.shape[1]
        accepted = coupled_accept(committed, inputs, parents, starts, width)
        self.accepted_paths = paths = accepted.paths
        for group, caches in self._caches:
            keep_paths(caches, step.kv_slots[group], starts, paths)
        if self._recurrence:
            self._recurrence.keep(accepted, step.positions[starts[:-1]])


def _index_rows(
    counts: np.ndarray, ends: np.ndarray, slots: np.ndarray
) -> tuple[np.ndarray, int]:
    """[7, rows + 1], and the number of tree attention's groups.

    For each verified row: its place in the batch, its root's, its index within its
    request, that request's slot, and whether it is more than padding. Then for each
    group: its first row, and its request.
    """
    requests = np.repeat(np.arange(len(counts)), counts)
    indices = np.arange(len(requests)) - (counts.cumsum() - counts)[requests]
    roots, is_real = (ends - counts)[requests], requests < len(slots)
    table = np.zeros((7, len(requests) + 1), dtype=np.int64)
    owners = slots.take(requests, mode="clip")
    table[:5, :-1] = roots + indices, roots, indices, owners, is_real
    (starts,) = (indices % GROUP_ROWS == 0).nonzero()
    table[5:, : len(starts)] = starts, requests[starts]
    table[5, len(starts)] = len(requests)
    return table, len(starts)


class _Mixed(NamedTuple):
    """Where the trees are, in a batch that also holds prompts."""

    rows: Tensor  # The verified rows. A prompt's last is among them.
    drafted: Tensor  # Which of those belong to a request with a draft.
    drafted_rows: Tensor


@dataclass
class _Attention(CustomAttention):
    layout: TreeLayout
    kv_slots: Tensor  # [rows]
    mixed: _Mixed | None
    backend_metadata: Any  # The metadata that vLLM made.

    def attend(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Tensor,
        output: Tensor,
    ) -> None:
        count, args = len(self.layout.own_len), (cache, self.layout, scoring_of(layer))
        if self.mixed is None:
            if writes_cache_in_attention(layer):
                write_cache(layer, cache, self.kv_slots, key[:count], value[:count])
            tree_attention(query[:count], *args, output[:count])
        else:  # The backend serves the prompts, and its other rows are replaced.
            inputs = layer, query, key, value, cache, self.backend_metadata
            layer.impl.forward(*inputs, output=output)
            rows, drafted, drafted_rows = self.mixed
            verified = torch.empty_like(output[:count])
            tree_attention(query[rows], *args, verified)
            # A prompt's row may see more than ours would, as within an image.
            output[drafted_rows] = verified[drafted]
