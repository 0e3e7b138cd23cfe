"""Finds out which of the machine's devices a drafter could have."""

import os
from dataclasses import replace

import torch
from vllm.config import VllmConfig
from vllm.platforms import current_platform

from vllm_ssd.compat.host import cpu_quota, gpu_memory
from vllm_ssd.config.placement import Host, available_cores
from vllm_ssd.worker.ray_gpu import book_gpu

# The driver and a display hold some memory even on a GPU that nobody computes on.
_IDLE_GPU_BYTES, _IDLE_GPU_SHARE = 3 << 29, 0.1


def describe_host(
    config: VllmConfig, device: torch.device, may_book: bool = False
) -> Host:
    """With `may_book`, a worker under Ray asks Ray for a spare GPU, if it needs one."""
    parallel, spec = config.parallel_config, config.speculative_config
    replica = parallel.data_parallel_rank_local or 0
    replicas = max(spec.ssd_replicas, replica + 1)
    host = Host(
        available_cores(),
        replica=replica,
        replicas=replicas,
        are_siblings=bool(spec.ssd_meeting),
        cpu_quota=cpu_quota(),
    )
    if device.type == "cpu":
        return host
    visible = range(current_platform.device_count())
    usable = list(visible)
    if spec.ssd_device_ids:
        physical = current_platform.visible_device_id_to_physical_device_id
        index = {physical(gpu): gpu for gpu in visible}
        usable = [index[gpu] for gpu in spec.ssd_device_ids if gpu in index]
    taken = replicas * parallel.local_world_size
    is_auto = spec.ssd_options.draft_device == "auto"
    # Those that look spare may be other workers'. Ray may put our own ranks on any.
    if parallel.use_ray or (parallel.data_parallel_external_lb and is_auto):
        taken = len(usable)
    host = replace(
        host,
        gpus=len(visible),
        target_gpus=[*usable[:taken], device.index],
        spare_gpus=[gpu for gpu in usable[taken:] if gpu != device.index],
        own_gpu=device.index,
        is_busy=spec.ssd_busy_gpus.__contains__ if spec.ssd_meeting else is_busy,
    )
    if parallel.use_ray and may_book and is_auto:
        ids = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, visible))
        gpus = {name: gpu for gpu, name in enumerate(ids.split(","))}
        if booked := book_gpu(lambda name: name in gpus and not is_busy(gpus[name])):
            return replace(host, spare_gpus=[gpus[booked]], replica=0, replicas=1)
    return host


def is_busy(gpu: int) -> bool:
    free, total = gpu_memory(gpu)
    return total - free > min(_IDLE_GPU_BYTES, _IDLE_GPU_SHARE * total)
