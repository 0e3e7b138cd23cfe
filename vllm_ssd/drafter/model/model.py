"""One pass of the draft model, the same on a CPU and on a GPU.

The cache holds the pool's blocks, and then one slot for each node. A graph's rows are
padded at the front, so that its nodes are always its last rows.
"""

import time
from collections.abc import Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor

from vllm_ssd.drafter import sizes
from vllm_ssd.drafter.constraints.constrainer import NO_EDITS, Edits
from vllm_ssd.drafter.kv.blocks import BlockTable
from vllm_ssd.drafter.model import draws
from vllm_ssd.drafter.model.engine import DraftEngine
from vllm_ssd.drafter.model.graphs import Graphs
from vllm_ssd.drafter.model.sequences import SequencePass
from vllm_ssd.drafter.rows import Draws, Rows, pack
from vllm_ssd.drafter.sizes import BLOCK_SIZE
from vllm_ssd.link.messages import Load
from vllm_ssd.tree.grower import tree_depth
from vllm_ssd_kernels.tree_attention import GROUP_ROWS, TreeLayout

_GPU_ROWS = (8, 32, 64, 128, 256)  # Besides a whole pass.
_CPU_ROWS = (1, 2, 3, 4, 6, 8, 10, 12, 16, 20, 24, 32)  # A longer pass has no graph.
_GRAPH_MOVES = (16, 64, 256)
_MAX_NODES = 256  # In one pass.


