"""The platform class: vLLM's CPU platform without its compiled kernels."""

import os
import shutil
import sysconfig
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm.logger import init_logger
from vllm.platforms.cpu import CpuPlatform

from vllm_ssd.compat.check import overrides
from vllm_ssd.compat.platform import (
    ask_platform_about_async_scheduling,
    replace_cuda_streams,
)

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig

logger = init_logger("vllm.portable")


@overrides(CpuPlatform)
class PortablePlatform(CpuPlatform):
    # Ray's GPUs are only counters, so `ray start --num-gpus N` makes room for N ranks.
    ray_device_key = "GPU"

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel's kernels are for CUDA."""

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        replace_cuda_streams()
        from vllm_ssd.portable import kernels

        kernels.install()

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        ask_platform_about_async_scheduling()

    @classmethod
    def prefers_async_scheduling(cls, vllm_config: "VllmConfig") -> bool:
        """On a CPU it only delays tokens, but speculation in a pipeline needs it."""
        return vllm_config.parallel_config.pipeline_parallel_size > 1

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode

        compilation = vllm_config.compilation_config
        compilation.custom_ops = ["none"]
        # An unset mode is None in vLLM 0.35, and a sentinel in 0.36.
        if not isinstance(compilation.mode, CompilationMode) and not _can_compile():
            logger.warning_once(
                "Running uncompiled, which is slower: torch.compile needs g++ and "
                "Python's headers on a CPU."
            )
            compilation.mode = CompilationMode.NONE

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        parallel, scheduler = vllm_config.parallel_config, vllm_config.scheduler_config
        if parallel.worker_cls == "auto":
            # Once for an engine: its other processes are handed the finished config.
            logger.info_once(
                "Running on the CPU, on the portable platform of vllm-ssd. Set "
                "VLLM_SSD_PORTABLE=0 to turn it off."
            )
            parallel.worker_cls = "vllm_ssd.portable.worker.PortableWorker"
        # The worker sizes its own thread pool, so it needs neither vLLM's core
        # binding nor the process of its own that binding forces.
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        chosen = parallel.distributed_executor_backend, scheduler.async_scheduling
        super().check_and_update_config(vllm_config)
        parallel.distributed_executor_backend, scheduler.async_scheduling = chosen

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        """Any block size will do, unless a block must also hold a recurrent state."""
        if vllm_config.model_config.is_hybrid:
            super().update_block_size_for_backend(vllm_config)

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: Any,
        attn_selector_config: "AttentionSelectorConfig",
        num_heads: int | None = None,
    ) -> str:
        from vllm_ssd.portable.attention import PortableBackend, refuse

        reasons = PortableBackend.validate_configuration(
            device_capability=None, **attn_selector_config._asdict()
        )
        if selected_backend is not None:
            logger.warning_once(
                "The portable platform has one attention backend; %s is not used.",
                selected_backend.name,
            )
        refuse(reasons)
        return f"{PortableBackend.__module__}.{PortableBackend.__name__}"


def _can_compile() -> bool:
    headers = Path(sysconfig.get_path("include"), "Python.h")
    return headers.exists() and shutil.which(os.environ.get("CXX", "g++")) is not None
