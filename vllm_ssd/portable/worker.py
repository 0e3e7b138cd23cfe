"""The portable platform's worker: its threads, its weights and its memory."""

import os
from typing import Any

import psutil
import torch
from vllm.config import CompilationMode

from vllm_ssd.compat.cpu_worker import UncompiledCPUWorker  # isort: skip
from vllm_ssd.compat.check import overrides
from vllm_ssd.compat.cpu_linear import avoid_compiled_products, before_loading_weights
from vllm_ssd.compat.host import cpu_quota
from vllm_ssd.portable.linear import pack_models, reloading, unpack_weights

_DEFAULT_KV_BYTES = 2 << 30
# Compiling needs one pass of any size; vLLM's profile run takes the largest.
_WARM_UP_TOKENS = 16
# vLLM warms its kernels up on a full batch. We have none to build, so only an engine
# small enough to do it in moments does; that keeps the path that GPUs take testable.
_MAX_WARM_UP_REQUESTS = 16


@overrides(UncompiledCPUWorker)
class PortableWorker(UncompiledCPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.requested_cpu_memory = int(
            psutil.virtual_memory().total
            * self.cache_config.resolved_gpu_memory_utilization
        )
        if self.scheduler_config.max_num_seqs > _MAX_WARM_UP_REQUESTS:
            self.vllm_config.kernel_config.enable_jit_warmup = False

    def init_device(self) -> None:
        if "OMP_NUM_THREADS" not in os.environ:
            cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(False) or 1)
            cores = int(min(cores, cpu_quota()))
            torch.set_num_threads(
                max(1, cores // self.parallel_config.local_world_size)
            )
        super().init_device()

    def load_model(self, **kwargs: Any) -> None:
        threads = torch.get_num_threads()
        avoid_compiled_products()
        super().load_model(**kwargs)
        torch.set_num_threads(threads)  # vLLM leaves one, as suits a GPU's host.
        self.pack_weights()
        for model in filter(None, self.models()):
            before_loading_weights(model, unpack_weights)
        if self.model_config.is_hybrid:  # Its layers are slow to import.
            from vllm_ssd.portable.delta_net import use_pytorch

            use_pytorch(self.get_model())

    def pack_weights(self) -> None:
        pack_models(*self.models())

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        with reloading(*filter(None, self.models())):  # MTP layers reload too.
            super().reload_weights(*args, **kwargs)

    def determine_available_memory(self) -> int:
        if self.compilation_config.mode != CompilationMode.NONE:
            tokens = min(_WARM_UP_TOKENS, self.scheduler_config.max_num_batched_tokens)
            self.run_dummy_pass(tokens)
        if self.cache_config.kv_cache_memory_bytes is not None:
            return super().determine_available_memory()
        # vLLM would take nearly all memory, which suits a GPU and not a computer.
        request = self.longest_request_bytes()
        allowed = max(request, _DEFAULT_KV_BYTES)
        if self.cache_config.gpu_memory_utilization is not None:
            used = psutil.Process().memory_info().rss
            allowed = max(0, self.requested_cpu_memory - used)
        return min(allowed, request * self.scheduler_config.max_num_seqs)
