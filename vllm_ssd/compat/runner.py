"""What a speculator is handed by vLLM's model runner, and what it calls there."""

from typing import Any

from vllm_ssd.compat.check import require, require_in_source, vllm_imports

with vllm_imports():
    from vllm.distributed import get_tp_group
    from vllm.utils.gpu_sync_debug import gpu_sync_allowed
    from vllm.utils.torch_utils import (
        async_tensor_h2d,
        get_accelerator_view_from_cpu_tensor,
    )
    from vllm.v1.core.sched.output import NewRequestData
    from vllm.v1.worker.gpu import warmup
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
    from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator
    from vllm.v1.worker.gpu.states import RequestState

__all__ = [
    "BaseSpeculator",
    "DraftLogitsCache",
    "InputBatch",
    "NewRequestData",
    "RequestState",
    "async_tensor_h2d",
    "get_accelerator_view_from_cpu_tensor",
    "get_tp_group",
    "gpu_sync_allowed",
    "is_warm_up",
    "speculator_of",
]

# A method that vLLM no longer called would fail silently, so these are checked too.
require(
    BaseSpeculator,
    *("propose", "add_request", "on_requests_finished", "reset_state", "shutdown"),
    *("init_cudagraph_manager", "capture", "draft_logits"),
)
require(
    RequestState,
    *("all_token_ids", "total_len", "prompt_len", "vocab_size"),
    *("req_id_to_index", "index_to_req_id", "num_speculative_steps"),
)
require(
    InputBatch,
    *("num_reqs", "idx_mapping", "idx_mapping_np", "num_draft_tokens_per_req"),
    *("num_scheduled_tokens", "num_computed_prefill_tokens_np", "prefill_len_np"),
)
require(NewRequestData, "req_id", "sampling_params", "prefill_token_ids")
require(DraftLogitsCache, "values")

_WARM_UP_IDS = ("_warmup_", "_v2_mixed_warmup", "_context_warmup_")
require_in_source(warmup, *(f'"{prefix}' for prefix in _WARM_UP_IDS))


def is_warm_up(request: NewRequestData) -> bool:
    """On CUDA, vLLM sends more fake requests after `reset_state`, to size its cache."""
    return request.req_id.startswith(_WARM_UP_IDS)


def speculator_of(worker: Any) -> Any:
    """None on a pipeline stage that does not sample."""
    return worker.model_runner.speculator
