"""A draft's shape, as the table that the target's attention and verifier read."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from vllm_ssd.tree.compiled import compiled
from vllm_ssd_kernels.lay_out_trees import DEPTH, PARENT, PATH

if TYPE_CHECKING:
    from vllm_ssd.compat.runner import InputBatch


def chain_parents(requests: int, width: int) -> np.ndarray:
    """[requests, width]: the parents of rows 1 to `width`."""
    return np.arange(width)[None].repeat(requests, axis=0)


@compiled
def shapes_of(parents: np.ndarray) -> np.ndarray:
    """[requests, rows, PATH + rows], where the rows are the root and the nodes."""
    rows = 1 + parents.shape[1]
    shapes = np.zeros((len(parents), rows, PATH + rows), np.uint8)
    for request, shape in enumerate(shapes):
        for row in range(1, rows):
            parent = parents[request, row - 1]
            depth = shape[parent, DEPTH] + 1
            for column in range(PATH, PATH + depth):
                shape[row, column] = shape[parent, column]
            shape[row, PARENT], shape[row, DEPTH] = parent, depth
            shape[row, PATH + depth] = row
    return shapes


class ShapeTable:
    """Each request's latest shape, on the device. Most steps have the requests of the
    step before, so new shapes are filed by slot only when that is needed."""

    def __init__(self, slots: int, width: int, device: torch.device) -> None:
        self.width = width
        self._chain = torch.from_numpy(shapes_of(chain_parents(1, width))).to(device)
        self._by_slot = self._chain.repeat(slots, 1, 1)
        self._in_order = torch.arange(slots, device=device)
        self._unfiled: tuple[InputBatch, Tensor] | None = None

    @property
    def by_slot(self) -> Tensor:
        self._file()
        return self._by_slot

    def put(self, batch: "InputBatch", shapes: Tensor) -> None:
        if not self._holds(batch):
            self._file()
        self._unfiled = batch, shapes

    def reset(self, slot: int) -> None:
        """A new request has no draft yet, but vLLM may pad its prompt as if it had."""
        self.by_slot[slot] = self._chain[0]

    def of(self, batch: "InputBatch") -> tuple[Tensor, Tensor]:
        """Some shapes, and each request's index among them."""
        if self._unfiled and self._holds(batch):
            return self._unfiled[1], self._in_order[: batch.num_reqs]
        return self.by_slot, batch.idx_mapping

    def _holds(self, batch: "InputBatch") -> bool:
        return bool(self._unfiled and self._unfiled[0].req_ids == batch.req_ids)

    def _file(self) -> None:
        if self._unfiled:
            (batch, shapes), self._unfiled = self._unfiled, None
            self._by_slot[batch.idx_mapping] = shapes
