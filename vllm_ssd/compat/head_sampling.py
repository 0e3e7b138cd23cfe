"""Where vLLM's heads pick their tokens. vLLM would salt the noise or take the argmax,
and under `ssd` the noise must be the target's own."""

from typing import Any

import torch
from torch import Tensor

from vllm_ssd.compat.check import overrides, require, vllm_imports

with vllm_imports():
    from vllm.v1.worker.gpu.spec_decode.dspark.speculator import DSparkSpeculator
    from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

require(
    DraftModelSpeculator,
    *("sample_draft", "compute_draft_logits", "use_local_argmax_reduction"),
    *("draft_attn_layer_names", "temperature", "seeds", "vocab_size"),
    "attn_vllm_config",
)
require(DSparkSpeculator, "_sample_logits", "_step_cols")


def sampling_mixins(stock: type) -> list[type]:
    """Those that fit this speculator class. They call `self.guesses.sample`. A head
    that picks its tokens in some other way keeps that way."""
    hooks = [
        ("sample_draft", DraftModelSpeculator, _SamplesDraft),
        ("_sample_logits", DSparkSpeculator, _SamplesMarkovStep),
    ]
    return [
        mixin
        for name, owner, mixin in hooks
        if getattr(stock, name, None) is getattr(owner, name)
    ]


@overrides(DraftModelSpeculator)
class _SamplesDraft:
    def sample_draft(
        self: Any,
        hidden_states: Tensor,
        sample_src_positions: Tensor,
        idx_mapping: Tensor,
        temperature: Tensor,
        seeds: Tensor,
        draft_step: Tensor,
        draft_logits: Any,
        spec_step_idx: int = 0,
        num_steps: int = 1,
    ) -> Tensor:
        if self.use_local_argmax_reduction:  # No rank has all of the logits.
            return self.get_draft_top_tokens(hidden_states, spec_step_idx)
        logits = self.compute_draft_logits(hidden_states, spec_step_idx)
        return self.guesses.sample(
            logits, sample_src_positions, idx_mapping, draft_step, temperature, seeds
        )


@overrides(DSparkSpeculator)
class _SamplesMarkovStep:
    def _sample_logits(
        self: Any,
        logits: Tensor,
        idx_map: Tensor,
        sample_pos: Tensor,
        step: int,
        bias: Tensor | None = None,  # Given only if vLLM keeps the draft's logits.
    ) -> Tensor:
        if (size := logits.shape[1]) < self.vocab_size:  # The noise is by target id.
            ids = self.model.map_draft_to_target(
                torch.arange(size, device=logits.device)
            )
            whole = logits.new_full((len(logits), self.vocab_size), -torch.inf)
            logits = whole.index_copy_(1, ids, logits)
        depth, sampling = self._step_cols[step], (self.temperature, self.seeds)
        return self.guesses.sample(logits, sample_pos - 1, idx_map, depth, *sampling)
