"""Runs one made-up request through a worker before it serves, like vLLM's warm-up."""

from typing import Any

import torch
from torch import Tensor
from vllm import SamplingParams

from vllm_ssd.compat.check import require, vllm_imports
from vllm_ssd.compat.host import device_seconds
from vllm_ssd.compat.runner import GPUModelRunner, NewRequestData

with vllm_imports():
    from vllm.v1.core.sched.output import CachedRequestData, SchedulerOutput
    from vllm.v1.request import Request
    from vllm.v1.worker.extensible_kv_cache import (
        ensure_kv_cache_blocks,
        num_committable_kv_blocks,
    )
    from vllm.v1.worker.gpu.warmup import _warmup_block_counter

require(GPUModelRunner, "execute_model_state", "req_states", "eplb", "kv_block_zeroer")
_NAME = "_ssd_rehearsal_"


def fits(worker: Any, length: int) -> bool:
    """Whether the KV cache holds a rehearsal of this many tokens."""
    runner = worker.model_runner
    return _blocks(runner, length)[-1][-1] < num_committable_kv_blocks(runner)


class Rehearsal:
    """Each step gives its rows' hidden states. The KV stays from one to the next."""

    def __init__(self, worker: Any, length: int, params: SamplingParams) -> None:
        if not fits(worker, length):
            raise ValueError(f"The KV cache has no room for {length} tokens.")
        self._worker, self._runner, self._params = worker, worker.model_runner, params
        self._blocks = _blocks(self._runner, length)
        end = self._blocks[-1][-1] + 1
        ensure_kv_cache_blocks(self._runner, end)
        # A block that held another kind of layer's numbers may now read as NaN.
        if zeroer := self._runner.kv_block_zeroer:
            zeroer.zero_block_ids(list(range(1, end)))

    @property
    def slot(self) -> int:
        return self._runner.req_states.req_id_to_index[_NAME]

    def prefill(self, tokens: list[int], cached: int = 0) -> Tensor:
        """The request begins again with this prompt, whose first tokens have KV."""
        if cached and self._runner.model_config.is_hybrid:  # Its state has moved on.
            return self.prefill(tokens)[cached:]
        return self._run(self._prompt(tokens, cached), len(tokens) - cached)

    def decode(self, cached: int, draft: list[int]) -> Tensor:
        return self._run(self._draft(cached, draft), 1 + len(draft))

    def seconds_to_decode(self, context: int, size: int) -> float:
        """The device's time for the pass over a chain. The context's KV is whatever
        its blocks hold."""
        self._run(self._prompt([0] * context, context - 1), 1)
        step = _sized(self._draft(context, [0] * size), 1 + size)
        with self._runner.eplb.suppress():
            seconds = device_seconds(
                lambda: self._worker.execute_model(step), self._runner.device
            )
            self._worker.sample_tokens(None)
        return seconds

    def finish(self) -> None:
        step = SchedulerOutput.make_empty()
        step.finished_req_ids = {_NAME}
        self._worker.execute_model(step)

    def _prompt(self, tokens: list[int], cached: int) -> SchedulerOutput:
        self.finish()
        request = Request(_NAME, tokens, self._params, None)
        request.num_computed_tokens = cached
        step = SchedulerOutput.make_empty()
        step.scheduled_new_reqs = [
            NewRequestData.from_request(
                request, tuple(self._blocks), prefill_token_ids=tokens
            )
        ]
        return step

    def _draft(self, cached: int, draft: list[int]) -> SchedulerOutput:
        step = SchedulerOutput.make_empty()
        step.scheduled_cached_reqs = running = CachedRequestData.make_empty()
        running.req_ids, running.new_block_ids = [_NAME], [None]
        running.num_computed_tokens, running.num_output_tokens = [cached], [1]
        if draft:
            step.scheduled_spec_decode_tokens = {_NAME: draft}
            drafts = self._runner.req_states.draft_tokens
            drafts[self.slot, : len(draft)] = drafts.new_tensor(draft)
        return step

    def _run(self, step: SchedulerOutput, rows: int) -> Tensor:
        # Otherwise experts would be balanced for this load.
        with self._runner.eplb.suppress():
            self._worker.execute_model(_sized(step, rows))
            hidden = self._runner.execute_model_state.hidden_states[:rows]
            hidden = hidden.to(torch.float32, copy=True)
            self._worker.sample_tokens(None)
        return hidden.cpu()


def _blocks(runner: Any, length: int) -> list[list[int]]:
    """For each KV group. Block 0 is the null block."""
    count, first, blocks = _warmup_block_counter(runner), 1, []
    for group in runner.kv_cache_config.kv_cache_groups:
        blocks.append(list(range(first, first + count(length, group))))
        first += len(blocks[-1])
    return blocks


def _sized(step: SchedulerOutput, rows: int) -> SchedulerOutput:
    step.num_scheduled_tokens = {_NAME: rows}
    step.total_num_scheduled_tokens, step.num_spec_tokens_to_schedule = rows, 0
    return step
