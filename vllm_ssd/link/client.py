"""The worker's side of the link: outcomes in, drafts out, whatever the drafter does."""

import time
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from vllm_ssd.link.channel import ChannelClosed
from vllm_ssd.link.counters import Counters
from vllm_ssd.link.messages import (
    CATCH_UP_PASSES,
    Add,
    Answered,
    Failed,
    Message,
    Progress,
    Remove,
    Report,
    Sampling,
    Step,
)
from vllm_ssd.link.supervisor import Connection, Supervisor
from vllm_ssd.link.table import Entry, Outcome
from vllm_ssd.options import Options
from vllm_ssd.policy import ngram
from vllm_ssd.policy.fallback import Fallback
from vllm_ssd.trace import Trace

_MIN_AUTO_TIMEOUT = 0.25


class Verified(NamedTuple):
    """What one step of the target did for one request."""

    slot: int
    tokens: list[int]  # The accepted draft tokens, then the target's own.
    scheduled: int  # Draft positions that it verified, filler included.
    seed: int


@dataclass
class _Request:
    generation: int
    tokens: list[int]
    sampling: Sampling
    scope: bytes
    draft: list[int] = field(default_factory=list)  # The one being verified.
    source: "LookUp | None" = None  # Where that came from.
    sent: int = 0  # Tokens that the drafter has been told.
    started: bool = False  # Its first token is out, perhaps before a preemption.


@dataclass
class LookUp:
    verified: Verified
    outcome: Outcome
    counted: bool  # A request's first draft is not a look-up.
    followed: bool
    entry: Entry | None = None
    late: bool = False
    waits: bool = False
    guess: list[int] = field(default_factory=list)  # The fallback's.

    @property
    def draft(self) -> list[int]:
        return (self.entry.draft if self.entry else []) or self.guess

    @property
    def ready(self) -> bool:
        return self.entry is not None and self.entry.complete


