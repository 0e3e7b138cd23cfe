"""The worker's half of the algorithm: outcomes in, drafts out."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from vllm_ssd.config.options import Options
from vllm_ssd.control.rule import Rule, Setting
from vllm_ssd.link.client import Drafters
from vllm_ssd.link.messages import NEVER, SHORT_BACKLOG
from vllm_ssd.link.request import Request
from vllm_ssd.sources.model.meter import Meter, Verified
from vllm_ssd.sources.speedup import StepSize
from vllm_ssd.trace import Trace
from vllm_ssd.tree import copy
from vllm_ssd.tree.drafts import ROW, Drafts, extend_tails
from vllm_ssd.tree.keys import FIRST_KEY
from vllm_ssd.tree.matches import TAIL, Matches, tail_of
from vllm_ssd.tree.priorities import Aim


class Served(NamedTuple):
    requests: list[Request]
    drafts: Drafts
    counts: np.ndarray  # Of each draft's tokens that the target verifies.


class _Terms(NamedTuple):
    """What the drafter may do for each request in this round."""

    # Those that the terms were set for. A request that cannot be drafted for has NEVER.
    backlogs: list[int]
    budgets: list[int]
    may_wait: np.ndarray
    least: list[float]  # The chance of a node that is worth reading for the next draft.


class Proposer:
    _terms: _Terms

    def __init__(
        self,
        client: Drafters,
        options: Options,
        setting: Setting,
        matches: Matches,
        trace: Trace,
        stages: int = 1,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.client, self._options, self._setting = client, options, setting
        self._matches, self.trace, self._clock = matches, trace, clock
        # With pipeline stages, a running request is in only some of the rounds.
        self._idle_rounds, self._round, self._steps = 2 * stages, 0, 0
        self.requests: dict[int, Request] = {}  # By slot.
        # The width of the drafts that are being made, and the requests that get one.
        self._width, self._sampled, self._changes = setting.width, 0, 0
        self.reset()
        # These compile the loops, which a request must not wait for.
        copy.rehearse(np.zeros(1, ROW))
        none = np.zeros(0)
        self._drafts([]).gain_of_reading(none > 0, none, none, 0.0)

    def reset(self) -> None:
        """Forget what was measured."""
        self.client.counters.reset()
        self._expected: list[int] | None = None  # The slots that `expect` was given.
        self.rule = self._new_rule()
        self._meter = Meter(self.rule, self.client, self.trace, self._clock)

    def stats(self) -> dict[str, Any]:
        self._meter.settle()
        return self.client.stats() | self._meter.stats() | {"width": self._width}

    def drafter_changed(self) -> None:
        """It has gone, is back, or has new weights."""
        self._meter.settle()  # Or the rule would yet learn from the old one.
        self.rule.drafter_changed()

    def add(self, slot: int, request: Request) -> None:
        self.remove(slot)
        self.requests[slot] = request
        request.arrival = self._steps, len(request.tokens)
        self._matches.start(slot, request.tokens, request.scope.of_answers)
        # On shared hardware, reading the prompt now would delay the first token.
        reads_now = bool(self._width) and not self.rule.setting.contention
        root = np.uint64(FIRST_KEY).tobytes()  # The target is at work on that node.
        budget = self.rule.setting.budget if reads_now else 0
        request.aim = self._aim(request, budget, 0.0, root)
        self.client.add(request)

    def remove(self, slot: int) -> None:
        if request := self.requests.pop(slot, None):
            self.client.remove(request)
            self._matches.end(slot)
            self._meter.later(self.rule.acceptance.forget, slot)
            # The tokens from steps at width 0 may not have been seen.
            steps, tokens = request.arrival
            length = max(self._steps - steps, len(request.tokens) - tokens)
            self.rule.observe_answer(length)

    def expect(
        self, slots: list[int], size: StepSize, width: int, has_ended: bool = True
    ) -> None:
        """While the target verifies, do all that does not depend on the outcome.

        `slots` are the requests that will have sampled. `size` is this step's, and
        `width` the next one's.
        """
        if has_ended:
            self._meter.verified_at()
        self._begin_step(size)
        self._expected, self._width, self._sampled = slots, width, len(slots)
        requests = [self.requests[slot] for slot in slots]
        self._follow_only_running(requests)
        if slots:
            self.rule.begin(slots, width)
            self._set_terms(requests, self._backlogs(requests, [0] * len(slots)))

    def propose(self, batch: list[Verified], size: StepSize, width: int) -> Served:
        """From the outcome to the next drafts. A GPU is idle meanwhile."""
        slots = [one.slot for one in batch]
        if slots != self._expected:
            self.expect(slots, size, width)
        self._expected, requests = None, [self.requests[slot] for slot in slots]
        with self._meter.round(size, batch):
            hits = self._move_roots(batch, requests)
            drafts = first = self._drafts(slots)
            if not batch:
                return Served(requests, drafts, drafts.counts)
            may_wait, awaited = self._check_terms(batch, requests), set[int]()
            while len(waiting := self.rule.waits_for(drafts, may_wait)):
                may_wait = may_wait & self._wait(requests, waiting, drafts)
                drafts = self._drafts(slots)
                awaited.update(waiting.tolist())
            served = Served(requests, drafts, self.rule.row_counts(drafts))
            self._serve(served)
            self._meter.later(self._end_look_ups, batch, requests, hits, first, awaited)
        return served

    def rest(self, size: StepSize) -> None:
        """A step at width 0, which may not have ended yet on the device."""
        self._meter.rest(size)
        self._begin_step(size)
        self.rule.rest()
        if self._width:  # The drafter would go on growing trees that nobody looks at.
            for request in self.requests.values():
                request.aim = Aim()
            self.client.step(self.requests.values())
        self._width, self._sampled = 0, size.decoding + size.ended_prompts

    def next_width(self) -> int:
        """What to ask the scheduler for. Call it once in each step."""
        self._steps += 1
        if not any(request.cap for request in self.requests.values()):
            return 0
        if not self._sampled:
            return self._width
        width = self.rule.end_step(self._sampled)
        return 0 if self._meter.speedup.asks_for_a_plain_step() else width

    def _new_rule(self) -> Rule:
        return Rule(self._setting)

    def _begin_step(self, size: StepSize) -> None:
        self._meter.settle()
        self.rule.observe_prompts(size.prompt_rows if size.decoding else 0)
        self.client.listen()
        if self.client.changes != self._changes:
            self._changes = self.client.changes
            self.drafter_changed()

    def _move_roots(self, batch: list[Verified], requests: list[Request]) -> list[bool]:
        """Gives, for each outcome, whether the drafter had predicted it."""
        hits, seen, reading = [], [], self.client.reading
        for one, request in zip(batch, requests, strict=True):
            if request.sampling.seed != one.seed:
                request.sampling = replace(request.sampling, seed=one.seed)
            request.tokens += one.tokens
            right, tried, is_read = request.tree.move_root(one.tokens)
            hits.append(is_read or (request.number, request.tree.key) in reading)
            seen.append((one, request.draft, right, tried))
        self._matches.extend([one.slot for one in batch], [one.tokens for one in batch])
        self._meter.later(self._meter.count_drafts, seen)
        return hits

    def _follow_only_running(self, running: list[Request]) -> None:
        """A streaming session that waits for its input keeps its slot in vLLM, but
        gets no passes, nodes or KV from the drafter."""
        self._round += 1
        for request in running:
            request.last_round = self._round
            self.client.add(request)
        if len(self.requests) > len(running):
            for request in self.requests.values():
                if 0 < request.last_round <= self._round - self._idle_rounds:
                    request.aim = Aim()
                    self.client.remove(request)

    def _drafts(self, slots: list[int]) -> Drafts:
        width, given = self._width, self._options.draft_threshold
        least = 0.0 if given == "auto" else float(given)
        walks, caps, texts = np.zeros((len(slots), 1 + width), ROW), [], []
        for at, slot in enumerate(slots):
            request = self.requests[slot]
            caps.append(cap := min(width, request.room))
            request.tree.write_likeliest(walks[at, : 1 + cap], request.branches, least)
            texts += tail_of(request.tokens)
        tails = np.array(texts, np.int64).reshape(-1, TAIL)
        extend_tails(tails, walks)
        found = self._matches.find(np.array(slots, np.int64), tails, width)
        self._drop_matches(found.chances, walks)
        return Drafts(walks, found, least, np.array(caps, np.int64))

    def _drop_matches(self, chances: np.ndarray, walks: np.ndarray) -> None:
        if not self._options.uses_matches:
            chances[:] = 0

    def _is_late(self, drafts: Drafts) -> np.ndarray:
        return drafts.is_a_miss

    def _longest_awaited_backlog(self) -> int:
        return SHORT_BACKLOG

    def _may_be_delayed(self, requests: list[Request]) -> list[bool]:
        """A wait for a request's first draft would delay its first token."""
        return [one.started for one in requests]

    def _backlogs(self, requests: list[Request], unheard: list[int]) -> list[int]:
        is_up = self.client.is_up
        return [
            min(request.backlog + more, NEVER) if is_up and request.room else NEVER
            for request, more in zip(requests, unheard, strict=True)
        ]

    def _set_terms(self, requests: list[Request], given: list[int]) -> None:
        backlogs = np.array(given)
        is_behind = backlogs > self._longest_awaited_backlog()
        budgets = self.rule.budgets(backlogs < NEVER, backlogs * is_behind)
        for request, behind in zip(requests, is_behind & (budgets > 0), strict=True):
            request.is_behind = behind or request.backlog >= NEVER
        may_wait = (budgets > 0) & ~is_behind & self._may_be_delayed(requests)
        least = self.rule.least_for_the_next_drafts()
        self._terms = _Terms(given, budgets.tolist(), may_wait, least.tolist())

    def _check_terms(
        self, batch: list[Verified], requests: list[Request]
    ) -> np.ndarray:
        """Backlogs seldom change in a step. Gives the requests that may be awaited."""
        # The drafter has yet to hear of the tokens from any steps at width 0.
        unheard = [len(one.tokens) - one.accepted - 1 for one in batch]
        if (backlogs := self._backlogs(requests, unheard)) != self._terms.backlogs:
            self._set_terms(requests, backlogs)
        return self._terms.may_wait

    def _aim(self, request: Request, budget: int, least: float, served: bytes) -> Aim:
        width, overlaps = min(self._width, request.room), self.rule.setting.overlaps
        return Aim(budget, least, width, request.branches, overlaps, served)

    def _wait(
        self, requests: list[Request], waiting: np.ndarray, drafts: Drafts
    ) -> bool:
        """Ask for one more pass. False if there is no use in asking again."""
        budgets, least = self._terms.budgets, self.rule.least_for_a_wait(drafts)
        for at in waiting:
            request = requests[at]
            request.aim = self._aim(request, budgets[at], float(least[at]), b"")
        deadline = self._deadline()
        with self._meter.waiting(len(waiting)):
            self.client.step([requests[at] for at in waiting], is_awaited=True)
            self._meter.settle()
            return self.client.wait_for_pass(deadline) and self._clock() < deadline

    def _deadline(self) -> float:
        """When this step's waits must end."""
        return self._meter.verified_at() + self._timeout()

    def _timeout(self) -> float:
        given = self._options.timeout_ms
        return self.client.patience(self._width) if given == "auto" else given / 1000

    def _serve(self, served: Served) -> None:
        """Tell the drafter what the target verifies next."""
        terms, rows, keys = self._terms, served.drafts.rows, served.drafts.rows["key"]
        for at, count in enumerate(served.counts.tolist()):
            request, own = served.requests[at], keys[at, : 1 + count].tobytes()
            request.draft = rows[at, 1 : 1 + count]
            request.aim = self._aim(request, terms.budgets[at], terms.least[at], own)
        self.client.step(served.requests)

    def _end_look_ups(
        self,
        batch: list[Verified],
        requests: list[Request],
        hits: list[bool],
        drafts: Drafts,  # As they were before any wait.
        awaited: set[int],
    ) -> None:
        """Counts them. From now on these requests' drafts may be waited for."""
        late = self._is_late(drafts).tolist()
        for at, request in enumerate(requests):
            if request.started and request.room and self._width:
                is_late = late[at] or at in awaited
                self._meter.count_look_up(batch[at], request, hits[at], is_late)
            request.started = True
