"""vLLM's schedulers, with a hook for the length of the next drafts."""

from typing import Any

from vllm_ssd.compat.check import require, vllm_imports

with vllm_imports():
    from vllm.v1.core.sched import scheduler
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.outputs import ModelRunnerOutput

__all__ = ["AsyncScheduler", "ModelRunnerOutput", "Scheduler", "SchedulerOutput"]

require(scheduler.Scheduler, "dynamic_sd_lookup", "num_spec_tokens", "requests")
require(
    SchedulerOutput,
    *("num_spec_tokens_to_schedule", "scheduled_spec_decode_tokens"),
    *("num_scheduled_tokens", "total_num_scheduled_tokens"),
)
require(ModelRunnerOutput, "sampled_token_ids")


class Scheduler(scheduler.Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not hasattr(scheduler.Scheduler, "build_dynamic_sd_lookup"):
            self.dynamic_sd_lookup = self.build_dynamic_sd_lookup()

    def build_dynamic_sd_lookup(self) -> Any:
        """What vLLM indexes by batch size for each step's draft length."""
        raise NotImplementedError