class DrafterClient:
    def __init__(
        self, supervisor: Supervisor, options: Options, vocab_size: int, trace: Trace
    ) -> None:
        self.counters, self.fallback = Counters(), Fallback(options.fallback)
        self._served_at = 0.0
        self._supervisor, self.table = supervisor, supervisor.table
        self._options, self._vocab_size, self._trace = options, vocab_size, trace
        self._requests: dict[int, _Request] = {}
        self._connection: Connection | None = None
        self._report = Report()
        self._step = self._answered = 0
        # After a wait runs out, nobody waits again until the drafter is heard from.
        self._stalled_at: float | None = None

    def add(
        self,
        slot: int,
        generation: int,
        tokens: list[int],
        sampling: Sampling,
        resumed: bool = False,
        scope: bytes = b"",
    ) -> None:
        self._listen()
        self._requests[slot] = _Request(
            generation, list(tokens), sampling, scope, started=resumed
        )
        self._introduce(slot)

    def remove(self, slot: int) -> None:
        if self._requests.pop(slot, None):
            self._send(Remove(slot))

    def reset_counters(self) -> None:
        self.counters, self.fallback = Counters(), Fallback(self._options.fallback)

    def drafter_is_idle(self) -> bool:
        return self.table.idle_after(self._step)

    def next_drafts(self, batch: list[Verified], draft_len: int) -> list[list[int]]:
        """Up to `draft_len` tokens for each request; none where it has no draft."""
        lookups = self.report_outcomes(batch, draft_len)
        if waiting := [lookup for lookup in lookups if lookup.waits]:
            self._wait(waiting, draft_len)
        empty = [lookup for lookup in lookups if not lookup.draft]
        # Relaxed acceptance would take a guess at its word, and so feed repetition.
        for lookup in empty[
            : self.fallback.guesses * (self._options.accept_top_k == 1)
        ]:
            tokens = self._requests[lookup.verified.slot].tokens
            lookup.guess = ngram.guess(tokens, draft_len, self._vocab_size)
        return self.report_drafts(lookups, draft_len)

    def report_outcomes(
        self, batch: list[Verified], draft_len: int, waits: bool | None = None
    ) -> list[LookUp]:
        """Look each outcome up, and ask the drafter for the drafts worth waiting for.

        `waits` is for a caller that had to decide before the outcomes were known.
        """
        self._listen()
        lookups = [self._commit(verified) for verified in batch]
        if lookups and all(lookup.counted for lookup in lookups):
            self.fallback.verify_seconds.observe(time.monotonic() - self._served_at)
        for lookup in lookups:
            self._look_up(lookup)
            lookup.late = not lookup.ready
        missing = [one for one in lookups if one.late and one.counted and one.followed]
        if missing and draft_len and self.timeout(draft_len):
            if waits is None:
                waits = self.fallback.waits(len(lookups), len(missing))
            if waits:
                for lookup in missing:
                    lookup.waits = True
                asked = [self._progress(lookup, None) for lookup in missing]
                self._send_step(asked, draft_len)
        return lookups

    def report_drafts(self, lookups: list[LookUp], draft_len: int) -> list[list[int]]:
        """Serve what was found, and tell the drafter, which then drafts ahead."""
        drafts = [lookup.draft[:draft_len] for lookup in lookups]
        progress = []
        for lookup, draft in zip(lookups, drafts, strict=True):
            progress.append(self._progress(lookup, draft))
            if lookup.counted and draft_len:
                self._count(lookup)
        self._send_step(progress, draft_len)
        self._served_at = time.monotonic()
        return drafts

    def served(self, slot: int) -> tuple[int, list[int], list[np.ndarray]]:
        """The request's filler, its draft, and the drafter's notes on that draft."""
        request = self._requests[slot]
        entry = request.source and request.source.entry
        notes = list(entry.notes[: len(request.draft)]) if entry else []
        return request.tokens[-1], request.draft, notes

    def timeout(self, draft_len: int) -> float:
        """Seconds that a step may wait; 0 while the drafter is down or overdue."""
        connection = self._connection
        if connection is None or self._stalled_at:
            return 0.0
        if self._options.timeout_ms != "auto":
            return self._options.timeout_ms / 1000
        # Twice an answer: the pass in progress, those to catch up, and the draft.
        slowest_pass = max(connection.ready.slowest_pass, self._report.slowest_pass)
        answer = (1 + CATCH_UP_PASSES + draft_len) * slowest_pass
        return max(_MIN_AUTO_TIMEOUT, 2 * answer)

    def waited(self, seconds: float, ran_out: bool) -> None:
        self.counters.wait_seconds += seconds
        if not ran_out:
            self.fallback.wait_seconds.observe(seconds)
        else:
            self.counters.timeouts += 1
            self._stalled_at = time.monotonic()

    def stats(self) -> dict[str, Any]:
        self._listen()
        connection = self._connection
        return asdict(self.counters) | {
            "draft_kv_usage": self._report.kv_usage,
            "restarts": self._supervisor.restarts,
            "drafter_pid": connection.pid if connection else None,
        }

    def _commit(self, verified: Verified) -> LookUp:
        request, accepted = self._requests[verified.slot], len(verified.tokens) - 1
        if drafted := min(len(request.draft), verified.scheduled):
            self.counters.drafts += 1
            self.counters.drafted_tokens += drafted
            self.counters.accepted_tokens += min(accepted, drafted)
        if verified.scheduled and request.source and request.source.counted:
            self.fallback.tokens[request.source.ready].observe(len(verified.tokens))
        outcome = Outcome(
            request.generation, len(request.tokens), accepted, verified.tokens[-1]
        )
        followed = self.table.follows(verified.slot, request.generation)
        lookup = LookUp(verified, outcome, request.started, followed)
        request.tokens += verified.tokens
        request.sampling = replace(request.sampling, seed=verified.seed)
        request.started = True
        return lookup

    def _look_up(self, lookup: LookUp) -> None:
        found = self.table.look_up(
            lookup.verified.slot, lookup.outcome, self._vocab_size
        )
        lookup.entry = found or lookup.entry

    def _progress(self, lookup: LookUp, draft: list[int] | None) -> Progress:
        verified = lookup.verified
        request = self._requests[verified.slot]
        new, request.sent = request.tokens[request.sent :], len(request.tokens)
        request.draft, request.source = draft or [], lookup
        return Progress(verified.slot, new, verified.seed, draft)

    def _wait(self, waiting: list[LookUp], draft_len: int) -> None:
        connection, began = self._connection, time.monotonic()
        deadline = began + self.timeout(draft_len)

        def owed() -> bool:
            return self._connection is connection and self._answered < self._step

        with self._trace.span("wait", requests=len(waiting)):
            while owed() and (left := deadline - time.monotonic()) > 0:
                self._listen(left)
        for lookup in waiting:
            self._look_up(lookup)
        self.waited(time.monotonic() - began, ran_out=owed())

    def _count(self, lookup: LookUp) -> None:
        counters = self.counters
        counters.lookups += 1
        self.fallback.ready.observe(not lookup.late)
        hit = lookup.entry is not None and lookup.entry.predicted
        if hit:
            counters.hits += 1
            counters.late += lookup.late
        elif self._connection is None or self._stalled_at:
            counters.misses_drafter_down += 1
        elif lookup.followed:
            counters.misses_not_predicted += 1
        else:
            counters.misses_not_followed += 1
        name = "miss" if not hit else "late hit" if lookup.late else "hit"
        self._trace.mark(
            name,
            accepted=lookup.outcome.accepted,
            of=lookup.verified.scheduled,
            served=len(lookup.draft),
        )

    def _send_step(self, requests: list[Progress], draft_len: int) -> None:
        self._step += 1
        self._send(Step(self._step, requests, draft_len))

    def _send(self, message: Message) -> None:
        if self._connection:
            self._connection.channel.send(message)

    def _listen(self, timeout: float = 0.0) -> None:
        """Take in the drafter's messages, or the news that it has gone or is back."""
        connection = self._supervisor.connection
        if connection and connection.fault:
            connection = None
        if connection is not self._connection:
            self._switch_to(connection)
        elif connection:
            try:
                for message in connection.channel.receive(timeout):
                    self._handle(message)
                if (
                    self._stalled_at
                    and time.monotonic() > self._stalled_at + connection.patience
                ):
                    raise ChannelClosed("it stopped answering")
            except ChannelClosed as error:
                connection.fault = connection.fault or str(error)
                self._switch_to(None)

    def _handle(self, message: Message) -> None:
        self._stalled_at = None
        match message:
            case Answered(step):
                self._answered = step
            case Report() as report:
                counters, last = self.counters, self._report
                counters.drafter_rounds += report.rounds - last.rounds
                counters.drafter_round_seconds += (
                    report.round_seconds - last.round_seconds
                )
                counters.drafter_tokens += report.tokens - last.tokens
                self._report = report
            case Failed(error):
                raise ChannelClosed(error)

    def _switch_to(self, connection: Connection | None) -> None:
        if self._connection:
            self._connection.channel.close()
        self._connection, self._report = connection, Report()
        self._stalled_at, self._answered = None, 0
        # The new drafter does not know the drafts in flight, so it assumes filler. Its
        # entries are then all (0, t), which hold whatever the draft was.
        for slot in self._requests:
            self._introduce(slot)

    def _introduce(self, slot: int) -> None:
        request = self._requests[slot]
        request.sent = len(request.tokens)
        self._send(
            Add(
                slot,
                request.generation,
                request.tokens,
                request.sampling,
                request.scope,
            )
        )
