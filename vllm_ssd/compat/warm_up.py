"""A turn before and after the worker's warm-up, and a limit on its steps."""

import math
from functools import cache
from typing import Any

from vllm_ssd.compat.check import require, require_signature, vllm_imports
from vllm_ssd.compat.config import method_of

with vllm_imports():
    from vllm.v1.worker.gpu import warmup
    from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig
    from vllm.v1.worker.worker_base import WorkerBase, WorkerWrapperBase

require(WorkerBase, "compile_or_warm_up_model")
require(warmup, "_cap_num_warmup_reqs")


def call_around_warm_up(worker: Any) -> None:
    """The worker warms up inside the context manager `worker.around_warm_up()`."""
    if hasattr(WorkerWrapperBase, "compile_or_warm_up_model"):
        return

    def with_hook() -> Any:
        del worker.compile_or_warm_up_model
        with worker.around_warm_up():
            return worker.compile_or_warm_up_model()

    require_signature(worker.compile_or_warm_up_model, with_hook)
    worker.compile_or_warm_up_model = with_hook


@cache
def limit_warm_up_steps() -> None:
    """From now on, the warm-up keeps to a method's `max_verified_tokens`.

    vLLM would fill its whole token budget with drafts of K tokens, and keep the memory
    for all their logits.
    """
    if hasattr(SpeculatorConfig, "max_verified_tokens"):
        return
    cap = warmup._cap_num_warmup_reqs

    def with_hook(model_runner: Any, num_reqs: int, num_tokens_per_req: int) -> int:
        config = model_runner.vllm_config
        method = method_of(config)
        if method and (most := method.max_verified_tokens(config)):
            # Its prompts are one token longer than the steps that verify.
            num_reqs = min(num_reqs, math.ceil(most / max(1, num_tokens_per_req - 1)))
        return cap(model_runner, num_reqs, num_tokens_per_req)

    require_signature(cap, with_hook)
    warmup._cap_num_warmup_reqs = with_hook
