"""The real proposer and drafter on simulated time, with made-up models."""

from collections import deque
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from vllm_ssd.tree.terms import CHILDREN

from support.wire import Pair
from vllm_ssd.config.options import Options
from vllm_ssd.control.rule import Setting
from vllm_ssd.control.width import Wish
from vllm_ssd.drafter import loop, sizes
from vllm_ssd.drafter.kv.blocks import BlockTable
from vllm_ssd.link import client
from vllm_ssd.link.messages import Load, Sampling
from vllm_ssd.link.request import Request
from vllm_ssd.sources.model import proposer
from vllm_ssd.sources.model.proposer import Verified
from vllm_ssd.tree.drafts import accepted_rows

VOCAB, LENGTH, SLOTS = 1_000_000, 16_384, 64
HOPELESS = 1000  # A text with a seed from here on has a draft that is sure and wrong.
REPETITIVE = 2000  # From here on it is also made of a few phrases.


class Machine(NamedTuple):
    """A time doubles from no rows to its knee, and a target's step starts at 1."""

    knee: float
    pass_seconds: float
    share: float
    trims: bool


class Phase(NamedTuple):
    seeds: tuple[int, ...]
    target: float = 1.0  # How many times slower than usual.
    drafter: float = 1.0
    dead: bool = False
    stalls: float = 0.0  # The share of passes that take ten times as long.


