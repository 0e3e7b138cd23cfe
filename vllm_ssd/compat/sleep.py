"""Tells a speculator when its worker sleeps and wakes."""

import weakref
from typing import Any

from vllm_ssd.compat.check import require, require_signature, vllm_imports
from vllm_ssd.compat.runner import BaseSpeculator, speculator_of

with vllm_imports():
    from vllm.v1.worker.gpu_worker import Worker

require(Worker, "sleep", "wake_up")


def pass_sleep_on(worker: Any) -> None:
    """The speculator wakes with the KV cache, which a trainer asks for last."""
    if hasattr(BaseSpeculator, "wake_up"):
        return
    base, worker = type(worker), weakref.proxy(worker)

    def sleep(level: int = 1) -> None:
        if speculator := speculator_of(worker):
            speculator.sleep()
        base.sleep(worker, level)

    def wake_up(tags: list[str] | None = None) -> None:
        base.wake_up(worker, tags)
        if (tags is None or "kv_cache" in tags) and speculator_of(worker):
            speculator_of(worker).wake_up()

    require_signature(worker.sleep, sleep)
    require_signature(worker.wake_up, wake_up)
    worker.sleep, worker.wake_up = sleep, wake_up
