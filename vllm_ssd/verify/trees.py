"""Has the target verify drafts as trees, while the rest of vLLM sees chains.

A draft's nodes travel as draft tokens, and have consecutive KV slots. For the pass,
each gets the position of its depth and sees only its ancestors. Afterwards the accepted
path's KV moves into the first of those slots. Recurrent layers are in `recurrence`.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache, partial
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
from vllm_ssd.verify.shapes import ShapeTable
from vllm_ssd_kernels.coupled_accept import Accepted, coupled_accept
from vllm_ssd_kernels.keep_paths import Caches, keep_paths
from vllm_ssd_kernels.lay_out_trees import (
    DEPTH,
    PARENT,
    PATH,
    Batch,
    Rows,
    Sizes,
    Tables,
    lay_out_trees,
)
from vllm_ssd_kernels.tree_attention import TreeLayout, tree_attention

# Making a step's views takes as long as several launches, and its sizes recur.
_KEPT_VIEWS = 256


class _Step(NamedTuple):
    batch: InputBatch
    rows: Rows  # Those that are verified: each request's last token and its draft.
    is_mixed: bool  # The batch has other rows too, of prompts.


class Trees:
    def __init__(self, target: Target, states: RequestState) -> None:
        groups = target.groups
        self._groups, self._states = groups, states
        self._layers = {name for group in groups for name in group}
        requests, width = states.draft_tokens.shape
        self._device = device = states.draft_tokens.device
        self.shapes = ShapeTable(requests, width, device)
        self._step: _Step | None = None
        self._accepted: Accepted | None = None  # If the verifier saw the whole step.
        # [requests, K + 1]: the last step's accepted paths, if it had drafts.
        self.accepted_paths: Tensor | None = None

        # A CUDA graph reads the layout from where it lay at the capture. An even length
        # aligns every row of a table alike, so Triton compiles its readers once.
        rows = max(requests * (width + 1), target.max_tokens) // 2 * 2 + 2
        zeros = partial(torch.zeros, dtype=torch.int64, device=device)
        self._tables = Tables(
            zeros(len(Rows._fields), rows),
            zeros(2, rows),
            zeros(len(groups), rows, width + 1),
            zeros(len(groups), rows),
        )
        self._chain_positions = Rows(*self._tables.rows).chain_positions
        self._views = lru_cache(_KEPT_VIEWS)(partial(_views, self._tables))
        alike = defaultdict(list)
        for index, group in enumerate(groups):
            for layer in group.values():
                if not layer.kv_sharing_target_layer_name:  # Or it would move twice.
                    cache = layer.kv_cache
                    kind = cache.dtype, cache.shape[1:], cache.stride()
                    alike[index, kind].append(cache)
        self._caches = [
            (self._tables.kv_slots[key[0]], Caches(caches))
            for key, caches in alike.items()
        ]
        self._recurrence = None
        if target.recurrent:  # Its layers are slow to import.
            from vllm_ssd.verify.recurrence import Recurrence

            self._recurrence = Recurrence(
                target.recurrent, target.max_tokens, target.state_block_size
            )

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
        self._step = self._accepted = None
        if is_graph:  # All of its requests have as many rows, padding included.
            requests = batch.num_reqs_after_padding
            counts = [batch.num_tokens_after_padding // requests] * requests
        else:
            counts = np.diff(batch.cu_num_logits_np).tolist()
        sizes = Sizes(len(counts), max(counts), is_graph)
        # A head may ask for the metadata of its own layers alone.
        if sizes.most_rows <= 1 or self._layers.isdisjoint(metadata):
            return metadata

        starts = batch.cu_num_logits, batch.query_start_loc
        given = Batch(*self.shapes.of(batch), *starts, batch.positions, kv_slots)
        lay_out_trees(given, sizes, self._tables)
        total = sum(counts)
        rows, runs, slots = self._views(total, sizes.requests * sizes.groups_each)
        self._step = step = _Step(batch, rows, total < batch.num_tokens)

        mixed = None
        if step.is_mixed:
            (drafted,) = np.repeat(np.greater(counts, 1), counts).nonzero()
            drafted = async_tensor_h2d(drafted, device=self._device)
            mixed = _Mixed(rows.tokens, drafted, rows.tokens[drafted])
        ours = dict(metadata)  # A head's layers keep vLLM's.
        if self._recurrence:
            ours |= self._recurrence.prepare(rows.tokens, rows.parents, metadata)
        lengths = rows.shared_len, rows.own_len
        for group, (own_slots, written) in zip(self._groups, slots, strict=True):
            made: dict[int, _Attention] = {}  # Most layers share their metadata.
            for name in group:
                if id(theirs := metadata[name]) not in made:
                    # A backend may split vLLM's blocks, and so has its own table.
                    layout = TreeLayout(*runs, theirs.block_table, *lengths, own_slots)
                    made[id(theirs)] = _Attention(layout, written, mixed, theirs)
                ours[name] = made[id(theirs)]
        return ours

    def restore_positions(self, part: InputBatch) -> None:
        """After the pass, vLLM finds a request's first position from each row's index.
        `part` is the step's batch, or this rank's shard of it."""
        if not (step := self._step):
            return
        if step.is_mixed:
            step.batch.positions[step.rows.tokens] = step.rows.chain_positions
        else:  # Every row is in the table, so nothing has to be copied.
            positions = self._chain_positions[: len(step.batch.positions)]
            step.batch.positions = part.positions = positions

    def lineage(self, part: InputBatch, positions: Tensor) -> Tensor:
        """[2, rows]: each row's position in its tree, and its parent. `positions` are
        those of a chain."""
        if self._step and part is self._step.batch:
            return self._tables.rows[-2:, : len(positions)]
        indices = part.expanded_local_pos
        shapes = self.shapes.by_slot[part.expanded_idx_mapping, indices].long()
        return torch.stack((positions - indices + shapes[:, DEPTH], shapes[:, PARENT]))

    def paths(self, slots: Tensor, indices: Tensor) -> Tensor:
        """[rows, K]: the rows after the root down to each of these, and then 0."""
        return self.shapes.by_slot[slots, indices, PATH + 1 :]

    def note_accepted(self, part: InputBatch, accepted: Accepted) -> None:
        step = self._step
        if step and part is step.batch and len(accepted.counts) == part.num_reqs:
            self._accepted = accepted

    def keep_accepted(self) -> None:
        """Moves the accepted paths' KV and states to where a chain would have them."""
        step, self.accepted_paths = self._step, None
        if step and step.batch.num_draft_tokens:
            accepted = self._accepted or self._walk_again(step)
            self.accepted_paths, starts = accepted.paths, step.batch.cu_num_logits
            for kv_slots, caches in self._caches:
                keep_paths(caches, kv_slots, starts, accepted.paths)
            if self._recurrence:
                self._recurrence.keep(accepted, step.rows.positions[starts[:-1]])
        self._step = self._accepted = None

    def _walk_again(self, step: _Step) -> Accepted:
        """The verifier has seen the requests in chunks, or with batch-sharded sampling
        only some of them, or none. So the paths are found from the committed tokens."""
        batch, history = step.batch, self._states.all_token_ids.gpu
        self.restore_positions(batch)
        slots, width = batch.expanded_idx_mapping, self.shapes.width + 1
        # A row's sample is the token at the position after the row's own.
        after = step.rows.positions[: len(slots)] + 1
        # With another type than the verifier's, the kernel would be compiled again.
        committed = history[slots, after.clamp(max=history.shape[1] - 1)].long()
        inputs, starts = batch.input_ids[step.rows.tokens], batch.cu_num_logits
        return coupled_accept(committed, inputs, step.rows.parents, starts, width)


def _views(
    tables: Tables, rows: int, groups: int
) -> tuple[Rows, tuple[Tensor, Tensor], list[tuple[Tensor, Tensor]]]:
    """A step's part of the tables: its rows, its groups' starts and requests, and each
    KV group's slots."""
    runs = tables.groups[0, : groups + 1], tables.groups[1, :groups]
    slots = zip(tables.own_slots[:, :rows], tables.kv_slots[:, :rows], strict=True)
    return Rows(*tables.rows[:, :rows]), runs, list(slots)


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
