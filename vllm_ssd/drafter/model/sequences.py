"""A pass on vLLM's own backend, for models that tree attention cannot serve.

Each node becomes a sequence. It shares its request's full blocks, and has scratch
blocks with a copy of the rest: the last block's tokens, and then its ancestors.
"""

import numpy as np
import torch
from torch import Tensor

from vllm_ssd.drafter.kv.blocks import BlockTable
from vllm_ssd.drafter.model.engine import DraftEngine
from vllm_ssd.drafter.rows import Rows
from vllm_ssd.drafter.sizes import BLOCK_SIZE


class SequencePass:
    def __init__(
        self, engine: DraftEngine, first_block: int, blocks_each: int, first_slot: int
    ) -> None:
        self._engine, self._first_slot = engine, first_slot
        self._first_block, self._each = first_block, blocks_each

    def run(self, rows: Rows, table: BlockTable) -> Tensor:
        """The rows are all committed tokens, or all nodes whose parents are read."""
        if len(rows.slots):
            (starts,) = np.diff(rows.trees, prepend=-1).nonzero()
            return self._run(rows, rows.slots, table.blocks[rows.trees[starts]], starts)

        index, roots = np.arange(len(rows.trees)), rows.positions - rows.depths
        full, column = roots // BLOCK_SIZE, index[:, None]
        scratch = self._first_block + column * self._each + np.arange(self._each)
        blocks = np.pad(table.blocks[rows.trees], ((0, 0), (0, 16 * self._each)))
        blocks[column, full[:, None] + np.arange(self._each)] = scratch

        own = rows.positions - full * BLOCK_SIZE  # Each node's place in its scratch.
        row, place = (np.arange(self._each * BLOCK_SIZE) < own[:, None]).nonzero()
        positions = full[row] * BLOCK_SIZE + place
        depths = positions - roots[row]
        sources = np.where(
            depths < 0,
            table.slots(rows.trees[row], np.minimum(positions, roots[row] - 1)),
            rows.paths[row, depths.clip(0)] + self._first_slot,
        )
        first = scratch[:, 0] * BLOCK_SIZE
        self._copy(sources, first[row] + place)
        hidden = self._run(rows, first + own, blocks, index)
        self._copy(first + own, rows.paths[index, rows.depths] + self._first_slot)
        return hidden

    def _run(
        self, rows: Rows, slots: np.ndarray, blocks: np.ndarray, starts: np.ndarray
    ) -> Tensor:
        bounds = np.append(starts, len(rows.trees))
        tensor = self._tensor
        return self._engine.run_sequences(
            *(tensor(rows.tokens), tensor(rows.positions)),
            *(tensor(slots), tensor(blocks)),
            bounds.tolist(),
            (rows.positions[bounds[1:] - 1] + 1).tolist(),
        )

    def _copy(self, sources: np.ndarray, destinations: np.ndarray) -> None:
        self._engine.copy_slots(self._tensor(np.stack((sources, destinations))))

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._engine.device)
