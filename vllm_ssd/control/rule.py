"""One rule for every choice: do it if its tokens a second beat the batch's rate.

A row to verify, a pass to wait for and a prompt for the drafter to read each take time
and add expected tokens. A *price* is the tokens that the batch would make in that time.
See docs/algorithm.md.
"""

from typing import NamedTuple

import numpy as np

from vllm_ssd.control.acceptance import Acceptance
from vllm_ssd.control.curve import Curve
from vllm_ssd.control.ema import EMA
from vllm_ssd.control.width import MEMORY, Round, WidthChooser
from vllm_ssd.tree.drafts import Drafts

# The steps that a request is taken to have left, which must repay reading its prompt.
_HORIZON = 64
# A node is read at this share of the chance that would pay. It adds little to a pass,
# and its best child may be far likelier than the average one.
_READ_MARGIN = 0.5
# A pass may grow to this many times the shortest. A longer one would hold up the next,
# which goes a level deeper.
_LONGEST_PASS = 3


class Setting(NamedTuple):
    """What the rule is told of the engine. It measures the rest."""

    width: int  # K
    budget: int  # The most nodes that a pass reads for a request.
    trims: bool  # Each request has as many rows as it is served, so none is filler.
    overlaps: bool  # The drafter reads nodes during a verification.
    share: float  # Of a pass's time, what a verification beside it loses.
    # The rows at which a step or a pass is first thought twice as long as with one.
    target_knee: float
    drafter_knee: float


