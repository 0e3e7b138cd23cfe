"""vLLM's schedulers, with hooks for the width and for word from the worker."""

from dataclasses import dataclass, fields
from typing import Any

from vllm.config import VllmConfig

from vllm_ssd.compat.check import overrides, require, vllm_imports

with vllm_imports():
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.metrics.stats import PrefillStats
    from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
    from vllm.v1.request import Request
    from vllm.v1.structured_output import StructuredOutputManager

require(Scheduler, "dynamic_sd_lookup", "vllm_config", "requests")
require(Scheduler, "schedule", "update_from_output", "reset_prefix_cache")
require(Scheduler, "update_draft_token_ids", "should_schedule", "get_grammar_bitmask")
require(
    SchedulerOutput,
    *("num_spec_tokens_to_schedule", "scheduled_spec_decode_tokens"),
    *("num_scheduled_tokens", "total_num_scheduled_tokens", "scheduled_new_reqs"),
)
require(DraftTokenIds, "req_ids", "draft_token_ids")
require(
    Request, "cache_salt", "lora_request", "use_structured_output", "num_output_tokens"
)
require(Request, "prefill_stats")
require(PrefillStats, "num_local_cached_tokens")
require(ModelRunnerOutput, "num_drafted_tokens_per_req", "num_verified_tokens_per_req")
require(StructuredOutputManager, "_get_constraint_bounds")


@overrides(Scheduler)
class SchedulerMixin:
    """The base of what is mixed into vLLM's scheduler, or into a user's."""

    requests: dict[str, Any]
    vllm_config: VllmConfig
    structured_output_manager: Any

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> Any:
        step, output = scheduler_output, model_runner_output
        self._hear(step, output)
        return super().update_from_output(step, output)  # type: ignore[misc]

    def _hear(self, step: SchedulerOutput, output: ModelRunnerOutput) -> None:
        """Called with each step's output, before vLLM takes it in. An override must
        call `super()`, since several mixins may have one."""


def vllms_scheduler(config: VllmConfig) -> type:
    """The one that vLLM would use if the config named none."""
    return AsyncScheduler if config.scheduler_config.async_scheduling else Scheduler


def locally_cached_tokens(request: Request, computed: int) -> int:
    """Of the tokens that are computed as a request is scheduled, those that this
    engine's prefix cache served. A KV connector may have supplied the rest."""
    # vLLM hands these over with the first output. After it, the text is the request's.
    stats = request.prefill_stats
    return stats.num_local_cached_tokens if stats else computed


def tokens_before_grammar(scheduler: Any, request: Request) -> list[int]:
    """Those that end the request's reasoning, if its grammar waits for that."""
    manager = scheduler.structured_output_manager
    if not request.use_structured_output:
        return []
    if not manager._get_constraint_bounds(request, ()).constraint_start:
        return []
    reasoning = scheduler.vllm_config.reasoning_config
    # Some parsers name no such tokens. No token is -1, so then it never begins.
    return (reasoning and reasoning.natural_reasoning_end_token_ids) or [-1]


@dataclass(slots=True)
class _OutputWithFeedback(ModelRunnerOutput):
    speculator_feedback: Any = None


def with_feedback(output: ModelRunnerOutput, feedback: Any) -> ModelRunnerOutput:
    """vLLM's class has slots, so a further field needs a subclass."""
    values = {one.name: getattr(output, one.name) for one in fields(output)}
    return _OutputWithFeedback(**values, speculator_feedback=feedback)


def feedback_in(output: ModelRunnerOutput) -> Any:
    return getattr(output, "speculator_feedback", None)
