"""The machine's cores and GPUs: their limits, their memory and their time."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch
from vllm.platforms import current_platform

from vllm_ssd.compat.check import require, vllm_imports

with vllm_imports():
    from vllm.utils import torch_utils
    from vllm.utils.import_utils import import_pynvml

require(torch_utils, "_cgroup_cpu_limit")

# A GPU waits this long before a timed step, about 0.15 s, while the host queues it.
_WAIT_CYCLES = 300_000_000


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


def device_seconds(function: Callable[[], Any], device: torch.device) -> float:
    """On a GPU this leaves out the launches, as a CUDA graph later will."""
    if device.type != "cuda":
        began = time.perf_counter()
        function()
        return time.perf_counter() - began
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_WAIT_CYCLES)
    start.record()
    function()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3
