"""vLLM's schedulers, with a hook for the length of the next drafts."""

from typing import Any

from vllm.config import VllmConfig

from vllm_ssd.compat.check import require, vllm_imports

with vllm_imports():
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.request import Request

__all__ = ["DynamicLength", "ModelRunnerOutput", "SchedulerOutput", "vllms_scheduler"]

require(Scheduler, "dynamic_sd_lookup", "num_spec_tokens", "requests")
require(Scheduler, "schedule", "update_from_output", "reset_prefix_cache")
require(
    SchedulerOutput,
    *("num_spec_tokens_to_schedule", "scheduled_spec_decode_tokens"),
    *("num_scheduled_tokens", "total_num_scheduled_tokens", "scheduled_new_reqs"),
)
require(ModelRunnerOutput, "sampled_token_ids")
require(Request, "cache_salt", "use_structured_output")


def vllms_scheduler(config: VllmConfig) -> type:
    """The one that vLLM would use if the config named none."""
    return AsyncScheduler if config.scheduler_config.async_scheduling else Scheduler


class DynamicLength(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not hasattr(Scheduler, "build_dynamic_sd_lookup"):
            self.dynamic_sd_lookup = self.build_dynamic_sd_lookup()

    def build_dynamic_sd_lookup(self) -> Any:
        """What vLLM indexes by batch size for each step's draft length."""
        raise NotImplementedError
