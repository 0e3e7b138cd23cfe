"""Puts a verifier of our own in the place of vLLM's rejection sampler."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.config import SpeculativeConfig

from vllm_ssd.compat.check import require, vllm_imports

with vllm_imports():
    from vllm.v1.worker.gpu import model_runner
    from vllm.v1.worker.gpu.sample.sampler import Sampler
    from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler
    from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

require(model_runner, "RejectionSampler")
require(RejectionSampler, "_verify", "sampler", "num_speculative_steps")
require(Sampler, "sample", "use_flashinfer", "use_xpu_sampler")


class Rows(NamedTuple):
    """A verification has a row for each draft token, and one more for each request."""

    inputs: Tensor  # [rows], each row's input token
    depths: Tensor  # [rows], each row's index within its request
    starts: Tensor  # [requests + 1]
    logits: Tensor  # [rows, vocab], after the request's processors
    sampled: Tensor  # [rows], what plain vLLM would sample from them


class SamplingVerifier(RejectionSampler):
    """Samples every row as plain vLLM would, and leaves the rest to `accept`."""

    def __init__(self, sampler: Sampler, *args: Any, **kwargs: Any) -> None:
        super().__init__(sampler, *args, **kwargs)
        # The fused samplers draw noise that the drafter cannot know.
        sampler.use_flashinfer = sampler.use_xpu_sampler = False

    def accept(self, rows: Rows, width: int) -> tuple[Tensor, Tensor]:
        """[requests, width] tokens, and [requests] how many of them count."""
        raise NotImplementedError

    def _verify(
        self,
        logits: Tensor,
        draft_logits: object,
        draft_sampled: Tensor,
        pos: Tensor,
        cu_num_logits: Tensor,
        idx_mapping: Tensor,
        idx_mapping_np: np.ndarray,
        expanded_idx_mapping: Tensor,
        expanded_local_pos: Tensor,
        seq_lens_upper_bound_np: np.ndarray,
    ) -> tuple[Tensor, Tensor, Tensor]:
        sampled, processed = self.sampler.sample(
            logits,
            expanded_idx_mapping,
            idx_mapping,
            idx_mapping_np,
            pos,
            draft_sampled,
            expanded_local_pos,
            seq_lens_upper_bound_np,
        )
        rows = Rows(
            draft_sampled, expanded_local_pos, cu_num_logits, processed, sampled
        )
        return processed, *self.accept(rows, self.num_speculative_steps + 1)


def choose_verifier_with(
    choose: Callable[[SpeculativeConfig], type[RejectionSampler]],
) -> None:
    """`choose` is called for each engine of this process, whatever its method."""

    def build(
        sampler: Sampler, spec: SpeculativeConfig, device: torch.device, **kwargs: Any
    ) -> RejectionSampler:
        return choose(spec)(sampler, spec, device, **kwargs)

    if not hasattr(BaseSpeculator, "rejection_sampler_cls"):
        model_runner.RejectionSampler = build
