"""Lossy verification, for `accept_top_k`."""

from typing import Any

import torch
from vllm.config import SpeculativeConfig

from vllm_ssd.compat.sampler import Rows
from vllm_ssd.verify.verifier import CoupledVerifier
from vllm_ssd_kernels.coupled_accept import Accepted


class RelaxedVerifier(CoupledVerifier):
    """Also keeps a draft token that is among the target's top k allowed tokens."""

    def __init__(
        self, sampler: Any, spec: SpeculativeConfig, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(sampler, spec, *args, **kwargs)
        self._top_k = spec.ssd_options.accept_top_k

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
