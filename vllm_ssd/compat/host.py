"""What vLLM knows of the machine's cores and GPUs."""

import math

import torch
from vllm.platforms import current_platform

from vllm_ssd.compat.check import require, vllm_imports

with vllm_imports():
    from vllm.utils import torch_utils
    from vllm.utils.import_utils import import_pynvml

require(torch_utils, "_cgroup_cpu_limit")


def cpu_quota() -> float:
    """The cores' worth of time that this process's container may use."""
    return torch_utils._cgroup_cpu_limit() or math.inf


def gpu_memory(gpu: int) -> tuple[int, int]:
    """A visible GPU's free and total bytes.

    CUDA's own answer would cost a context, and so memory, on each GPU that is asked.
    """
    nvml = import_pynvml()
    try:
        nvml.nvmlInit()
        try:
            index = current_platform.visible_device_id_to_physical_device_id(gpu)
            memory = nvml.nvmlDeviceGetMemoryInfo(
                nvml.nvmlDeviceGetHandleByIndex(index)
            )
            return memory.free, memory.total
        finally:
            nvml.nvmlShutdown()
    except nvml.NVMLError:  # Integrated GPUs do not report their memory this way.
        return torch.cuda.mem_get_info(gpu)