@cache
def text(seed):
    """The target's tokens, and at each position the draft's guesses for the next."""
    rng = np.random.default_rng(seed)
    first = rng.beta(1.2, 0.4, (LENGTH, 1)).clip(0.1, 0.98)
    probs = np.hstack((first, (1 - first) * 0.35 * 0.5 ** np.arange(CHILDREN - 1)))
    guesses = rng.integers(VOCAB, size=(LENGTH, CHILDREN + 1))
    right = probs * (0.01 if seed >= HOPELESS else 1)
    ranks = (rng.random((LENGTH, 1)) > right.cumsum(axis=1)).sum(axis=1)
    truth = guesses[range(LENGTH), ranks]
    if seed >= REPETITIVE:
        truth = truth[:24].reshape(-1, 2)[rng.integers(12, size=LENGTH // 2)].ravel()
    return [0, *truth.tolist()], guesses[:, :-1], probs


class Model:
    mixes_rows, max_tokens, max_nodes, num_blocks = True, 256, 256, 1 << 13

    def __init__(self, load, on_cpu, spend):
        self.limits = sizes.limits(load, sizes.node_count(load), LENGTH, on_cpu)
        self.table, self._spend = BlockTable(load.num_slots, LENGTH), spend

    def read(self, rows, draws, edits):
        self._spend(len(rows.trees))
        places = list(
            zip(draws.integers[0].tolist(), draws.integers[2].tolist(), strict=True)
        )
        tokens, probs = (
            np.array([text(seed)[part][at] for seed, at in places]).reshape(
                -1, CHILDREN
            )
            for part in (1, 2)
        )
        return tokens.astype(int), probs, probs[:, :0]

    def keep(self, nodes, slots):
        pass


class Simulation(Pair):
    def __init__(self, patch, machine, width=15, **options):
        self._machine, self._rng = machine, np.random.default_rng(0)
        self._phase, self._drift, self._busy_until = Phase(()), 0.0, 0.0
        self._steers = "fallback" not in options
        parsed = Options.parse(options)
        self._branches = parsed.shape != "chain" and not parsed.needs_chains
        self._wishes = deque([Wish(width, 8, {})] * (1 if machine.trims else 2))
        self._width, self._scheduled, self.slots = width, {}, {}
        for module, name in ((loop, "drafter_now"), (proposer, "now"), (client, "now")):
            clock = SimpleNamespace(monotonic=lambda at=name: float(getattr(self, at)))
            patch.setattr(module, "time", clock)
        on_cpu = machine.knee < 100
        load = Load({}, options | {"timeout_ms": 1e6}, SLOTS, width, 0, VOCAB, False)
        guess = 12 if on_cpu else 192
        overlap = options.get("overlap", True)
        share = 0.5 if 0 < machine.share < 1 else machine.share  # That too is a guess.
        setting = Setting(width, machine.trims, share, overlap, guess, guess)
        super().__init__(load, Model(load, on_cpu, self._spend), setting)

    def enter(self, phase, lengths=None):
        """Requests that are in both phases go on."""
        if self._phase.dead != phase.dead:
            self.restart()
        if phase.dead:
            self.supervisor.connection = None
        self._phase = phase
        for seed in self.slots.keys() - set(phase.seeds):
            self.proposer.remove(self.slots.pop(seed)[0])
        for seed in (seed for seed in phase.seeds if seed not in self.slots):
            slot = min(set(range(SLOTS)) - set(self.proposer.requests))
            length = (lengths or {}).get(seed, 20)
            self.slots[seed], self._scheduled[seed] = [slot, length], 0
            prompt, sampling = text(seed)[0][:length], Sampling(0.0, seed)
            self.proposer.add(slot, Request(prompt, sampling, branches=self._branches))

    def lengths(self):
        return {seed: length for seed, (_, length) in self.slots.items()}

    def plain_seconds(self, rows):
        return (1 + rows / self._machine.knee) * self._phase.target

    def step(self):
        """Gives the tokens that it made."""
        rows = sum(1 + self._scheduled[seed] for seed in self.slots)
        self._verify(rows)
        before, batch = (
            sum(self.lengths().values()),
            list(map(self._accept, self.slots)),
        )
        wish = self._wishes.popleft()
        width = wish.width if self._machine.trims else wish.width_for(len(batch))
        width, counts = width if self._steers else self._width, [0] * len(batch)
        if width or rows > len(batch):
            counts = self.proposer.propose(batch, width, rows)[1].tolist()
        else:
            self.proposer.rest(rows)
        counts = counts if self._machine.trims else [width] * len(batch)
        self._scheduled = dict(zip(self.slots, counts, strict=True))
        self._wishes.append(Wish(self.proposer.rule.width(len(batch)), len(batch), {}))
        return sum(self.lengths().values()) - before

    def receive(self, timeout=0.0):
        self._run_drafter(self.now)
        end = self.now + timeout
        while not self.replies.queue and self.drafter_now < end:
            self._run_drafter(min(end, self.drafter_now + 0.01))
        if timeout:
            self.now = max(self.now, min([end, *(at for at, _ in self.replies.queue)]))
        return self.replies.take(self.now)

    def _verify(self, rows):
        self._drift = 0.98 * self._drift + 0.02 * self._rng.normal()
        noise = np.exp(self._drift + 0.05 * self._rng.normal())
        start, seconds, lost = self.now, self.plain_seconds(rows) * noise, 0.0
        # The time that is lost to the drafter gives it longer to work.
        for _ in range(1 if self._machine.share == 1 else 3):
            self._run_drafter(start + seconds + lost)
            busy = min(self._busy_until - start, seconds + lost)
            lost = self._machine.share * max(0.0, busy)
        self.now += seconds + lost
        # The machine's drift is the same for every setting, so speeds leave it out.
        self.drift = np.exp(self._drift)

    def _accept(self, seed):
        (slot, length), truth = self.slots[seed], text(seed)[0]
        request = self.proposer.requests[slot]
        draft = request.draft[: self._scheduled[seed]]
        accepted = len(accepted_rows(draft, truth[length : length + len(draft)]))
        self.slots[seed][1] = end = length + accepted + 1
        new = truth[len(request.tokens) : end]
        return Verified(slot, new, accepted, self._scheduled[seed], seed)

    def _spend(self, rows):
        seconds = self._machine.pass_seconds * (1 + rows / self._machine.knee)
        seconds *= self._phase.drafter * np.exp(self._drift + 0.05 * self._rng.normal())
        if self._phase.stalls and self._rng.random() < self._phase.stalls:
            seconds *= 10
        self.drafter_now += seconds
        self._busy_until = self.drafter_now

    def _run_drafter(self, until):
        while self.drafter_now < until and not self._phase.dead:
            if not self.one_pass():
                self.drafter_now = min([until, *(at for at, _ in self.outcomes.queue)])
        self.drafter_now = max(self.drafter_now, until)
