"""Puts a verifier of our own in the place of vLLM's rejection sampler."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.config import SpeculativeConfig

from vllm_ssd.compat.check import (
    MissingFromVllm,
    overrides,
    require,
    require_parameters,
    vllm_imports,
)

with vllm_imports():
    from vllm.config.model import PROCESSED_LOGPROBS_MODES
    from vllm.v1.worker.gpu import model_runner
    from vllm.v1.worker.gpu.sample.sampler import Sampler
    from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

require(model_runner, "RejectionSampler")
require(RejectionSampler, "_verify", "sampler", "num_speculative_steps")
require(Sampler, "sample", "use_flashinfer", "use_xpu_sampler")
require(Sampler, "get_logprobs_dims", "return_sampling_mask", "logits_processors")
require(RejectionSampler, "_verify_in_chunks")
require(Sampler, "logprobs_mode")
require_parameters(
    RejectionSampler.__init__, "self sampler spec_config device watermark_key"
)
require_parameters(
    Sampler.sample,
    "self logits expanded_idx_mapping idx_mapping idx_mapping_np pos input_ids "
    "expanded_local_pos seq_lens_upper_bound_np return_logprobs",
)

# vLLM samples a large step in chunks of 1 GiB of float32 logits. Ours are this many
# times smaller, to make up for the logits of a wider draft and for reordering a tree.
_SMALLER_CHUNKS = 4


class Rows(NamedTuple):
    """A verification has a row for each draft token, and one more for each request."""

    inputs: Tensor  # [rows], each row's input token
    indices: Tensor  # [rows], each row's index within its request
    parents: Tensor  # [rows], likewise
    starts: Tensor  # [requests + 1]
    logits: Tensor  # [rows, vocab], after the request's processors
    sampled: Tensor  # [rows], what plain vLLM would sample from them


@overrides(RejectionSampler)
class SamplingVerifier(RejectionSampler):
    """Samples every row as plain vLLM would, and leaves the rest to `accept`."""

    def __init__(self, sampler: Sampler, *args: Any, **kwargs: Any) -> None:
        super().__init__(sampler, *args, **kwargs)
        # The fused samplers draw noise that the drafter cannot know.
        sampler.use_flashinfer = sampler.use_xpu_sampler = False

    def lineage(self, batch: Any, positions: Tensor) -> Tensor:
        """[2, rows]: each row's position in its draft's tree, and its parent.
        `positions` are those of a chain."""
        raise NotImplementedError

    def accept(self, rows: Rows, width: int) -> tuple[Tensor, Tensor, Tensor]:
        """[requests, width] tokens, [requests] how many count, and their indices."""
        raise NotImplementedError

    def _verify_in_chunks(
        self,
        logits: Tensor,
        input_batch: Any,
        draft_logits: object,
        draft_sampled: Tensor,
        pos: Tensor,
        max_chunk_logits: int,
        *args: Any,
    ) -> Any:
        if len(logits) > max_chunk_logits:
            max_chunk_logits = max(1, max_chunk_logits // _SMALLER_CHUNKS)
        # vLLM only cuts `pos` into chunks for `_verify`, so the parents go with it.
        lineage = self.lineage(input_batch, pos).T
        given = logits, input_batch, draft_logits, draft_sampled, lineage
        return super()._verify_in_chunks(*given, max_chunk_logits, *args)

    def _verify(
        self,
        logits: Tensor,
        draft_logits: object,
        draft_sampled: Tensor,
        pos: Tensor,  # [rows, 2], from `lineage`
        cu_num_logits: Tensor,
        idx_mapping: Tensor,
        idx_mapping_np: np.ndarray,
        expanded_idx_mapping: Tensor,
        expanded_local_pos: Tensor,
        seq_lens_upper_bound_np: np.ndarray,
    ) -> tuple[Tensor, Tensor, Tensor]:
        indices, starts = expanded_local_pos, cu_num_logits
        positions, parents = pos.unbind(1)
        sampled, processed = self.sampler.sample(
            logits,
            expanded_idx_mapping,
            idx_mapping,
            idx_mapping_np,
            positions,  # Siblings have the same, and so share their noise.
            draft_sampled,
            indices,
            seq_lens_upper_bound_np,
        )
        rows = Rows(draft_sampled, indices, parents, starts, processed, sampled)
        tokens, counts, paths = self.accept(rows, self.num_speculative_steps + 1)
        sampler = self.sampler
        if sampler.return_sampling_mask or sampler.get_logprobs_dims(idx_mapping_np):
            # vLLM takes these from each request's first rows, as suits a chain.
            order = torch.arange(len(indices), device=indices.device)
            order += shifts_to_paths(indices, paths)
            are_raw = sampler.logprobs_mode not in PROCESSED_LOGPROBS_MODES
            if sampler.return_sampling_mask or not are_raw:
                processed = processed[order]
            if are_raw:
                logits.copy_(logits[order])
        return processed, tokens, counts


def shifts_to_paths(indices: Tensor, paths: Tensor) -> Tensor:
    """How far from each row is the one at that index of its request's accepted path."""
    requests = (indices == 0).cumsum(0) - 1
    return paths[requests, indices] - indices


def require_verifier(worker: Any, expected: type[RejectionSampler]) -> None:
    """Any other would give tokens that are not plain vLLM's."""
    if not isinstance(found := worker.model_runner.rejection_sampler, expected):
        raise MissingFromVllm(
            f"a {expected.__name__} as the model runner's rejection_sampler",
            type(found).__name__,
        )


def choose_verifier_with(
    choose: Callable[[SpeculativeConfig], type[RejectionSampler]],
) -> None:
    """`choose` is called for each engine of this process, whatever its method."""

    def build(
        sampler: Sampler, spec: SpeculativeConfig, device: torch.device, **kwargs: Any
    ) -> RejectionSampler:
        return choose(spec)(sampler, spec, device, **kwargs)

    model_runner.RejectionSampler = build