class Rule:
    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.step = Curve(setting.target_knee, seconds=1.0)
        self._now, self._batch = 0, 1  # Time is counted in steps here.
        self.drafter_changed()

    def drafter_changed(self) -> None:
        """It has gone, is back, or has new weights. Only the target's costs hold."""
        self.acceptance = Acceptance()
        # Until a pass has been timed it is taken to be free, so that one is made.
        self._pass = Curve(self.setting.drafter_knee, np.finfo(float).eps)
        self._round_trip = EMA(0.0, MEMORY)
        self._choosers: dict[int, WidthChooser] = {}  # By the batch's power of two.
        self._is_catching_up = False

    # What is measured.

    def observe_step(self, rows: int, seconds: float) -> None:
        if self.step.observe(rows, seconds):
            self._chooser.probe.hasten()

    def observe_pass(self, rows: int, seconds: float) -> None:
        if self._pass.observe(rows, seconds):
            self._chooser.probe.hasten()

    def observe_wait(self, rows: int, seconds: float) -> None:
        """A wait is longer than its pass by the link, and by any pass before it. One
        that is longer by a whole step was a fault, and counts as no more than that."""
        longer_by = min(seconds - self._pass(rows), self.step(self._batch))
        self._round_trip.add(max(0.0, longer_by))

    def observe_round(self, wait_seconds: float, other_seconds: float) -> None:
        """What it took to make the drafts that `rows` last saw."""
        chooser, seen = self._chooser, Round(*self._by_row, wait_seconds, other_seconds)
        if chooser.probe.direction > 0:
            # A trial takes longer than the setting would, and the probe pays for that.
            seen = chooser.usual(seen)
            waits, other = wait_seconds - seen.wait_seconds, other_seconds - seen.other_seconds
            lost = waits + other + self._forced_seconds
            chooser.probe.charge(lost / self.step(self._batch))
            if self._is_catching_up:
                return
        chooser.observe(self._now, seen)

    # Within a step.

    def begin(self, slots: list[int], width: int) -> None:
        """Fix this step's prices, before any draft is looked at."""
        batch = self._batch = len(slots)
        self._width = width
        self._accepts = np.array([self.acceptance[slot] for slot in slots])
        speeds = self._chooser.speeds(batch, self.step)
        self._rate = max(speeds[0], speeds[min(width, self._chooser.width)])
        # [1 + rows]: the price of so many draft rows in all.
        self._prices = self._rate * self.step(batch + np.arange(batch * width + 1))
        self._prices -= self._prices[0]
        self._row_price = 0.0  # Where rows are not trimmed, all of them are paid for.
        if self.setting.trims and width:
            self._row_price = (self._prices[1:] / np.arange(1, batch * width + 1)).min()
        passes = self._pass(batch * np.arange(1, self.setting.budget + 2))
        self._budget = int((passes[:-1] <= _LONGEST_PASS * passes[0]).sum())
        row_seconds = (passes[self._budget] - passes[0]) / max(1, batch * self._budget)
        self._node_price = self._rate * row_seconds

    def budgets(self, is_able: np.ndarray, backlogs: np.ndarray) -> np.ndarray:
        """For each request, the nodes that a pass may read. It is 0, and the drafter
        rests, unless a chain of drafts would repay its passes, rows and backlog."""
        setting, batch = self.setting, self._batch
        pass_price = self._rate * self._wait_seconds(batch) / batch
        if setting.overlaps:
            pass_price *= setting.share
        chains = self._accepts[:, None] ** np.arange(1, self._width + 1)
        gains = (chains - self._row_price - pass_price).clip(0).sum(axis=1)
        reading = setting.share * self._rate * self._pass(backlogs) * (backlogs > 0)
        pays = is_able & (gains > reading / _HORIZON)
        self._on_trial = np.zeros(batch, dtype=bool)
        if self._chooser.probe.direction > 0:
            self._on_trial[np.lexsort((backlogs, ~is_able))[0]] = is_able.any()
        pays |= self._on_trial
        self._is_catching_up = 2 * np.count_nonzero(backlogs[pays]) > pays.sum()
        return self._budget * pays

    def waits_for(self, drafts: Drafts, may_wait: np.ndarray) -> np.ndarray:
        """The requests that one more pass should serve before the target goes on."""
        # Reading a node gives it a child, which displaces its match or the last row.
        matched, least = drafts.matched(), self._least_to_join(drafts)
        child = matched + (drafts.open_chances - matched) * self._accepts[:, None]
        gains = child - np.maximum(matched, least[:, None])
        pays = (gains > self._node_price) & may_wait[:, None]
        if gains[pays].sum() <= self._rate * self._wait_seconds(pays.sum()):
            return np.flatnonzero(may_wait & self._on_trial & drafts.is_a_miss)
        return np.flatnonzero(pays.any(axis=1))

    def least_chances(self, drafts: Drafts | None = None) -> np.ndarray:
        """The least chance of a node that is worth reading for these drafts. Without
        them it is for the next ones, and is a chance given their outcome."""
        # A draft's chances add up to a few tokens, so its last has about this one.
        last = _READ_MARGIN / (1 + self._width)
        if drafts:
            last = np.maximum(self._least_to_join(drafts), self._node_price)
        least = _READ_MARGIN * np.maximum(last, self._row_price)
        return least / np.maximum(self._accepts, least + np.finfo(float).eps)

    def rows(self, drafts: Drafts) -> np.ndarray:
        """How many of each draft's tokens the target should verify."""
        counts = self._rows_that_pay(drafts)
        is_served = np.arange(self._width) < counts[:, None]
        is_paid = is_served | (not self.setting.trims)
        self._by_row = (drafts.chances * is_served).mean(axis=0), is_paid.mean(axis=0)
        self._forced_seconds = 0.0
        if self.setting.trims and self._chooser.probe.direction > 0:
            more = np.minimum(counts + counts // 2 + 1, (drafts.chances > 0).sum(axis=1))
            price = self._prices[more.sum()] - self._prices[counts.sum()]
            counts, self._forced_seconds = more, price / self._rate
        return counts

    # Between steps.

    def width(self, batch: int) -> int:
        """The width to ask the scheduler for. Call it once in each step."""
        self._now, self._batch = self._now + 1, batch
        self._round_trip.fade()
        self._chooser.probe.advance(self._now, self._is_catching_up)
        self._is_catching_up = False
        return self._chooser.choose(batch, self.step)

    @property
    def _chooser(self) -> WidthChooser:
        power, setting = self._batch.bit_length(), self.setting
        if power not in self._choosers:
            self._choosers[power] = WidthChooser(
                setting.width, setting.trims, self._now
            )
        return self._choosers[power]

    def _least_to_join(self, drafts: Drafts) -> np.ndarray:
        """The chance with which a new node would displace a row, or repay its own."""
        prices = self._prices[self._rows_that_pay(drafts).sum() :]
        if not self.setting.trims or len(prices) < 2:
            return drafts.last
        each = (prices[1:] - prices[0]) / np.arange(1, len(prices))
        return np.maximum(drafts.last, each.min())

    def _wait_seconds(self, rows: int) -> float:
        return self._pass(rows) + self._round_trip.mean

    def _rows_that_pay(self, drafts: Drafts) -> np.ndarray:
        """The whole batch's likeliest rows, as many as gain most over their price."""
        chances = drafts.chances
        if not self.setting.trims:
            return (chances > 0).sum(axis=1)
        order = (-chances).argsort(axis=None, kind="stable")[: (chances > 0).sum()]
        tokens = np.append(0.0, chances.take(order).cumsum())
        count = (tokens - self._prices[: len(tokens)]).argmax()
        return np.bincount(order[:count] // max(1, self._width), minlength=len(chances))
