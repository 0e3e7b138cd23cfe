"""The replay: the real proposer, drafter and rule on simulated time.

Recorded draft scores and target tokens stand in for the two models, and a profile
gives their costs. See docs/replay.md.
"""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vllm_ssd.config.options import Options
from vllm_ssd.control.rule import Setting
from vllm_ssd.control.width import SchedulerFeedback
from vllm_ssd.drafter import sizes
from vllm_ssd.drafter.kv.blocks import BlockTable
from vllm_ssd.link.messages import Load, Sampling
from vllm_ssd.link.request import Request
from vllm_ssd.measure.wire import Pair
from vllm_ssd.sources.model.meter import Verified
from vllm_ssd.sources.speedup import StepSize

VOCAB, MAX_LEN, SLOTS = 1 << 20, 4096, 64
Curve = Callable[[float], float]
_WRONG = 1 << 16  # A useless draft's tokens are the recorded ones plus this.


class Text(NamedTuple):
    """A prompt with its answer, and the draft's guesses at each token of the answer."""

    tokens: list[int]
    candidates: np.ndarray  # [answer, children]; row i guesses the token after i.
    probs: np.ndarray

    @property
    def prompt_len(self) -> int:
        return len(self.tokens) - len(self.probs)


class Profile(NamedTuple):
    """A machine's costs. Its curves are in seconds."""

    step: Curve  # By rows.
    draft_pass: Curve  # By rows, on the drafter's own part of the machine.
    look_up: Curve  # The worker's host time in a step that drafts, by requests.
    share: float  # Of the target's speed, what a pass beside it takes.
    is_gpu: bool  # A GPU has async scheduling, and a CPU has synchronous.
    noise: float  # The standard deviation of a time's logarithm.
    lent_speedup: float = 1.0  # Of a pass that the target waits for.


class Situation(NamedTuple):
    """What an engine faces for a stretch of time."""

    texts: Sequence[Text]
    batch: int = 1  # A request arrives as soon as another ends.
    is_closed: bool = False  # Or the next batch arrives once the whole batch has ended.
    useless: float = 0.0  # The share of requests whose draft is sure and wrong.
    drafter_is_dead: bool = False
    prompt_rows: int = 0  # Those of other prompts, in every step.
    row_seconds: float = 0.0  # Added to a step for each of its rows.
    step_slowdown: float = 1.0
    pass_slowdown: float = 1.0
    stalls: float = 0.0  # The share of passes that take ten times as long.
    pauses: float = 0.0  # The share of steps that take a hundred times as long.
    cap: int = Request.cap  # Each request's `{"ssd": N}`.
    max_tokens: int | None = None  # Without it, each answer ends unannounced.


def accepted_rows(draft: np.ndarray, tokens: list[int]) -> list[int]:
    """The path that these tokens take through a draft's rows, from row 1 on."""
    path = [0]
    for index, (token, parent, *_) in enumerate(draft.tolist(), 1):
        if parent == path[-1] and [token] == tokens[len(path) - 1 : len(path)]:
            path.append(index)
    return path[1:]


class RecordedModel:
    """Stands in for `DraftModel`. A node off the true text borrows the scores of the
    true text at its position."""

    mixes_rows = True

    def __init__(
        self,
        load: Load,
        is_gpu: bool,
        guess: Callable[[int, int], tuple[np.ndarray, np.ndarray]],
        spend: Callable[[int], object] = lambda rows: None,
        max_len: int = MAX_LEN,
    ) -> None:
        """`guess` gets a node's seed and position, and `spend` a pass's rows."""
        self.max_tokens, self.max_nodes = (512, 256) if is_gpu else (64, 64)
        self.limits = sizes.limits(load, sizes.node_count(load), max_len, not is_gpu)
        self.table = BlockTable(load.num_slots, max_len)
        self.num_blocks = 2 * self.table.blocks.size  # It never runs short.
        self._guess, self._spend = guess, spend

    def read(self, rows: Any, draws: Any, edits: Any) -> tuple[np.ndarray, ...]:
        self._spend(len(rows.trees))
        tokens, probs = np.zeros((2, len(rows.depths), 8))
        seeds, _, positions, *_ = draws.integers.tolist()
        for node, place in enumerate(zip(seeds, positions, strict=True)):
            tokens[node], probs[node] = self._guess(*place)
        return tokens.astype(np.int64), probs, probs[:, :0]

    def keep(self, nodes: np.ndarray, slots: np.ndarray) -> None:
        """There is no KV to move."""


