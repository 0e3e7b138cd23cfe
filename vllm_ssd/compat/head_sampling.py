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
require(DSparkSpeculator, "_sample_logits", "_sample_markov_chain", "_step_cols")

# Only so many requests get children. Their logits take much memory, and a larger batch
# has no rows to spare for them.
_MOST_WITH_CHILDREN = 32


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


def gives_children(speculator: object) -> bool:
    return isinstance(speculator, _SamplesMarkovStep)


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
        depth, sampling = self._step_cols[step], (self.temperature, self.seeds)
        logits = self._by_target_id(logits)
        return self.guesses.sample(logits, sample_pos - 1, idx_map, depth, *sampling)

    def _sample_markov_chain(
        self: Any,
        base_logits: Tensor,  # [requests, depth, the head's vocab]
        hidden: Tensor,
        prev: Tensor,
        idx_map: Tensor,  # [requests, depth]
        sample_pos: Tensor,
        out_tokens: Tensor,
        **others: Any,
    ) -> Tensor | None:
        """DSpark scores a token given its parent by adding a bias, with no new pass. So
        each side node gets a child."""
        given = base_logits, hidden, prev, idx_map, sample_pos, out_tokens
        confidence = super()._sample_markov_chain(*given, **others)  # type: ignore[misc]
        model, first = self.model, slice(_MOST_WITH_CHILDREN)
        if getattr(model, "has_recurrent_markov_head", False) or idx_map.shape[1] < 2:
            return confidence
        self.guesses.forget_children()
        slots = idx_map[first, 0]
        sides = self.guesses.side_nodes(slots)
        bias = model.markov_bias(model.markov_embed(sides.flatten()))
        logits = base_logits[first, 1:, None] + bias.unflatten(0, sides.shape)
        if hasattr(model, "apply_output_logit_transform"):
            logits = model.apply_output_logit_transform(logits)
        rows = self._by_target_id(logits), sample_pos[first, 1:] - 1, slots
        self.guesses.sample_children(*rows, self.temperature, self.seeds)
        return confidence

    def _try_enable_sharded_sequential_sampling(self) -> None:
        """The first rank makes every draft, so it needs every request's guesses."""

    def _by_target_id(self: Any, logits: Tensor) -> Tensor:
        """The noise is by target id, and a head may have a smaller vocabulary."""
        if (size := logits.shape[-1]) >= self.vocab_size:
            return logits
        ids = self.model.map_draft_to_target(torch.arange(size, device=logits.device))
        whole = logits.new_full((*logits.shape[:-1], self.vocab_size), -torch.inf)
        return whole.index_copy_(-1, ids, logits)
