"""Runs one made-up request through a worker before it serves, like vLLM's warm-up."""

from typing import Any

import torch
from torch import Tensor
from vllm import SamplingParams

from vllm_ssd.compat.check import require, vllm_imports
from vllm_ssd.compat.runner import GPUModelRunner, NewRequestData

with vllm_imports():
    from vllm.v1.core.sched.output import CachedRequestData, SchedulerOutput
    from vllm.v1.request import Request
    from vllm.v1.worker.extensible_kv_cache import ensure_kv_cache_blocks
    from vllm.v1.worker.gpu.warmup import _warmup_block_counter

require(GPUModelRunner, "execute_model_state", "req_states", "eplb")
_NAME = "_ssd_rehearsal_"


class Rehearsal:
    """Each step gives its rows' hidden states. The KV stays from one to the next."""

    def __init__(self, worker: Any, length: int, params: SamplingParams) -> None:
        self._worker, self._runner, self._params = worker, worker.model_runner, params
        count, first = _warmup_block_counter(self._runner), 1  # 0 is the null block.
        self._blocks = []
        for group in self._runner.kv_cache_config.kv_cache_groups:
            self._blocks.append(list(range(first, first + count(length, group))))
            first += len(self._blocks[-1])
        ensure_kv_cache_blocks(self._runner, first)

    @property
    def slot(self) -> int:
        return self._runner.req_states.req_id_to_index[_NAME]

    def prefill(self, tokens: list[int], cached: int = 0) -> Tensor:
        """The request begins again with this prompt, whose first tokens have KV."""
        self.finish()
        request = Request(_NAME, tokens, self._params, None)
        request.num_computed_tokens = cached
        step = SchedulerOutput.make_empty()
        step.scheduled_new_reqs = [
            NewRequestData.from_request(
                request, tuple(self._blocks), prefill_token_ids=tokens
            )
        ]
        return self._run(step, len(tokens) - cached)

    def decode(self, cached: int, draft: list[int]) -> Tensor:
        step = SchedulerOutput.make_empty()
        step.scheduled_cached_reqs = running = CachedRequestData.make_empty()
        running.req_ids, running.new_block_ids = [_NAME], [None]
        running.num_computed_tokens, running.num_output_tokens = [cached], [1]
        if draft:
            step.scheduled_spec_decode_tokens = {_NAME: draft}
            drafts = self._runner.req_states.draft_tokens
            drafts[self.slot, : len(draft)] = drafts.new_tensor(draft)
        return self._run(step, 1 + len(draft))

    def finish(self) -> None:
        step = SchedulerOutput.make_empty()
        step.finished_req_ids = {_NAME}
        self._worker.execute_model(step)

    def _run(self, step: SchedulerOutput, rows: int) -> Tensor:
        step.num_scheduled_tokens = {_NAME: rows}
        step.total_num_scheduled_tokens, step.num_spec_tokens_to_schedule = rows, 0
        with (
            self._runner.eplb.suppress()
        ):  # Or experts would be balanced for this load.
            self._worker.execute_model(step)
            hidden = self._runner.execute_model_state.hidden_states[:rows]
            hidden = hidden.to(torch.float32, copy=True)
            self._worker.sample_tokens(None)
        return hidden.cpu()