@dataclass
class _Running:
    number: int  # In order of arrival. It is also the request's seed.
    text: Text
    length: int
    scheduled: int = 0  # Draft positions in the next step.

    @property
    def is_new(self) -> bool:
        return self.length == self.text.prompt_len


class Replay(Pair):
    def __init__(
        self,
        profile: Profile,
        options: Options,
        width: int = 15,
        seed: int = 0,
        kind: Any = None,
        sizes: tuple[int, int] = (
            SLOTS,
            MAX_LEN,
        ),  # The most requests, and tokens of one.
    ) -> None:
        self.tokens = self.steps = self._first_number = 0
        # This leaves out the target's time on prompts, pauses and the machine's drift,
        # which are the same under every setting.
        self.seconds = 0.0
        self.running: dict[int, _Running] = {}  # By slot.
        self._profile, self._situation = profile, Situation(())
        self._rng, self._drift = np.random.default_rng(seed), 0.0
        self._texts: list[Text] = []  # By request number.
        self._branches = options.shape != "chain" and not options.needs_chains
        self._fixed_width = None if options.fallback == "auto" else width
        # Async scheduling hears of a width one step later than synchronous does.
        self._feedback = deque([SchedulerFeedback(width, 8)] * (1 + profile.is_gpu))
        self._busy_seconds = self._look_up_seconds = 0.0
        self._is_waiting = False
        load = Load({}, options, sizes[0], width, 0, VOCAB, False)
        knee = 192 if profile.is_gpu else 12
        overlaps = options.overlaps(profile.share)
        fixed = width, options.most_nodes, not profile.is_gpu, overlaps, profile.share
        model = RecordedModel(load, profile.is_gpu, self._guess, self._spend, sizes[1])
        super().__init__(load, model, Setting(*fixed, knee, knee), kind)

    def enter(self, situation: Situation) -> None:
        """The running requests go on, but for those that the new batch has no room
        for."""
        if situation.drafter_is_dead:
            self.supervisor.connection = None
        elif self._situation.drafter_is_dead:
            self.restart()
        self._situation = situation
        for slot in list(self.running)[situation.batch :]:
            self._finish(slot)

    def begin_afresh(self) -> None:
        """End every request. The next ones take the texts from the first on."""
        for slot in list(self.running):
            self._finish(slot)
        self._first_number = len(self._texts)

    def step(self) -> None:
        self._admit()
        began, running = self.now, self.running.values()
        decoding = [1 + one.scheduled for one in running if not one.is_new]
        prompts = self._situation.prompt_rows
        prompts += sum(one.length for one in running if one.is_new)
        size = StepSize(
            len(decoding), sum(decoding), prompts, len(running) - len(decoding)
        )
        prompt_seconds = self._verify(size.rows + len(running) - size.decoding, size)
        self._propose(list(map(self._accept, self.running)), size)
        for slot, one in list(self.running.items()):
            if one.length == len(one.text.tokens):
                self._finish(slot)
        self.seconds += (self.now - began - prompt_seconds) / np.exp(self._drift)
        self.steps += 1

    def receive(self, timeout: float = 0.0) -> list[Any]:
        self.now, self._look_up_seconds = self.now + self._look_up_seconds, 0.0
        self._is_waiting = timeout > 0
        self._run_drafter(self.now)
        end = self.now + timeout
        while not self.replies.queue and self.drafter_now < end:
            self._run_drafter(min(end, self.drafter_now + timeout / 100))
        if timeout:
            self.now = max(self.now, min([end, *(at for at, _ in self.replies.queue)]))
        self._is_waiting = False
        return self.replies.take(self.now)

    def _admit(self) -> None:
        situation = self._situation
        if situation.is_closed and self.running:
            return
        free = (slot for slot in range(self.load.num_slots) if slot not in self.running)
        for slot in itertools.islice(free, situation.batch - len(self.running)):
            number = len(self._texts)
            text = situation.texts[(number - self._first_number) % len(situation.texts)]
            self._texts.append(text)
            self.running[slot] = _Running(number, text, text.prompt_len)
            request = Request(text.tokens[: text.prompt_len], Sampling(0.0, number))
            request.branches, request.cap = self._branches, situation.cap
            if situation.max_tokens:
                request.end = text.prompt_len + situation.max_tokens
            self.proposer.add(slot, request)

    def _finish(self, slot: int) -> None:
        del self.running[slot]
        self.proposer.remove(slot)

    def _verify(self, decoding: int, size: StepSize) -> float:
        """Gives the seconds that prompts or a pause added to the `decoding` rows."""
        profile, situation = self._profile, self._situation
        self._drift = 0.98 * self._drift + 0.4 * profile.noise * self._rng.normal()
        scale = situation.step_slowdown * self._noise()
        alone, whole = (
            scale * (profile.step(rows) + situation.row_seconds * rows)
            for rows in (decoding, size.rows + size.prompt_rows)
        )
        if situation.pauses and self._rng.random() < situation.pauses:
            whole *= 100
        # The time that is lost to the drafter gives it longer to work.
        added = whole
        while added > 1e-6:
            self.now, busy = self.now + added, self._busy_seconds
            self._run_drafter(self.now)
            added = profile.share * (self._busy_seconds - busy)
        return whole - alone

    def _accept(self, slot: int) -> Verified:
        one, request = self.running[slot], self.proposer.requests[slot]
        draft = request.draft[: one.scheduled]
        truth = one.text.tokens[one.length : -1][: len(draft)]
        accepted = len(accepted_rows(draft, truth))
        one.length += accepted + 1
        self.tokens += accepted + 1
        new = one.text.tokens[len(request.tokens) : one.length]
        return Verified(slot, new, accepted, one.scheduled, one.number)

    def _propose(self, batch: list[Verified], size: StepSize) -> None:
        is_async, feedback = self._profile.is_gpu, self._feedback.popleft()
        width = feedback.width_for(len(batch)) if is_async else feedback.width
        if self._fixed_width is not None:
            width = self._fixed_width
        counts = [0] * len(batch)
        if width or size.rows > size.decoding:
            self._look_up_seconds = self._profile.look_up(len(batch))
            self.proposer.expect([one.slot for one in batch], size, width)
            wanted = self.proposer.next_width()
            counts = self.proposer.propose(batch, size, width).counts.tolist()
            self.now, self._look_up_seconds = self.now + self._look_up_seconds, 0.0
        else:
            self.proposer.rest(size)
            wanted = self.proposer.next_width()
        for one, count in zip(self.running.values(), counts, strict=True):
            one.scheduled = width if is_async else count
        self._feedback.append(SchedulerFeedback(wanted, len(batch)))

    def _guess(self, number: int, position: int) -> tuple[np.ndarray, np.ndarray]:
        text = self._texts[number]
        row = min(max(0, position - text.prompt_len), len(text.probs) - 1)
        # Multiples of this fraction spread the useless requests evenly.
        is_useless = number * 0.618 % 1 < self._situation.useless
        return text.candidates[row] + _WRONG * is_useless, text.probs[row]

    def _spend(self, rows: int) -> None:
        profile, situation = self._profile, self._situation
        seconds = profile.draft_pass(rows) * situation.pass_slowdown * self._noise()
        if self._is_waiting:
            seconds /= profile.lent_speedup
        if self._rng.random() < situation.stalls:
            seconds *= 10
        self.drafter_now += seconds
        self._busy_seconds += seconds

    def _noise(self) -> float:
        return np.exp(self._drift + self._profile.noise * self._rng.normal())

    def _run_drafter(self, until: float) -> None:
        while self.drafter_now < until and not self._situation.drafter_is_dead:
            if not self.one_pass():
                self.drafter_now = min([until, *(at for at, _ in self.outcomes.queue)])
        self.drafter_now = max(self.drafter_now, until)
