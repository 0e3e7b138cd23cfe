"""Has the target verify drafts as trees, while the rest of vLLM sees chains.

A draft's nodes travel as draft tokens, and have consecutive KV slots. For the pass,
each gets the position of its depth and sees only its ancestors. Afterwards the accepted
path's KV moves into the first of those slots.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_ssd.compat.attention import CustomAttention, writes_cache_in_attention
from vllm_ssd.compat.runner import InputBatch, RequestState, async_tensor_h2d
from vllm_ssd.verify.shapes import DEPTH, PARENT, PATH, chain_parents, shapes_of
from vllm_ssd_kernels.coupled_accept import coupled_accept
from vllm_ssd_kernels.keep_paths import Caches, keep_paths
from vllm_ssd_kernels.paged import write_slots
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
    def __init__(
        self,
        groups: Sequence[dict[str, Any]],  # The layers of each KV group, by name.
        states: RequestState,
    ) -> None:
        self._groups, self._states = groups, states
        self._layers = {name for group in groups for name in group}
        requests, width = states.draft_tokens.shape
        self._device = device = states.draft_tokens.device
        self._chain = torch.from_numpy(shapes_of(chain_parents(1, width))).to(device)
        self.shapes = self._chain.repeat(requests, 1, 1)  # By request slot.
        self._step: _Step | None = None

        # A CUDA graph reads the layout from where it lay at the capture.
        rows = requests * (width + 1)
        self._runs = torch.zeros(2, rows + 1, dtype=torch.int64, device=device)
        self._lengths = torch.zeros_like(self._runs)
        self._own_slots = self._runs.new_zeros(len(groups), rows, width + 1)
        self._kv_slots = self._runs.new_zeros(len(groups), rows)
        alike = defaultdict(list)
        for index, group in enumerate(groups):
            for cache in (layer.kv_cache for layer in group.values()):
                alike[index, cache.shape[1:], cache.stride()].append(cache)
        self._caches = [(key[0], Caches(caches)) for key, caches in alike.items()]

    def reset(self, slot: int) -> None:
        """A new request has no draft yet, but vLLM may pad its prompt as if it had."""
        self.shapes[slot] = self._chain[0]

    def release(self) -> None:
        """The runner may outlive a shutdown, and must not keep the KV cache alive."""
        self._groups, self._caches = [], []

    def prepare(
        self,
        batch: InputBatch,
        metadata: dict[str, Any],
        tables: Sequence[Tensor],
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
        tree_rows = None if len(rows) >= batch.num_tokens else rows
        ours = {}
        for index, group in enumerate(self._groups):
            layout = TreeLayout(
                *runs, tables[index], shared_len, own_len, own_slots[index]
            )
            for name in group:
                ours[name] = _Attention(
                    layout, written[index], tree_rows, metadata[name]
                )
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

    def keep_accepted(self) -> Tensor | None:
        """Moves the accepted paths' KV, and gives those paths, if there were drafts.

        Each rank finds them from the committed tokens, since with batch-sharded
        sampling its verifier has seen only some of the requests.
        """
        step, self._step = self._step, None
        if not (step and step.batch.num_draft_tokens):
            return None
        batch, history = step.batch, self._states.all_token_ids.gpu
        # A row's sample is the token at the position after the row's own.
        after = self._lengths[:, : len(step.rows)].sum(0)
        committed = history[step.owners, after.clamp(max=history.shape[1] - 1)]
        inputs, starts = batch.input_ids[step.rows], batch.cu_num_logits
        parents, width = step.shapes[:, PARENT], self.shapes.shape[1]
        paths = coupled_accept(committed, inputs, parents, starts, width).paths
        for group, caches in self._caches:
            keep_paths(caches, step.kv_slots[group], starts, paths)
        return paths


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


@dataclass
class _Attention(CustomAttention):
    layout: TreeLayout
    kv_slots: Tensor  # [rows]
    rows: Tensor | None  # The verified ones, if the batch has others.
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
        layout, rows, count = self.layout, self.rows, len(self.layout.own_len)
        args = cache, layout, layer.impl.scale, layer.sliding_window
        if rows is None:
            if writes_cache_in_attention(layer):
                write_slots(cache, self.kv_slots, key[:count], value[:count])
            tree_attention(query[:count], *args, output[:count])
        else:  # The backend serves the prompts, and its other rows are replaced.
            inputs = layer, query, key, value, cache, self.backend_metadata
            layer.impl.forward(*inputs, output=output)
            verified = torch.empty_like(output[:count])
            tree_attention(query[rows], *args, verified)
            output[rows] = verified
