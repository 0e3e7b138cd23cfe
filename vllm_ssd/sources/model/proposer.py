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
from vllm_ssd.tree.drafts import Drafts, Row, text_to_match
from vllm_ssd.tree.keys import FIRST_KEY, key_step
from vllm_ssd.tree.matches import TAIL, Matches, tail_of
from vllm_ssd.tree.priorities import Aim


class Served(NamedTuple):
    requests: list[Request]
    drafts: Drafts
    counts: np.ndarray  # Of each draft's tokens that the target verifies.


class Proposer:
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
        # The last step's width, and its requests that sampled.
        self._width, self._sampled, self._changes = setting.width, 0, 0
        self.reset()
        # These compile the loops, which a request must not wait for.
        key_step(0, 0)
        self._drafts([])

    def reset(self) -> None:
        """Forget what was measured."""
        self.client.counters.reset()
        self.rule = self._new_rule()
        self._meter = Meter(self.rule, self.client, self.trace, self._clock)

    def stats(self) -> dict[str, Any]:
        return self.client.stats() | self._meter.stats() | {"width": self._width}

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
            self.rule.acceptance.forget(slot)
            # The tokens from steps at width 0 may not have been seen.
            steps, tokens = request.arrival
            length = max(self._steps - steps, len(request.tokens) - tokens)
            self.rule.observe_answer(length)

    def propose(self, batch: list[Verified], size: StepSize, width: int) -> Served:
        """`batch` and `size` are of the step that has ended, and `width` the next's."""
        self._width, self._sampled = width, len(batch)
        slots = [one.slot for one in batch]
        requests = [self.requests[slot] for slot in slots]
        with self._meter.round(size, batch):
            deadline = self._clock() + self._timeout()
            hits = self._move_roots(batch, requests)
            drafts = self._drafts(slots)
            if not batch:
                return Served(requests, drafts, np.zeros(0, np.int64))
            self.rule.begin(slots, width)
            budgets, may_wait = self._budgets(batch, requests)
            late = self._is_late(drafts)
            while len(waiting := self.rule.waits_for(drafts, may_wait)):
                may_wait &= self._wait(requests, waiting, budgets, drafts, deadline)
                drafts, late[waiting] = self._drafts(slots), True
            served = Served(requests, drafts, self.rule.row_counts(drafts))
            self._serve(served, budgets)
            self._count_look_ups(batch, hits, late)
        return served

    def rest(self, size: StepSize) -> None:
        """A step at width 0, which may not have ended yet on the device."""
        self._meter.rest(size)
        self._notice_the_drafter()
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

    def _notice_the_drafter(self) -> None:
        if self.client.changes != self._changes:
            self._changes = self.client.changes
            self.rule.drafter_changed()

    def _move_roots(self, batch: list[Verified], requests: list[Request]) -> list[bool]:
        """Gives, for each outcome, whether the drafter had predicted it."""
        self._notice_the_drafter()
        self._follow_only_running(requests)
        hits, reading = [], self.client.reading
        for one, request in zip(batch, requests, strict=True):
            self._meter.count_draft(one, request.draft)
            if request.sampling.seed != one.seed:
                request.sampling = replace(request.sampling, seed=one.seed)
            request.tokens += one.tokens
            tree, chosen = request.tree, request.tree.move_root(one.tokens)
            self.rule.acceptance.observe(one.slot, len(one.tokens), chosen)
            hits.append(tree.key in tree.nodes or (request.number, tree.key) in reading)
        self._matches.extend([one.slot for one in batch], [one.tokens for one in batch])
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
        requests, width = [self.requests[slot] for slot in slots], self._width
        given = self._options.draft_threshold
        threshold = 0 if given == "auto" else given
        rooms = [one.room for one in requests]
        walks = [
            one.tree.likeliest(min(width, room), one.branches, threshold)
            for one, room in zip(requests, rooms, strict=True)
        ]
        tails = [
            tail_of(request.tokens[-TAIL:] + text_to_match(walk))
            for request, walk in zip(requests, walks, strict=True)
        ]
        found = self._matches.find(
            np.array(slots, np.int64),
            np.array(tails, np.int64).reshape(-1, TAIL),
            width,
        )
        found.chances[[not self._takes_matches(walk) for walk in walks]] = 0
        return Drafts(walks, found, threshold, rooms)

    def _takes_matches(self, walk: list[Row]) -> bool:
        return self._options.uses_matches

    def _is_late(self, drafts: Drafts) -> np.ndarray:
        return drafts.is_a_miss.copy()

    def _longest_awaited_backlog(self) -> int:
        return SHORT_BACKLOG

    def _budgets(
        self, batch: list[Verified], requests: list[Request]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each request's budget, and whether it may be waited for."""
        # The drafter has yet to hear of the tokens from any steps at width 0.
        unheard = [len(one.tokens) - one.accepted - 1 for one in batch]
        backlogs = np.array([one.backlog for one in requests]) + unheard
        is_able = (backlogs < NEVER) & [one.room > 0 for one in requests]
        is_able &= self.client.is_up
        is_behind = backlogs > self._longest_awaited_backlog()
        budgets = self.rule.budgets(is_able, backlogs * is_behind)
        for request, behind in zip(requests, is_behind & (budgets > 0), strict=True):
            request.is_behind = behind or request.backlog >= NEVER
        # A request's first draft is never waited for, since its first token would be.
        return budgets, (budgets > 0) & ~is_behind & [one.started for one in requests]

    def _aim(self, request: Request, budget: int, least: float, served: bytes) -> Aim:
        width, overlaps = min(self._width, request.room), self.rule.setting.overlaps
        return Aim(int(budget), float(least), width, request.branches, overlaps, served)

    def _wait(
        self,
        requests: list[Request],
        waiting: np.ndarray,
        budgets: np.ndarray,
        drafts: Drafts,
        deadline: float,
    ) -> bool:
        """Ask for one more pass. False if there is no use in asking again."""
        least = self.rule.least_for_a_wait(drafts)
        for at in waiting:
            requests[at].aim = self._aim(requests[at], budgets[at], least[at], b"")
        with self._meter.waiting(len(waiting)):
            self.client.step([requests[at] for at in waiting], is_awaited=True)
            return self.client.wait_for_pass(deadline) and self._clock() < deadline

    def _timeout(self) -> float:
        given = self._options.timeout_ms
        return self.client.patience(self._width) if given == "auto" else given / 1000

    def _serve(self, served: Served, budgets: np.ndarray) -> None:
        """Tell the drafter what the target verifies next."""
        least = self.rule.least_for_the_next_drafts()
        for at, request in enumerate(served.requests):
            rows = served.drafts.rows[at, : 1 + served.counts[at]]
            request.draft, keys = rows[1:], rows["key"].tobytes()
            request.aim = self._aim(request, budgets[at], least[at], keys)
        self.client.step(served.requests)

    def _count_look_ups(
        self, batch: list[Verified], hits: list[bool], late: np.ndarray
    ) -> None:
        for one, is_hit, is_late in zip(batch, hits, late.tolist(), strict=True):
            request = self.requests[one.slot]
            if request.started and request.room and self._width:
                self._meter.count_look_up(one, request, is_hit, is_late)
            request.started = True
