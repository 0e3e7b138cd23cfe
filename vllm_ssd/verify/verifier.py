"""The verifier that gives plain vLLM's tokens."""

from typing import Any

import torch
from torch import Tensor

from vllm_ssd.compat.check import overrides
from vllm_ssd.compat.paths import along_paths
from vllm_ssd.compat.runner import InputBatch
from vllm_ssd.compat.sampler import RejectionSampler, Rows, SamplingVerifier
from vllm_ssd.verify.trees import Trees
from vllm_ssd_kernels.coupled_accept import Accepted, coupled_accept


@overrides(RejectionSampler)
class CoupledVerifier(SamplingVerifier):
    """Follows the draft for as long as it holds what plain vLLM would sample."""

    trees: Trees | None = None
    _batch: InputBatch  # The one being verified.

    def __call__(self, logits: Tensor, input_batch: InputBatch, *args: Any) -> Any:
        if not self.trees:
            return super().__call__(logits, input_batch, *args)
        self._batch = input_batch
        self.trees.restore_positions(input_batch)
        with along_paths(self.sampler, self.trees.paths):
            return super().__call__(logits, input_batch, *args)

    def lineage(self, batch: InputBatch, positions: Tensor) -> Tensor:
        if self.trees:
            return self.trees.lineage(batch, positions)
        return torch.stack((positions, batch.expanded_local_pos - 1))

    def accept(self, rows: Rows, width: int) -> Accepted:
        accepted = coupled_accept(
            rows.sampled, rows.inputs, rows.parents, rows.starts, width
        )
        if self.trees:
            self.trees.note_accepted(self._batch, accepted)
        return accepted
