"""What a speculator is handed by vLLM's model runner, and what it calls there."""

from functools import cache
from typing import Any

from vllm_ssd.compat.check import require, vllm_imports, wrap
from vllm_ssd.compat.scheduler import with_feedback

with vllm_imports():
    from vllm.distributed import get_tp_group
    from vllm.utils.gpu_sync_debug import gpu_sync_allowed
    from vllm.utils.torch_utils import async_tensor_h2d
    from vllm.v1.core.sched.output import NewRequestData
    from vllm.v1.worker.gpu.async_utils import AsyncOutput
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
    from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator
    from vllm.v1.worker.gpu.states import RequestState

# A method that vLLM no longer called would fail silently, so these are checked too.
require(
    BaseSpeculator,
    *("propose", "add_request", "on_requests_finished", "shutdown"),
    *("init_cudagraph_manager", "capture", "draft_logits"),
)
require(
    RequestState,
    *("all_token_ids", "total_len", "prompt_len", "vocab_size"),
    *("req_id_to_index", "num_speculative_steps", "draft_tokens", "max_model_len"),
    "last_sampled_tokens",
)
require(
    InputBatch,
    *("num_reqs", "idx_mapping", "idx_mapping_np", "num_draft_tokens_per_req"),
    *("num_scheduled_tokens", "num_computed_prefill_tokens_np", "prefill_len_np"),
    *("num_tokens", "has_prefill", "req_ids", "logits_indices", "expanded_local_pos"),
)
require(GPUModelRunner, "speculator")
require(AsyncOutput, "model_runner_output")
require(NewRequestData, "req_id", "sampling_params", "prefill_token_ids")
require(NewRequestData, "num_computed_tokens")
require(DraftLogitsCache, "values")


@cache
def send_feedback() -> None:
    """From now on, our source's `feedback` goes with each step's output."""

    @wrap(GPUModelRunner)
    def sample_tokens(vllms: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        output = vllms(self, *args, **kwargs)
        # With KV checksums, vLLM 0.36 wraps the step's output in another.
        inner = getattr(output, "output", output)
        if isinstance(inner, AsyncOutput) and hasattr(self.speculator, "source"):
            inner.model_runner_output = with_feedback(
                inner.model_runner_output, self.speculator.source.feedback
            )
        return output
