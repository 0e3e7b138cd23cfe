"""Who verifies drafts: our coupled verifier, its lossy form, or vLLM's ratio test."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import SpeculativeConfig

from vllm_ssd.compat.check import overrides
from vllm_ssd.compat.paths import along_paths
from vllm_ssd.compat.runner import InputBatch
from vllm_ssd.compat.sampler import RejectionSampler, Rows, SamplingVerifier
from vllm_ssd.config.options import METHOD, Options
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


class RelaxedVerifier(CoupledVerifier):
    """Also keeps a draft token that is among the target's top k allowed tokens."""

    def __init__(
        self, sampler: Any, spec: SpeculativeConfig, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(sampler, spec, *args, **kwargs)
        self._top_k = Options.parse(spec.speculator_options).accept_top_k

    def accept(self, rows: Rows, width: int) -> Accepted:
        inputs, depths, logits = rows.inputs, rows.indices, rows.logits
        drafts = inputs.roll(-1).long()  # The token that each row's logits judge.
        # Filler repeats a request's first input, and is nobody's proposal.
        filler = inputs[torch.arange(len(inputs), device=inputs.device) - depths]
        proposed = (depths.roll(-1) > 0) & (drafts >= 0) & (drafts != filler)
        own = logits.gather(1, drafts.clamp(min=0)[:, None]).float()
        # vLLM bans a token with -inf, and forces one with a vast logit.
        allowed = (own[:, 0] - logits.amax(dim=1)).exp() > 0
        near = (logits > own).sum(dim=1) < self._top_k
        relaxed = torch.where(proposed & allowed & near, drafts, rows.sampled)
        return super().accept(rows._replace(sampled=relaxed), width)


def verifier_class(spec: SpeculativeConfig) -> type[RejectionSampler]:
    if spec.custom_method != METHOD:
        return RejectionSampler
    options = Options.parse(spec.speculator_options)
    if options.verify == "ratio":
        return RejectionSampler
    return RelaxedVerifier if options.accept_top_k > 1 else CoupledVerifier
