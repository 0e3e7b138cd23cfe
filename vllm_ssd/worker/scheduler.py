"""What SSD adds to the engine's scheduler, be it vLLM's or the user's own."""

import hashlib
import secrets
from pkgutil import resolve_name
from typing import Any

from vllm.config import VllmConfig

from vllm_ssd.compat.check import overrides
from vllm_ssd.compat.scheduler import (
    DraftTokenIds,
    ModelRunnerOutput,
    Scheduler,
    SchedulerMixin,
    SchedulerOutput,
    feedback_in,
    locally_cached_tokens,
    tokens_before_grammar,
    vllms_scheduler,
)
from vllm_ssd.config.checks import is_recurrent
from vllm_ssd.control.width import MOST_ROWS, SchedulerFeedback, widest
from vllm_ssd.link.messages import Scope
from vllm_ssd.verify.masks import MasksTrees

_FIRST_BATCH = 8  # Until the worker has spoken, K is taken to suit this many requests.


def make_scheduler(vllm_config: VllmConfig, **kwargs: Any) -> Any:
    """vLLM calls this as if it were the class."""
    return scheduler_class(vllm_config)(vllm_config=vllm_config, **kwargs)


def scheduler_class(config: VllmConfig) -> type:
    spec = config.speculative_config
    base = spec.ssd_users_scheduler or vllms_scheduler(config)
    if isinstance(base, str):
        base = resolve_name(base)
    ours: list[type] = [StampsRequests]
    if spec.speculator_config.knows_the_drafts(config):
        ours.append(CountsDrafts)
    if spec.speculator_config.trims(config):
        ours.append(TrimsDrafts)
    ours.append(MasksTrees)
    if spec.speculator_config.steers(config):
        ours.append(SteersWidth)
    elif is_recurrent(config.model_config):
        ours.append(NeverPadsPrompts)
    in_one_thread = config.parallel_config.distributed_executor_backend == "uni"
    if in_one_thread and config.scheduler_config.async_scheduling and not spec.ssd_head:
        ours.append(ReturnsTokensAtOnce)
    return type(base.__name__, (*ours, base), {"__module__": __name__})


@overrides(Scheduler)
class StampsRequests(SchedulerMixin):
    """Stamps each new request with what never reaches a worker otherwise.

    One stamp is the scope in which its text may be reused, which follows the model,
    `cache_salt`, the adapter, and resets of the prefix cache. The other says when its
    grammar begins.
    """

    _epoch = ""

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        output = super().schedule(*args, **kwargs)  # type: ignore[misc]
        for new in output.scheduled_new_reqs:
            request = self.requests[new.req_id]
            new.ssd_scope = self._scope_of(request, new.num_computed_tokens)
            # A preempted request is followed from its prompt on, as it was at first.
            if not request.num_output_tokens:
                request.ssd_grammar_after = tokens_before_grammar(self, request)
            new.ssd_grammar_after = getattr(request, "ssd_grammar_after", [])
        return output

    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        # A count would come round to another engine's, which may share the drafter.
        self._epoch = secrets.token_hex()
        return super().reset_prefix_cache(*args, **kwargs)  # type: ignore[misc]

    def _scope_of(self, request: Any, computed: int) -> Scope:
        config = self.vllm_config
        adapter = request.lora_request and request.lora_request.lora_name
        salt = request.cache_salt or None  # To vLLM, an empty salt is no salt.
        parts = config.model_config.model, self._epoch, salt, adapter
        digest = hashlib.blake2b(ascii(parts).encode()).digest()
        # Matches would reveal a stranger's answer token by token, through the sizes of
        # streamed chunks. Requests that have one salt already trust each other.
        is_trusted = bool(salt and config.cache_config.enable_prefix_caching)
        cached = locally_cached_tokens(request, computed)
        return Scope(
            digest,
            cached,
            is_trusted or config.speculative_config.ssd_options.share_answers,
        )


