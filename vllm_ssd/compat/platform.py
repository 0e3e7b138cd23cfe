"""What a platform plugin needs of vLLM beyond the `Platform` interface.

vLLM imports this while it is still choosing its platform, so its imports come late.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from vllm_ssd.compat.check import require, require_signature, vllm_imports


def builtin_platform_probes() -> list[Callable[[], str | None]]:
    with vllm_imports():
        from vllm.platforms import builtin_platform_plugins

    return list(builtin_platform_plugins.values())


def replace_cuda_streams() -> None:
    """vLLM's model runner binds them as it is imported, so this must come first."""
    with vllm_imports():
        import vllm.v1.worker.cpu.shm  # noqa: F401


@cache
def ask_platform_about_async_scheduling() -> None:
    """Have vLLM call `prefers_async_scheduling` when the user has not chosen.

    No platform hook runs before vLLM turns "unset" into "on", after which an explicit
    request cannot be told from the default.
    """
    from vllm.config import VllmConfig
    from vllm.platforms import Platform, current_platform

    if hasattr(Platform, "prefers_async_scheduling"):
        return
    require(VllmConfig, "try_verify_and_update_config")
    update = VllmConfig.try_verify_and_update_config

    def update_with_hook(self: Any) -> None:
        update(self)
        unset = self.scheduler_config.async_scheduling is None
        if unset and not current_platform.prefers_async_scheduling(self):
            self.scheduler_config.async_scheduling = False

    require_signature(update, update_with_hook)
    VllmConfig.try_verify_and_update_config = update_with_hook
