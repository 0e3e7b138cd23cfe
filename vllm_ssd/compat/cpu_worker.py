"""vLLM's CPU worker, less the parts that need its compiled extension."""

from typing import Any

import torch
from torch.nn import Module
from vllm.platforms import current_platform

from vllm_ssd.compat.check import overrides, require, vllm_imports

with vllm_imports():
    # The first import replaces CUDA's streams and events for those after it.
    from vllm.v1.worker.cpu_worker import CPUWorker  # isort: skip
    from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry
    from vllm.utils.torch_utils import set_random_seed
    from vllm.v1.worker.cpu.model_runner import CPUModelRunner
    from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment

require(CPUWorker, "_should_warm_up_model", "requested_cpu_memory", "get_draft_model")
require(CPUModelRunner, "_dummy_run", "jit_warmup_registry")


@overrides(CPUWorker)
class UncompiledCPUWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        Worker.__init__(self, *args, **kwargs)  # CPUWorker's binds NUMA memory in C++.
        self.parallel_config.disable_custom_all_reduce = True

    def init_device(self) -> None:
        self.device = torch.device("cpu")
        init_worker_distributed_environment(
            self.vllm_config,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            current_platform.dist_backend,
        )
        set_random_seed(self.model_config.seed)
        self.model_runner = CPUModelRunner(self.vllm_config, self.device)

    def compile_or_warm_up_model(self) -> Any:
        # The registry holds Triton kernels to build ahead, which no CPU can do.
        self.model_runner.jit_warmup_registry = JitWarmupRegistry(self.vllm_config)
        return super().compile_or_warm_up_model()

    def models(self) -> tuple[Module, Module | None]:
        """The target, and the draft of one of vLLM's own methods."""
        return self.model_runner.get_model(), self.get_draft_model()

    def run_dummy_pass(self, tokens: int) -> None:
        self.model_runner._dummy_run(tokens, skip_attn=True, is_profile=True)

    def longest_request_bytes(self) -> int:
        layers = self.get_kv_cache_layer_configs().values()
        longest = sum(one.max_memory_usage_bytes(self.vllm_config) for one in layers)
        block = sum(one.spec.page_size_bytes for one in layers)
        return longest + 2 * block  # vLLM's null block, and look-ahead.

    def _should_warm_up_model(self) -> bool:
        return False