@overrides(Scheduler)
class CountsDrafts(SchedulerMixin):
    """Notes the rows that each request was served, and leaves filler out of vLLM's own
    counts."""

    def _hear(self, step: SchedulerOutput, output: ModelRunnerOutput) -> None:
        rows = feedback.rows if (feedback := feedback_in(output)) else {}
        counts = [0] * len(output.req_ids)
        for index, sampled in enumerate(output.sampled_token_ids):
            name = output.req_ids[index]
            if draft := step.scheduled_spec_decode_tokens.get(name):
                served = getattr(self.requests.get(name), "ssd_rows", 0)
                # Filler that happens to be right is accepted, and so must count.
                counts[index] = max(min(served, len(draft)), len(sampled) - 1)
        output.num_drafted_tokens_per_req = output.num_verified_tokens_per_req = counts
        for name in step.num_scheduled_tokens:
            if request := self.requests.get(name):
                request.ssd_rows = rows.get(name, 0)
        super()._hear(step, output)


@overrides(Scheduler)
class TrimsDrafts(SchedulerMixin):
    """Under synchronous scheduling, gives each request just the rows it was served."""

    def update_draft_token_ids(self, draft_token_ids: DraftTokenIds) -> None:
        drafts = draft_token_ids
        trimmed = [
            tokens[: getattr(self.requests.get(name), "ssd_rows", 0)]
            for name, tokens in zip(drafts.req_ids, drafts.draft_token_ids, strict=True)
        ]
        drafts = DraftTokenIds(drafts.req_ids, trimmed)
        super().update_draft_token_ids(drafts)  # type: ignore[misc]


class _Widths:
    """What vLLM indexes by batch size for each step's width."""

    def __init__(self, width: int, trims: bool) -> None:
        self.feedback, self._trims = SchedulerFeedback(width, _FIRST_BATCH), trims

    def __getitem__(self, batch: int) -> int:
        width = self.feedback.width if self._trims else self.feedback.width_for(batch)
        return widest(width, batch, MOST_ROWS)


@overrides(Scheduler)
class SteersWidth(SchedulerMixin):
    """Gives the batch the width that the worker's rule last asked for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        width = self.vllm_config.num_speculative_tokens
        trims = isinstance(self, TrimsDrafts)
        self.dynamic_sd_lookup = self._widths = _Widths(width, trims)

    def _hear(self, step: SchedulerOutput, output: ModelRunnerOutput) -> None:
        self._widths.feedback = feedback_in(output) or self._widths.feedback
        super()._hear(step, output)


@overrides(Scheduler)
class NeverPadsPrompts(SchedulerMixin):
    """Unless its width can change, vLLM pads a prompt of one token with K drafts. A
    recurrent layer would take those into its first state, and change the answer."""

    dynamic_sd_lookup: list[int] | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        width = self.vllm_config.num_speculative_tokens
        sizes = self.vllm_config.scheduler_config.max_num_seqs + 1
        self.dynamic_sd_lookup = self.dynamic_sd_lookup or [width] * sizes


@overrides(Scheduler)
class ReturnsTokensAtOnce(SchedulerMixin):
    """For async scheduling with the worker in the engine's own thread.

    A step that drafts with a model has ended by the time the worker returns. Were the
    next step begun first, its tokens would be held back until that one had ended too.
    """

    _ended: SchedulerOutput | None = None

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        step = super().schedule(*args, **kwargs)  # type: ignore[misc]
        drafts = step.num_spec_tokens_to_schedule or step.scheduled_spec_decode_tokens
        self._ended = step if drafts and step.total_num_scheduled_tokens else None
        return step

    def should_schedule(self) -> bool:
        return self._ended is None and super().should_schedule()  # type: ignore[misc]

    def _hear(self, step: SchedulerOutput, output: ModelRunnerOutput) -> None:
        if step is self._ended:
            self._ended = None
        super()._hear(step, output)
