"""Gives a worker extension a turn before and after the worker's warm-up."""

from typing import Any

from vllm_ssd.compat.check import require, vllm_imports

with vllm_imports():
    from vllm.v1.worker.worker_base import WorkerBase, WorkerWrapperBase

require(WorkerBase, "compile_or_warm_up_model")


def call_around_warm_up(worker: Any) -> None:
    """The worker warms up inside the context manager `worker.around_warm_up()`."""
    if hasattr(WorkerWrapperBase, "compile_or_warm_up_model"):
        return

    def with_hook() -> Any:
        del worker.compile_or_warm_up_model
        with worker.around_warm_up():
            return worker.compile_or_warm_up_model()

    worker.compile_or_warm_up_model = with_hook
