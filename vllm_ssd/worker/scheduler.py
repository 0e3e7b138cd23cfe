"""What SSD adds to the engine's scheduler, be it vLLM's or the user's own."""

import hashlib
import time
from collections import deque
from pkgutil import resolve_name
from typing import Any

from vllm.config import VllmConfig

from vllm_ssd.compat.scheduler import (
    DynamicLength,
    ModelRunnerOutput,
    SchedulerOutput,
    vllms_scheduler,
)
from vllm_ssd.policy.back_off import BackOff


def make_scheduler(vllm_config: VllmConfig, **kwargs: Any) -> Any:
    """vLLM calls this as if it were the class."""
    return scheduler_class(vllm_config)(vllm_config=vllm_config, **kwargs)


def scheduler_class(config: VllmConfig) -> type:
    spec = config.speculative_config
    base = spec.ssd_users_scheduler or vllms_scheduler(config)
    if isinstance(base, str):
        base = resolve_name(base)
    backs_off = spec.speculator_config.draft_lengths(config)
    ours = (ScopesPrefixes, BacksOff) if backs_off else (ScopesPrefixes,)
    return type(base.__name__, (*ours, base), {"__module__": __name__})


class ScopesPrefixes:
    """Stamps each new request with the scope in which the drafter may reuse its text.

    A request's `cache_salt`, and resets of the prefix cache, never reach a worker.
    """

    requests: dict[str, Any]
    _resets = 0

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        output = super().schedule(*args, **kwargs)  # type: ignore[misc]
        for new in output.scheduled_new_reqs:
            scope = self._resets, self.requests[new.req_id].cache_salt
            new.ssd_scope = hashlib.blake2b(ascii(scope).encode()).digest()
        return output

    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        self._resets += 1
        return super().reset_prefix_cache(*args, **kwargs)  # type: ignore[misc]


class BacksOff(DynamicLength):
    """Lets `BackOff` set the draft length, which only the scheduler can change."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._in_flight: deque[tuple[SchedulerOutput, float]] = deque()
        self._last_ended = 0.0
        # Pipeline stages take turns at this many batches, each with its own length.
        stages = self.parallel_config.pipeline_parallel_size
        self._lengths = deque([-1] * stages, maxlen=stages)

    def build_dynamic_sd_lookup(self) -> BackOff:
        self._back_off = BackOff(self.num_spec_tokens)
        return self._back_off

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        output = super().schedule(*args, **kwargs)
        self._in_flight.append((output, time.perf_counter()))
        return output

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> Any:
        while self._in_flight:
            step, began = self._in_flight.popleft()
            if step is scheduler_output:
                now = time.perf_counter()
                # Under async scheduling, a step is scheduled while the last one runs.
                seconds, self._last_ended = now - max(began, self._last_ended), now
                if step.total_num_scheduled_tokens:
                    self._observe(step, model_runner_output.sampled_token_ids, seconds)
                break
        return super().update_from_output(scheduler_output, model_runner_output)

    def _observe(
        self, step: SchedulerOutput, sampled: list[list[int]], seconds: float
    ) -> None:
        self._back_off.observe_step(step.total_num_scheduled_tokens, seconds)
        length = step.num_spec_tokens_to_schedule
        drafts = step.scheduled_spec_decode_tokens
        counts = {name: len(drafts.get(name, ())) for name in step.num_scheduled_tokens}
        steady = all(
            rows == counts[name] + 1
            # A grammar cuts drafts short, whatever the length.
            and (counts[name] == length or self._has_grammar(name))
            for name, rows in step.num_scheduled_tokens.items()
        )
        if steady and self._lengths[0] == length and sampled and all(sampled):
            accepted = [min(len(tokens) - 1, length) for tokens in sampled]
            self._back_off.observe_round(length, accepted, seconds)
        self._lengths.append(length if steady else -1)

    def _has_grammar(self, request_id: str) -> bool:
        request = self.requests.get(request_id)
        return bool(request and request.use_structured_output)
