"""What a platform plugin needs of vLLM beyond the `Platform` interface.

vLLM imports this while it is still choosing its platform, so its imports come late.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from vllm_ssd.compat.check import vllm_imports, wrap


def builtin_platform_probes() -> list[Callable[[], str | None]]:
    with vllm_imports():
        from vllm.platforms import builtin_platform_plugins

    return list(builtin_platform_plugins.values())


def replace_cuda_streams() -> None:
    """vLLM's model runner binds them as it is imported, so this must come first."""
    with vllm_imports():
        import vllm.v1.worker.cpu.shm


@cache
def ask_platform_about_async_scheduling() -> None:
    """Have vLLM call `prefers_async_scheduling` when the user has not chosen.

    No platform hook runs before vLLM turns "unset" into "on", after which an explicit
    request cannot be told from the default.
    """
    from vllm.config import VllmConfig
    from vllm.platforms import current_platform

    @wrap(VllmConfig)
    def try_verify_and_update_config(vllms: Any, self: Any) -> None:
        vllms(self)
        unset = self.scheduler_config.async_scheduling is None
        if unset and not current_platform.prefers_async_scheduling(self):
            self.scheduler_config.async_scheduling = False
