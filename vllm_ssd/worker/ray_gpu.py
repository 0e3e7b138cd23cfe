"""Under Ray, a GPU that looks idle may be another job's, so the drafter's is booked."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

logger = logging.getLogger("vllm.ssd")

_PATIENCE = 30.0  # Seconds for the actor to start.
_bookings: list[Any] = []  # Ray frees each when this process ends.


class _Booking:
    def gpu(self) -> str:
        import ray

        return str(ray.get_gpu_ids()[0])


def book_gpu(is_usable: Callable[[str], bool]) -> str | None:
    """Ray's id for a free GPU of this node, if there is one."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    if ray.available_resources().get("GPU", 0) < 1:
        return None
    logger.info("SSD asks Ray for a GPU of this node, for up to %.0f s.", _PATIENCE)
    node = ray.get_runtime_context().get_node_id()
    here = NodeAffinitySchedulingStrategy(node, soft=False)
    kind: Any = ray.remote(num_cpus=0, num_gpus=1, scheduling_strategy=here)(_Booking)
    booking = kind.remote()
    with suppress(ray.exceptions.RayError):
        if is_usable(gpu := ray.get(booking.gpu.remote(), timeout=_PATIENCE)):
            _bookings.append(booking)
            return gpu
    ray.kill(booking)
    return None
