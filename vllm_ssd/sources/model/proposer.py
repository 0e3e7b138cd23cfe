"""The worker's half of the algorithm: outcomes in, drafts out."""

import time
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from vllm_ssd.config.options import Options
from vllm_ssd.control.ema import Rate, Trust
from vllm_ssd.control.record import Record
from vllm_ssd.control.rule import FixedRule, Rule, Setting
from vllm_ssd.fleet.client import Fleet
from vllm_ssd.link.client import DrafterClient
from vllm_ssd.link.messages import NEVER, SHORT_BACKLOG
from vllm_ssd.link.request import Request
from vllm_ssd.trace import Trace
from vllm_ssd.tree.drafts import Drafts, accepted_rows, text_to_match
from vllm_ssd.tree.keys import key_step
from vllm_ssd.tree.matches import TAIL, Found, Matches, tail_of

_SPEEDUP_MEMORY = 200  # In steps.


class Verified(NamedTuple):
    """What one step of the target did for one request."""

    slot: int
    tokens: list[int]  # All that were committed since the last that were given.
    accepted: int
    scheduled: int  # Draft positions that it verified, filler included.
    seed: int


class Proposer:
    def __init__(
        self,
        client: DrafterClient | Fleet,
        options: Options,
        setting: Setting,
        matches: Matches,
        trace: Trace,
        stages: int = 1,
    ) -> None:
        # With pipeline stages, a running request is in only some of the rounds.
        self._idle_rounds, self._round = 2 * stages, 0
        self.client, self._options, self._setting = client, options, setting
        self._matches, self._trace = matches, trace
        self._is_fixed = options.fallback != "auto"
        self.requests: dict[int, Request] = {}  # By slot.
        self._was_up = True
        self.reset()
        # These compile the loops, which a request must not wait for.
        key_step(0, 0)
        self._drafts(np.zeros(0, dtype=np.int64), [], setting.width)

    def reset(self) -> None:
        """Forget what was measured."""
        waits = self._options.fallback == "wait"
        setting = self._setting
        self.rule = FixedRule(setting, waits) if self._is_fixed else Rule(setting)
        self._served_at, self._width = time.monotonic(), setting.width
        self._resting_rows = 0  # The last step's, if it had width 0.
        # Of the last `propose`, or None if half of its requests were catching up.
        self._propose_seconds: float | None = None
        self._record = Record()
        self._plain, self._spent = (Rate(0.0, _SPEEDUP_MEMORY) for _ in range(2))

    def stats(self) -> dict[str, Any]:
        spent = self._spent.mean
        speedup = self._plain.mean / spent if spent else None
        return self.client.stats() | {
            "width": self._width,
            "estimated_speedup": speedup,
        }

    def add(self, slot: int, request: Request) -> None:
        self.remove(slot)
        self.requests[slot] = request
        self._matches.start(slot, request.tokens, request.scope.of_answers)
        self.rule.arrive()
        is_deferred = not request.started and self.rule.defers(len(request.tokens))
        reads_now = self._uses_drafter(self._width) and not is_deferred
        self.client.add(request, Trust().mean(self._record.mean) * reads_now)

    def remove(self, slot: int) -> None:
        if request := self.requests.pop(slot, None):
            self.client.remove(request)
            self._matches.end(slot)

    def propose(
        self, batch: list[Verified], width: int, rows: int
    ) -> tuple[Drafts, np.ndarray]:
        """Each request's draft, and how many of its tokens the target should verify.

        `rows` are those of the step that has just ended, or 0 if it held a prompt.
        """
        began, verifying = self._observe(batch, rows)
        slots = np.array([one.slot for one in batch], dtype=np.int64)
        requests = [self.requests[one.slot] for one in batch]
        self._follow_only_running(requests)
        hits = self._move_roots(batch, requests)
        trust = np.array([one.tree.trust.mean(self._record.mean) for one in requests])
        self.rule.begin(len(batch), width)

        drafts = self._drafts(slots, requests, width)
        late = drafts.can_grow & (self._is_fixed | drafts.rows["is_open"][:, 0])
        deadline, uses_drafter = began + self._timeout(width), self._uses_drafter(width)
        may_wait = uses_drafter and self.client.is_up
        while may_wait and len(waiting := self._waiting(requests, drafts, trust)):
            late[waiting] = True
            least = self.rule.least_chances(drafts, trust, waiting=True)[waiting]
            may_wait = self._wait(
                [requests[i] for i in waiting], least, width, deadline
            )
            drafts = self._drafts(slots, requests, width)

        served = self.rule.rows(drafts)
        for request, draft, count in zip(requests, drafts.rows, served, strict=True):
            request.draft = draft[1 : 1 + count]
        gains = (self.rule.gains(trust) * uses_drafter).tolist()
        least = self.rule.least_chances(drafts, trust, waiting=False)
        terms = self.rule.terms(waiting=False)
        self.client.step(requests, gains, least.tolist(), width, terms)
        if width:
            self._count(batch, hits, late.tolist(), gains)
        self._end_round(requests, gains, width, began)
        if verifying and batch:
            tokens = 1 + sum(one.accepted for one in batch) / len(batch)
            plain = tokens * float(self.rule.target(len(batch)))
            self._count_step(verifying, verifying + self._served_at - began, plain)
        return drafts, served

    def rest(self, rows: int) -> None:
        """A step at width 0, which may not have ended yet on the device."""
        now, busy = self._busy_share()
        # The time between two calls is that of this step or of the one before.
        if rows and rows == self._resting_rows:
            seconds = now - self._served_at
            lost = self.rule.observe_step(rows, seconds, busy)
            self._count_step(seconds, seconds, seconds - lost)
            self.client.counters.resting_steps += 1
        if self._width:  # The drafter would go on growing trees that nobody looks at.
            self.client.step([], [], [], 0, self.rule.terms(waiting=False))
        self._served_at, self._resting_rows, self._width, self._propose_seconds = (
            now,
            rows,
            0,
            None,
        )

    def _uses_drafter(self, width: int) -> bool:
        """A useless draft rests only if its passes would slow the target."""
        rests = self._record.is_resting and self._setting.share and not self._is_fixed
        return bool(width) and not rests

    def _observe(self, batch: list[Verified], rows: int) -> tuple[float, float]:
        """Teach the rule what the last round cost and gained.

        Gives the time, and the verification's seconds or 0 if they are not known.
        """
        now, busy = self._busy_share()
        if not rows or self._resting_rows:
            return now, 0.0
        lost = self.rule.observe_step(rows, now - self._served_at, busy)
        if self._propose_seconds is not None and self._width:
            accepted = [self._accepted_rows(one) for one in batch]
            self.rule.observe_round(
                accepted, rows, self._width, self._propose_seconds + lost
            )
        return now, now - self._served_at

    def _count_step(self, verifying: float, whole: float, plain: float) -> None:
        """`plain` is the time that plain decoding would take for the same tokens."""
        counters = self.client.counters
        counters.steps += 1
        counters.verify_seconds += verifying
        counters.step_seconds += whole
        counters.plain_seconds += plain
        self._plain.observe(plain)
        self._spent.observe(whole)

    def _follow_only_running(self, running: list[Request]) -> None:
        """A streaming session that waits for its input keeps its slot in vLLM, but
        gets no passes, nodes or KV from the drafter."""
        self._round += 1
        for request in running:
            request.last_round = self._round
            self.client.add(request, 0.0)
        if len(self.requests) > len(running):
            for request in self.requests.values():
                if 0 < request.last_round <= self._round - self._idle_rounds:
                    self.client.remove(request)

    def _accepted_rows(self, one: Verified) -> list[int]:
        draft = self.requests[one.slot].draft[: one.scheduled]
        return accepted_rows(draft, one.tokens[-1 - one.accepted : -1])

    def _busy_share(self) -> tuple[float, float]:
        """The time, and the share of the last step in which the drafter worked."""
        now, is_idle = time.monotonic(), self.client.is_idle()
        if self._setting.is_shared and self.client.is_up and not self._was_up:
            self.rule.try_again()
        self._was_up = self.client.is_up
        share = self._take_passes() / max(now - self._served_at, 1e-9)
        return now, min(share, 1.0) if is_idle else 1.0

    def _take_passes(self) -> float:
        passes = self.client.passes.copy()
        self.client.passes.clear()
        for timing in passes[-2:]:  # A GPU makes many, and each costs time here.
            self.rule.observe_pass(timing)
        return sum(timing.seconds for timing in passes)

    def _move_roots(self, batch: list[Verified], requests: list[Request]) -> list[bool]:
        """Gives, for each outcome, whether the drafter had predicted it."""
        counters, hits = self.client.counters, []
        for one, request in zip(batch, requests, strict=True):
            if drafted := min(len(request.draft), one.scheduled):
                counters.drafts += 1
                counters.drafted_tokens += drafted
                counters.side_tokens += sum(request.draft["is_side"][:drafted].tolist())
                counters.accepted_tokens += min(one.accepted, drafted)
            if request.sampling.seed != one.seed:
                request.sampling = replace(request.sampling, seed=one.seed)
            request.tokens += one.tokens
            (tree := request.tree).move_root(one.tokens, self._record)
            is_next = (request.number, tree.key) in self.client.reading
            hits.append(is_next or tree.key in tree.nodes)
        self._matches.extend([one.slot for one in batch], [one.tokens for one in batch])
        return hits

    def _drafts(self, slots: np.ndarray, requests: list[Request], width: int) -> Drafts:
        options = self._options
        threshold = 0 if options.draft_threshold == "auto" else options.draft_threshold
        walks = [
            one.tree.likeliest(min(width, one.cap), one.branches, threshold)
            for one in requests
        ]
        tails = [
            tail_of(request.tokens[-TAIL:] + text_to_match(walk))
            for request, walk in zip(requests, walks, strict=True)
        ]
        found = self._matches.find(
            slots, np.array(tails, np.int64).reshape(-1, TAIL), width
        )
        on_a_miss = {"ngram": True, "skip": False}.get(options.fallback)
        wanted = [
            options.uses_matches if len(walk) > 1 or on_a_miss is None else on_a_miss
            for walk in walks
        ]
        found = Found(*found[:2], found.chances * np.array(wanted)[:, None])
        drafts = Drafts(walks, found, threshold, [one.cap for one in requests])
        if options.verify == "ratio":
            pairs = zip(requests, walks, strict=True)
            drafts.paths = [request.tree.parents(walk) for request, walk in pairs]
        return drafts

    def _waiting(
        self, requests: list[Request], drafts: Drafts, trust: np.ndarray
    ) -> np.ndarray:
        # A request's first draft is never waited for, since its first token would be.
        due = [one.started and self._is_followed(one) for one in requests]
        drafts.open_chances[~np.array(due, dtype=bool)] = 0
        return self.rule.waits_for(drafts, trust)

    def _wait(
        self, requests: list[Request], least: np.ndarray, width: int, deadline: float
    ) -> bool:
        """Ask for one more pass. False if there is no use in asking again."""
        began, count = time.monotonic(), len(requests)
        terms = self.rule.terms(waiting=True)
        self.client.step(requests, [1.0] * count, least.tolist(), width, terms, True)
        with self._trace.span("wait", requests=count):
            answered = self.client.wait_for_pass(deadline)
        seconds = time.monotonic() - began
        self.client.counters.wait_seconds += seconds
        seconds -= self._take_passes()
        if self._setting.is_shared:
            self.rule.observe_round_trip(max(0.0, seconds))
        return answered and time.monotonic() < deadline

    def _timeout(self, width: int) -> float:
        given = self._options.timeout_ms
        return self.client.patience(width) if given == "auto" else given / 1000

    def _is_followed(self, request: Request) -> bool:
        most = self.client.catch_up_tokens if self._is_fixed else SHORT_BACKLOG
        return request.backlog <= most

    def _count(
        self,
        batch: list[Verified],
        hits: list[bool],
        late: list[bool],
        gains: list[float],
    ) -> None:
        counters = self.client.counters
        for one, is_hit, is_late, gain in zip(batch, hits, late, gains, strict=True):
            request = self.requests[one.slot]
            if not (request.started and request.cap):
                continue
            counters.lookups += 1
            if is_hit:
                counters.hits += 1
                counters.late += is_late
            elif not self.client.is_up:
                counters.misses_drafter_down += 1
            # A drafter that the rule has told to rest is not falling behind.
            elif self._is_followed(request) or (not gain and request.backlog < NEVER):
                counters.misses_not_predicted += 1
            else:
                counters.misses_not_followed += 1
            self._trace.mark(
                "miss" if not is_hit else "late hit" if is_late else "hit",
                accepted=one.accepted,
                of=one.scheduled,
                served=len(request.draft),
            )

    def _end_round(
        self, requests: list[Request], gains: list[float], width: int, began: float
    ) -> None:
        self._served_at, self._width, self._resting_rows = time.monotonic(), width, 0
        # A round in which most requests were catching up says little about drafting.
        catching_up = sum(
            not one.started or (gain > 0 and SHORT_BACKLOG < one.backlog < NEVER)
            for one, gain in zip(requests, gains, strict=True)
        )
        is_fair = 2 * catching_up < len(requests) or not self.client.is_up
        self._propose_seconds = self._served_at - began if is_fair else None
        for request in requests:
            request.started = True
