"""The verifier that gives plain vLLM's tokens."""

from typing import Any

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

    def __call__(self, logits: Tensor, input_batch: InputBatch, *args: Any) -> Any:
        if not self.trees:
            return super().__call__(logits, input_batch, *args)
        self.trees.restore_positions()
        with along_paths(self.sampler, self.trees.paths):
            return super().__call__(logits, input_batch, *args)

    def lineage(self, slots: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
        return (
            self.trees.lineage(slots, indices) if self.trees else (indices - 1, indices)
        )

    def accept(self, rows: Rows, width: int) -> Accepted:
        return coupled_accept(
            rows.sampled, rows.inputs, rows.parents, rows.starts, width
        )
