"""Gives a speculator a part in its worker's warm-up and sleep.

A pipeline stage that does not sample has no speculator.
"""

import math
import weakref
from contextlib import nullcontext
from typing import Any

from vllm_ssd.compat.check import require, require_signature, vllm_imports, wrap
from vllm_ssd.compat.config import method_of

with vllm_imports():
    from vllm.v1.worker.gpu import warmup
    from vllm.v1.worker.gpu_worker import Worker

require(Worker, "compile_or_warm_up_model", "sleep", "wake_up")


def hook_worker(worker: Any) -> None:
    base, proxy = type(worker), weakref.proxy(worker)

    def compile_or_warm_up_model() -> Any:
        speculator = proxy.model_runner.speculator
        with speculator.around_warm_up(proxy) if speculator else nullcontext():
            return base.compile_or_warm_up_model(proxy)

    def sleep(level: int = 1) -> None:
        if speculator := proxy.model_runner.speculator:
            speculator.source.sleep()
        base.sleep(proxy, level)

    def wake_up(tags: list[str] | None = None) -> None:
        """The source wakes with the KV cache, which a trainer asks for last."""
        base.wake_up(proxy, tags)
        speculator = proxy.model_runner.speculator
        if speculator and (tags is None or "kv_cache" in tags):
            speculator.source.wake()

    for hook in (compile_or_warm_up_model, sleep, wake_up):
        require_signature(getattr(worker, hook.__name__), hook)
        setattr(worker, hook.__name__, hook)


@wrap(warmup)
def _cap_num_warmup_reqs(
    vllms: Any, model_runner: Any, num_reqs: int, num_tokens_per_req: int
) -> int:
    """vLLM would fill its whole token budget with drafts of K tokens, and keep the
    memory for all their logits."""
    config = model_runner.vllm_config
    if (method := method_of(config)) and (most := method.max_verified_tokens(config)):
        # Its prompts are one token longer than the steps that verify.
        num_reqs = min(num_reqs, math.ceil(most / max(1, num_tokens_per_req - 1)))
    return vllms(model_runner, num_reqs, num_tokens_per_req)
