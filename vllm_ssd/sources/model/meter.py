"""The proposer's clock and counters: it times each step and wait for the rule.

A GPU idles from a verification's end until the next launch. So in that stretch only the
clock is read, and all learning and counting is put off until the GPU is busy again.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from vllm_ssd.control.rule import Rule
from vllm_ssd.link.client import Drafters
from vllm_ssd.link.messages import Read
from vllm_ssd.link.request import Request
from vllm_ssd.sources.speedup import Speedup, StepSize
from vllm_ssd.trace import Trace


class Verified(NamedTuple):
    """What one step of the target did for one request."""

    slot: int
    tokens: list[int]  # All that were committed since the last that were given.
    accepted: int
    scheduled: int  # Draft positions that it verified, filler included.
    seed: int


class Meter:
    def __init__(
        self,
        rule: Rule,
        client: Drafters,
        trace: Trace,
        clock: Callable[[], float],
    ) -> None:
        self._rule, self._client, self._trace, self._clock = rule, client, trace, clock
        self._counters, self._launched_at = client.counters, clock()
        self._resting: StepSize | None = None  # The last step, if it had width 0.
        self._waited = 0.0  # In this round.
        self._ended_at: float | None = None  # The verification, if it has.
        self._put_off: list[Callable[[], None]] = []
        self.speedup = Speedup(rule.step_seconds, client.counters)

    def stats(self) -> dict[str, Any]:
        return {"estimated_speedup": self.speedup.estimate}

    def later(self, function: Callable[..., None], *args: Any) -> None:
        self._put_off.append(partial(function, *args))

    def settle(self) -> None:
        """Do what was put off, in its order."""
        put_off, self._put_off = self._put_off, []
        for function in put_off:
            function()

    def verified_at(self) -> float:
        """When the verification ended. The first call in a step reads the clock."""
        if self._ended_at is None:
            self._ended_at = self._clock()
            self._trace.end("verify")
        return self._ended_at

    @contextmanager
    def round(self, size: StepSize, batch: list[Verified]) -> Iterator[None]:
        """From the end of a verification until its drafts are served."""
        began, self._waited = self.verified_at(), 0.0
        # A step at width 0 does not wait for the device, so its end is unknown.
        seconds, lost = self._end_step(size, is_timed=not self._resting)
        yield
        self._launch(resting=None)
        drafting, waited = self._launched_at - began, self._waited
        if batch:
            self.later(self._rule.observe_round, drafting - waited, waited, lost)
        if seconds:
            self.later(self._count_step, size, batch, seconds, drafting, lost)
        if self._trace.is_on:  # Its marks must lie where they happened.
            self.settle()

    def rest(self, size: StepSize) -> None:
        """The time between two calls is that of this step or of the one before."""
        last, elapsed = self._resting, self.verified_at() - self._launched_at
        seconds, lost = self._end_step(size, is_timed=size == last)
        self._launch(resting=size)
        self.settle()
        if seconds:
            self.speedup.count_step(size, 0, seconds, 0.0, lost)
            self._counters.resting_steps += not size.prompt_rows
        elif last and size.decoding:  # Whichever step that was, it was a plain one.
            self.speedup.observe(elapsed, elapsed)

    @contextmanager
    def waiting(self, requests: int) -> Iterator[None]:
        began = self._clock()
        with self._trace.span("wait", requests=requests):
            yield
        seconds = self._clock() - began
        self._waited += seconds
        self._counters.wait_seconds += seconds
        passes = self._take_passes()
        self.settle()
        self._rule.observe_wait(passes[-1].rows if passes else requests, seconds)

    def count_drafts(self, seen: list[tuple[Verified, np.ndarray, int, int]]) -> None:
        """Each outcome has its draft, and the first two counts from `move_root`."""
        counters = self._counters
        for one, draft, right, tried in seen:
            self._rule.acceptance.observe(one.slot, len(one.tokens), right, tried)
            if drafted := min(len(draft), one.scheduled):
                counters.drafts += 1
                counters.drafted_tokens += drafted
                counters.side_tokens += sum(draft["is_side"][:drafted].tolist())
                counters.accepted_tokens += min(one.accepted, drafted)

    def count_look_up(
        self, one: Verified, request: Request, is_hit: bool, is_late: bool
    ) -> None:
        counters = self._counters
        counters.lookups += 1
        if is_hit:
            counters.hits += 1
            counters.late += is_late
        elif not self._client.is_up:
            counters.misses_drafter_down += 1
        elif request.is_behind:
            counters.misses_not_followed += 1
        else:
            counters.misses_not_predicted += 1
        name = "miss" if not is_hit else "late hit" if is_late else "hit"
        served = len(request.draft)
        self._trace.mark(name, accepted=one.accepted, of=one.scheduled, served=served)

    def _launch(self, resting: StepSize | None) -> None:
        self._launched_at, self._ended_at, self._resting = self._clock(), None, resting

    def _count_step(
        self, size: StepSize, batch: list[Verified], *seconds: float
    ) -> None:
        self.speedup.count_step(size, sum(one.accepted for one in batch), *seconds)

    def _end_step(self, size: StepSize, is_timed: bool) -> tuple[float, float]:
        """Gives the step's seconds, and those that the drafter caused; 0 if unknown."""
        seconds, rule = self.verified_at() - self._launched_at, self._rule
        is_idle = self._client.is_idle()
        busy = sum(one.seconds for one in self._take_passes())
        # On one device the two take turns, so the target keeps half of its speed.
        lost = min(
            rule.setting.contention * (busy if is_idle else seconds), seconds / 2
        )
        # With no request decoding, the engine may have been idle for a long time.
        if not (is_timed and size.decoding):
            return 0.0, 0.0
        # What a pass under way has taken is a guess, which is used only if it must be.
        if is_idle or rule.setting.overlaps or not rule.setting.contention:
            self.later(rule.observe_step, size.rows + size.prompt_rows, seconds - lost)
        return seconds, lost

    def _take_passes(self) -> list[Read]:
        passes = self._client.passes.copy()
        self._client.passes.clear()
        for one in passes[-2:]:  # A GPU makes many, and each costs time here.
            self.later(self._rule.observe_pass, one.rows, one.seconds)
        return passes