class DraftModel:
    def __init__(self, load: Load, engine: DraftEngine) -> None:
        self._load, self.engine = load, engine
        self._depth, self.max_tokens = tree_depth(load.width), engine.max_tokens
        self.max_nodes = min(self.max_tokens, _MAX_NODES)
        quarter = engine.num_blocks // 4
        node_blocks = min(sizes.node_count(load) // BLOCK_SIZE, quarter)
        self.num_blocks = engine.num_blocks - node_blocks  # Of the pool.
        # The forest's first `num_slots` indices are the roots' parents, and have no KV.
        self._first_slot = self.num_blocks * BLOCK_SIZE - load.num_slots

        # Whether a node can share a pass with its parent, or with committed tokens.
        self.mixes_rows, self._sequences = engine.has_tree_attention, None
        if not self.mixes_rows:
            each = sizes.scratch_blocks(load.width)
            self.max_nodes = max(1, min(self.max_nodes, quarter // each))
            self.num_blocks -= self.max_nodes * each
            self._sequences = SequencePass(
                engine, self.num_blocks, each, self._first_slot
            )
        max_len = min(engine.max_len, (self.num_blocks - 2) * BLOCK_SIZE)
        on_cpu = engine.device.type == "cpu"
        self.limits = sizes.limits(load, node_blocks * BLOCK_SIZE, max_len, on_cpu)
        kind = engine.graph_kind if self.mixes_rows else None
        self._graphs = Graphs(engine.device, kind)
        self._sizes: list[int] = []  # The rows that a pass is padded to.
        if kind == "CPU":
            self._sizes = [n for n in _CPU_ROWS if n <= self.max_tokens]
        elif kind or (self.mixes_rows and not on_cpu):
            # Even without graphs, a GPU would compile its kernels for each new size.
            self._sizes = [n for n in _GPU_ROWS if n < self.max_tokens]
            self._sizes.append(self.max_tokens)
        self.table = BlockTable(load.num_slots, max_len)
        self._table = torch.from_numpy(self.table.blocks).to(engine.device, copy=True)

    def describe(self) -> str:
        gib, tokens = self.engine.kv_bytes / 2**30, (self.num_blocks - 1) * BLOCK_SIZE
        text = (
            f"{gib:.2f} GiB of KV cache ({tokens:,} tokens), for contexts of up to "
            f"{self.limits.max_len:,} tokens"
        )
        if self._graphs.kind:
            return f"{text}, and its pass in {self._graphs.kind} graphs"
        return text if self.mixes_rows else f"{text}, and without tree attention"

    def read(
        self, rows: Rows, drawn: Draws, edits: Edits | None = None
    ) -> tuple[np.ndarray, ...]:
        """For each node: its children's tokens, their probabilities, and whatever else
        `_draw` gives."""
        nodes, count = len(rows.depths), self.limits.children
        for tree in self.table.take_changed():
            self._table[tree] = torch.from_numpy(self.table.blocks[tree])
        if self._sequences:
            found = self._head_alone(
                self._sequences.run(rows, self.table), drawn, edits
            )
        elif edits or self.engine.graph_kind == "CPU":
            # The output layer runs outside the graph, since edits vary in size, and on
            # a CPU Python looks up each row's noise.
            inputs = self._inputs(rows, drawn)[:2]
            is_padded = len(inputs[1]) in self._sizes
            hidden = self._graphs.run(self._body, (), inputs, is_padded)
            found = self._head_alone(hidden, drawn, edits)
        else:
            inputs = self._inputs(rows, drawn)
            found = self._graphs.run(self._pass, (drawn.cuts,), inputs)
        columns = found.cpu().numpy()[found.shape[0] - nodes :]
        if not nodes and self.engine.device.type != "cpu":
            torch.accelerator.synchronize()  # Or the pass would seem to take no time.
        tokens, probs = columns[:, :count], columns[:, count : 2 * count]
        return tokens.astype(np.int64), probs.astype(float), columns[:, 2 * count :]

    def keep(self, nodes: np.ndarray, slots: np.ndarray) -> None:
        """Copy these nodes' KV into these slots of the pool."""
        pairs, most = np.stack((nodes + self._first_slot, slots)), _GRAPH_MOVES[-1]
        for start in range(0, len(nodes), most):
            part = pairs[:, start : start + most].copy()
            part = _padded(part, self._size(part.shape[1], _GRAPH_MOVES))
            self._graphs.run(self.engine.copy_slots, (), [part])

    def reload(self, model: str) -> None:
        self.engine.reload(model)
        # A GPU's new weights replace the old in place, but a CPU's are packed anew.
        if self.engine.device.type == "cpu":
            self._graphs.clear()
            self.warm_up()

    def warm_up(self) -> float:
        """Run each kind of pass on the null block. Gives the slowest's seconds.

        The largest graph is captured first, so that the others fit in its memory.
        """
        for size in self._sizes[::-1] or (self.max_nodes, 1):
            # Edited logits are float32, so a GPU compiles a kernel for each of these.
            for edits, cuts in product((None, NO_EDITS), (True, False)):
                self.dry_run(size, min(size, self.max_nodes), cuts, edits=edits)
        if self.engine.graph_kind == "CPU" and not self._graphs.kind:
            self._sizes = []  # This model cannot be replayed, so padding gains nothing.
        for size in reversed(_GRAPH_MOVES):
            self.keep(np.full(size, self._load.num_slots), np.zeros(size, np.int64))
        for size in (1, 2, self.max_tokens):  # A backend may have a kernel for each.
            self.dry_run(size, 0)
        began = time.monotonic()
        self.dry_run(self.max_tokens, 0)
        return time.monotonic() - began

    def dry_run(
        self,
        count: int,
        nodes: int,
        cuts: bool = False,
        context: int = 0,
        edits: Edits | None = None,
    ) -> None:
        """A pass of tree 0 that keeps nothing. Its last rows are nodes."""
        zeros = np.zeros(count, dtype=np.int64)
        positions = np.arange(count) % self.limits.max_len * (nodes == 0) + context
        paths = np.full((nodes, self._depth), self._load.num_slots)
        rows = Rows(zeros, zeros, positions, zeros[nodes:], paths, zeros[:nodes])
        drawn = np.zeros((5, nodes), np.int64), np.full((3, nodes), 0.5, np.float32)
        self.read(rows, Draws(*drawn, cuts and nodes > 0), edits)

    def _size(self, count: int, graph_sizes: Sequence[int]) -> int:
        if not self._sizes:
            return count
        return next((size for size in graph_sizes if size >= count), count)

    def _inputs(self, rows: Rows, drawn: Draws) -> list[np.ndarray]:
        size = self._size(len(rows.trees), self._sizes)
        logit_rows = min(size, self.max_nodes) if self._sizes else len(rows.depths)
        packed = pack(tuple(rows), size, self._first_slot)
        return [
            *packed,
            _padded(drawn.integers, logit_rows),
            _padded(drawn.floats, logit_rows),
        ]

    def _pass(
        self,
        cuts: bool,
        columns: Tensor,
        own_slots: Tensor,
        integers: Tensor,
        floats: Tensor,
    ) -> Tensor:
        return self._head(cuts, self._body(columns, own_slots), integers, floats)

    def _body(self, columns: Tensor, own_slots: Tensor) -> Tensor:
        tokens, positions, slots, shared_len, own_len, _, owners = columns[:, :-1]
        # A tree has a run of committed tokens and one of nodes, and padding has one.
        groups = min(len(tokens), 2 * len(self._table) + 1 + len(tokens) // GROUP_ROWS)
        runs = columns[5, : groups + 1], owners[:groups]
        layout = TreeLayout(*runs, self._table, shared_len, own_len, own_slots)
        return self.engine.run_trees(tokens, positions, slots, layout)

    def _head_alone(self, hidden: Tensor, drawn: Draws, edits: Edits | None) -> Tensor:
        integers, floats, *tensors = (
            torch.from_numpy(array.copy()).to(hidden.device)
            for array in (*drawn[:2], *(edits or ()))
        )
        return self._head(drawn.cuts, hidden, integers, floats, *tensors)

    def _head(
        self,
        cuts: bool,
        hidden: Tensor,
        integers: Tensor,
        floats: Tensor,
        *edits: Tensor,
    ) -> Tensor:
        """Draw children for as many of the last rows as have sampling parameters."""
        if not integers.shape[1]:
            return torch.zeros(0, 2 * self.limits.children)
        logits = self.engine.logits(hidden[-integers.shape[1] :])
        logits = logits[:, : self._load.vocab_size]
        if edits:
            logits = draws.edited(logits, self._load.vocab_size, *edits)
        return self._draw(logits, draws.Samplings(*integers, *floats), cuts)

    def _draw(self, logits: Tensor, samplings: draws.Samplings, cuts: bool) -> Tensor:
        count, use_fp64 = self.limits.children, self._load.use_fp64_gumbel
        return draws.coupled(logits, samplings, count, cuts, use_fp64)


def _padded(array: np.ndarray, size: int) -> np.ndarray:
    """With zeros at the front of its last axis."""
    if array.shape[-1] == size:
        return array
    padded = np.zeros((*array.shape[:-1], size), dtype=array.dtype)
    padded[..., size - array.shape[-1] :] = array
    return padded
