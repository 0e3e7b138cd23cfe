"""The speculator for a head: vLLM's own class, with ours mixed in ahead of it."""

import copy
from functools import cache
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig

from vllm_ssd.compat.check import overrides
from vllm_ssd.compat.head_sampling import gives_children, sampling_mixins
from vllm_ssd.compat.heads import stock_config, stock_spec
from vllm_ssd.compat.runner import (
    BaseSpeculator,
    InputBatch,
    RequestState,
    get_tp_group,
)
from vllm_ssd.compat.sampler import shifts_to_paths
from vllm_ssd.config.heads import has_a_pass_for_each_token
from vllm_ssd.control.ema import MEMORY
from vllm_ssd.sources.head.guesses import GuessTable
from vllm_ssd.sources.head.source import HeadSource
from vllm_ssd.sources.source import Guesses, Outcome
from vllm_ssd.worker.speculator import Speculator


@overrides(BaseSpeculator)
class _NoHead(BaseSpeculator):
    """Takes the place of vLLM's class when matches draft alone."""

    def __init__(self, *unused: Any) -> None:
        pass

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        pass

    def capture(self) -> None:
        pass

    def propose(self, *args: Any, **kwargs: Any) -> None:
        pass


@overrides(BaseSpeculator)
class HeadSpeculator(Speculator):
    """vLLM's model runner loads and wires a head only if the speculator is of vLLM's
    class. So making one of these gives an instance of both."""

    _stock: type

    def __new__(
        cls, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> "HeadSpeculator":
        spec = vllm_config.speculative_config
        stock = (
            resolve_name(spec.ssd_head.speculator_class) if spec.ssd_depth else _NoHead
        )
        return object.__new__(_mixed_into(stock))

    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        self._depth = depth = vllm_config.speculative_config.ssd_depth
        self._stock.__init__(self, stock_config(vllm_config, depth), device)  # type: ignore[misc]
        super().__init__(vllm_config, device, req_states)
        spec, self._steps = self._spec, 0
        self._chooses_depth = (
            spec.ssd_options.depth == "auto"
            and has_a_pass_for_each_token(spec)
            and spec.speculator_config.steers(vllm_config)
        )
        shape = len(req_states.draft_tokens), depth, gives_children(self)
        if depth:
            use_fp64 = vllm_config.model_config.use_fp64_gumbel
            self.guesses = GuessTable(*shape, device, use_fp64)
        if get_tp_group().rank_in_group == 0:
            self.source = HeadSource(
                req_states, device, vllm_config, gives_children(self)
            )

    @property
    def attn_vllm_config(self) -> VllmConfig:
        """Unless a head drafts a block, its attention also serves the target's rows."""
        config = copy.copy(super().attn_vllm_config)
        if not self._spec.ssd_head.parallel_drafting:
            config.speculative_config = stock_spec(self._spec, self._width)
        return config

    @torch.inference_mode()
    def propose(
        self,
        input_batch: InputBatch,
        attn_metadata: Any,
        slot_mappings: Any,
        last_hidden_states: Tensor,
        aux_hidden_states: list[Tensor] | None,
        num_sampled: Tensor,  # [requests]; 0 in the middle of a prompt
        num_rejected: Tensor,
        last_sampled: Tensor,  # [slots, 1]
        next_prefill_tokens: Tensor,
        temperature: Tensor,
        seeds: Tensor,  # [slots]
        dp_sync_state: Any = None,
        dummy_run: bool = False,
        *,
        num_speculative_tokens: int | None = None,
        **others: Any,
    ) -> Tensor:
        """[requests, K]: each request's draft, then filler."""
        batch = input_batch
        width = (
            self._width if num_speculative_tokens is None else num_speculative_tokens
        )
        if self._spec.prefill_context_kv_only:  # The head only writes its KV.
            width = 0
        if not dummy_run:
            self.source.end_verification()
            self._follow_accepted(batch, last_hidden_states, *aux_hidden_states or ())
            self._update_depth()
        # The head runs at width 0 too, since its KV must have every token.
        # A dummy run may be a capture, which must cover the greatest depth.
        depth = min(width, self._spec.ssd_depth if dummy_run else self._depth)
        chain = super().propose(
            *(batch, attn_metadata, slot_mappings, last_hidden_states),
            *(aux_hidden_states, num_sampled, num_rejected, last_sampled),
            *(next_prefill_tokens, temperature, seeds, dp_sync_state, dummy_run),
            num_speculative_tokens=depth,
            **others,
        )
        if dummy_run:
            return self._no_drafts(batch, last_sampled)
        if self._rests(batch, width):
            self.source.rest(batch)
            return self._no_drafts(batch, last_sampled)
        guesses = self._guesses(batch, chain, depth) if depth else None
        return self._draft(Outcome(batch, num_sampled, seeds, guesses), width)

    def _update_depth(self) -> None:
        """Every rank runs the head, so now and then the first tells the others."""
        self._steps += self._chooses_depth and self._is_serving
        if self._steps == MEMORY:
            self._steps = 0
            self._depth = get_tp_group().broadcast_object(self.source.choose_depth())

    def _follow_accepted(self, batch: InputBatch, *hidden_states: Tensor) -> None:
        """The head is handed each accepted path as if that had been a chain."""
        trees = self._shape.trees
        paths = trees.accepted_paths if trees else None
        if paths is not None and self._depth:
            rows = batch.logits_indices
            order = rows + shifts_to_paths(batch.expanded_local_pos, paths)
            # A model may give one tensor as both its last and an auxiliary state.
            tensors = batch.input_ids, *hidden_states
            for tensor, ordered in [(one, one[order]) for one in tensors]:
                tensor[rows] = ordered

    def _guesses(self, batch: InputBatch, chain: Tensor, depth: int) -> Guesses:
        chain[:, depth:] = -1
        return self.guesses.around(chain, batch.idx_mapping)


@cache
def _mixed_into(stock: type) -> type:
    members = {"__module__": __name__, "_stock": stock}
    return type(
        f"SSD{stock.__name__}",
        (HeadSpeculator, *sampling_mixins(stock), stock),
        members,
    )
