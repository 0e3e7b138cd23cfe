"""One rule for every choice: do it if its tokens a second beat the batch's rate.

A row to verify, a pass to wait for and a prompt for the drafter to read each take time
and add expected tokens. A *price* is the tokens that the batch would make in that time.
See docs/algorithm.md.
"""

from collections import deque
from typing import Any, NamedTuple

import numpy as np

from vllm_ssd.control.acceptance import Acceptance
from vllm_ssd.control.curve import Curve
from vllm_ssd.control.ema import EMA, MEMORY
from vllm_ssd.control.width import MOST_ROWS, Round, WidthChooser
from vllm_ssd.tree.drafts import Drafts

# A first guess at an answer's tokens, and the memory of their average. An answer's
# gains must repay reading its prompt.
_ANSWER_TOKENS = 256
# In rounds. A drafter that is behind for the length of an answer will never catch up.
_LONGEST_CATCH_UP = _ANSWER_TOKENS
# A node is read at this share of the chance that would pay. It adds little to a pass,
# and its best child may be far likelier than the average one.
_READ_MARGIN = 0.5
# A pass may grow to this many times the shortest. A longer one would hold up the next,
# which goes a level deeper.
_LONGEST_PASS = 2


class Setting(NamedTuple):
    """What the rule is told of the engine. It measures the rest."""

    width: int  # K
    budget: int  # The most nodes that a pass reads for a request.
    trims: bool  # Each request has as many rows as it is served, so none is filler.
    overlaps: bool  # The drafter reads nodes during a verification.
    contention: float  # Of a pass's time, what a verification beside it loses.
    # The rows at which a step or a pass is first thought twice as long as with one.
    target_knee: float
    drafter_knee: float


class Prices(NamedTuple):
    """One step's, which are fixed before any draft is looked at."""

    width: int
    rate: float  # The batch's tokens a second.
    of_rows: np.ndarray  # [1 + batch * width], for so many draft rows in all
    of_a_row: float  # The least that a row costs. It is 0 if rows are not trimmed.
    of_a_node: float  # In a pass that is waited for.
    budget: int  # The nodes of each request that a pass has time for.
    acceptance: np.ndarray  # [batch]
    probe: int  # Its direction: 1 if this step drafts more than pays, and -1 if less.
    catching_up: int  # The rounds in a row before this one that were spent so.


class Rule:
    """While the target verifies, the proposer calls `begin`, `budgets` and `end_step`.
    Given the outcome, it calls `waits_for` until that gives nothing, then `row_counts`.
    `observe_round` can wait for the next step. One at width 0 has only `rest` and
    `end_step`."""

    _prices: Prices
    _expected_wait: float  # The seconds of this step's waits, as they were priced.
    _on_trial: np.ndarray  # Marks the request that a probe drafts for, if there is one.
    _served: tuple[Drafts, np.ndarray]  # With the counts of their rows that pay.

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.step_seconds = Curve(setting.target_knee, seconds=1.0)
        self._now, self._batch = 0, 1  # Time is counted in steps here.
        self._prompt_rows = deque([0], maxlen=2)  # In the last two steps.
        self._answer_tokens = EMA(_ANSWER_TOKENS, _ANSWER_TOKENS)
        self.drafter_changed()

    def drafter_changed(self) -> None:
        """It has gone, is back, or has new weights. Only the target's costs hold."""
        self.acceptance = Acceptance()
        # Until a pass has been timed it is taken to be free, so that one is made.
        self._pass_seconds = Curve(self.setting.drafter_knee, np.finfo(float).eps)
        self._round_trip = EMA(0.0, MEMORY)
        self._choosers: dict[int, WidthChooser] = {}
        # The rounds in a row in which most requests that draft had a long backlog.
        self._catching_up = 0
        # In this round no drafting pays, so any that is done is charged to the probe.
        self._is_forced = False

    # What is measured.

    def observe_prompts(self, rows: int) -> None:
        """The rows that prompts took beside the batch, in any step, timed or not."""
        self._prompt_rows.append(min(rows, MOST_ROWS))  # The curve ends not far beyond.

    def observe_step(self, rows: int, seconds: float) -> None:
        self._observe(self.step_seconds, rows, seconds)

    def observe_pass(self, rows: int, seconds: float) -> None:
        self._observe(self._pass_seconds, rows, seconds)

    def observe_wait(self, rows: int, seconds: float) -> None:
        """A wait is longer than its pass by the link, and by any pass before it. One
        that is longer by a whole step was a fault, and counts as no more than that."""
        longer_by = min(
            seconds - self._pass_seconds(rows), self.step_seconds(self._batch)
        )
        self._round_trip.add(max(0.0, longer_by))

    def observe_answer(self, tokens: int) -> None:
        """Each counts by its length, so that a few very short ones change little."""
        self._answer_tokens.observe(tokens * tokens, tokens)

    def observe_round(self, look_up: float, waits: float, lost: float) -> None:
        """The seconds that it took to make the drafts that `row_counts` last saw, and
        those that the drafter took from the step before."""
        if self._is_forced or (self._prices.probe > 0 and self._is_catching_up):
            self._charge_the_probe(lost + max(0, waits - self._expected_wait))
            lost = 0.0
        if not self._is_catching_up:
            drafts, counts = self._served
            is_served = np.arange(self._prices.width) < counts[:, None]
            tokens = (drafts.chances * is_served).mean(axis=0)
            seconds = self._row_seconds(counts) + look_up + lost
            other = seconds / self.step_seconds(self._batch)
            # A wait that overran has changed the pass's curve, so it will not recur.
            self._chooser.observe(self._now, Round(tokens, self._expected_wait, other))

    def observe_drafts(self, chances: np.ndarray, seconds: float) -> None:
        """For a head, whose step has nothing to choose. It calls this in place of all
        from `begin` to `observe_round`, with each row's mean chance."""
        self._chooser.observe(self._now, Round(chances, seconds, 0.0))

    # Within a step.

    def begin(self, slots: list[int], width: int) -> None:
        batch = self._batch = len(slots)
        speeds = self._chooser.speeds(batch, self._batch_seconds)
        rate = max(speeds[0], speeds[min(width, self._chooser.width)])
        seconds = self._batch_seconds(batch + np.arange(1 + batch * width))
        of_rows = rate * (seconds - seconds[0])
        of_a_row = _cheapest_row(of_rows) if self.setting.trims else 0.0
        passes = self._pass_seconds(batch * np.arange(1, self.setting.budget + 2))
        budget = int((passes[:-1] <= _LONGEST_PASS * passes[0]).sum())
        of_a_node = rate * (passes[budget] - passes[0]) / max(1, batch * budget)
        acceptance = np.array([self.acceptance[slot] for slot in slots])
        self._expected_wait = 0.0
        costs = rate, of_rows, of_a_row, of_a_node, budget
        state = self._chooser.probe.direction, self._catching_up
        self._prices = Prices(width, *costs, acceptance, *state)

    def rest(self) -> None:
        """In place of `begin`, at width 0."""
        self._catching_up = 0

    def budgets(self, is_able: np.ndarray, backlogs: np.ndarray) -> np.ndarray:
        """For each request, the nodes that a pass may read. It is 0, and the drafter
        rests, unless a chain of drafts would repay its passes, rows and backlog.

        `is_able` marks the requests that the drafter could draft for. `backlogs` are 0
        where they are short. If either changes within the step, call this again.
        """
        prices, contention, batch = self._prices, self.setting.contention, self._batch
        price = prices.rate * self._wait_seconds(batch) / batch
        # A few spare rows in a kernel's tile are no reason to draft for a whole batch.
        price += _cheapest_row(prices.of_rows[::batch]) / batch
        if self.setting.overlaps and not contention:
            price = 0.0  # These drafts cost the target nothing unless it uses them.
        chains = prices.acceptance[:, None] ** np.arange(1, prices.width + 1)
        gains = (chains - price).clip(0).sum(axis=1)
        reading = (
            contention * prices.rate * self._pass_seconds(backlogs) * (backlogs > 0)
        )
        self._on_trial = np.zeros(batch, dtype=bool)
        if prices.probe > 0:
            self._on_trial[np.lexsort((backlogs, ~is_able))[0]] = True
        tokens_a_step = 1 + (chains * (chains > price)).sum(axis=1)
        steps_of_an_answer = self._answer_tokens.mean / tokens_a_step
        pays = gains * steps_of_an_answer > reading
        drafts = is_able & (pays | self._on_trial)
        self._is_forced = (drafts & ~pays).any() or not drafts.any()
        is_behind = 2 * np.count_nonzero(backlogs[drafts]) > drafts.sum()
        self._catching_up = prices.catching_up + 1 if is_behind else 0
        return prices.budget * drafts

    def waits_for(self, drafts: Drafts, may_wait: np.ndarray) -> np.ndarray:
        """The requests that one more pass should serve before the target goes on."""
        if not np.count_nonzero(drafts.open_chances[may_wait]):
            return np.zeros(0, dtype=np.int64)
        prices, least = self._prices, self._least_to_join(drafts)
        gain, nodes, waiting = drafts.gain_of_reading(
            may_wait, prices.acceptance, least, prices.of_a_node
        )
        if nodes and gain > prices.rate * (seconds := self._wait_seconds(nodes)):
            self._expected_wait += seconds
            return waiting
        (trial,) = (may_wait & self._on_trial & drafts.is_a_miss).nonzero()
        self._is_forced |= len(trial) > 0
        return trial

    def least_for_a_wait(self, drafts: Drafts) -> np.ndarray:
        """The least chance of a node that is worth reading for these drafts."""
        last = np.maximum(self._least_to_join(drafts), self._prices.of_a_node)
        return self._least_to_read(last)

    def least_for_the_next_drafts(self) -> np.ndarray:
        """Likewise, given the outcome. Those drafts are unknown, so their last row is
        taken to be a weak one, with half the chance of an even spread."""
        return self._least_to_read(1 / (2 * (1 + self._prices.width)))

    def row_counts(self, drafts: Drafts) -> np.ndarray:
        """How many of each draft's tokens the target should verify."""
        prices, counts = self._prices, self._rows_that_pay(drafts)
        self._served = drafts, counts
        if not (prices.probe and self.setting.trims):
            return counts
        # Fewer rows are tried too. Once they look no cheaper, no draft would have them.
        more = np.minimum(counts + counts // 2 + 1, drafts.counts)
        tried, rows = more if prices.probe > 0 else counts // 2, np.arange(prices.width)
        lost = drafts.chances[(rows >= tried[:, None]) & (rows < counts[:, None])]
        price = lost.sum() + prices.of_rows[tried.sum()]
        self._charge_the_probe(
            max(0.0, price / prices.rate - self._row_seconds(counts))
        )
        return tried

    # For the steps to come.

    def end_step(self, batch: int) -> int:
        """Gives the width to ask the scheduler for. `batch` counts the requests that
        have sampled, as in `begin`."""
        self._now, self._batch = self._now + 1, batch
        # A round trip that is thought long is no longer waited for, or timed. So its
        # prior of 0 keeps the weight of one sample, while the others fade.
        self._round_trip.fade()
        self._round_trip.add(0.0, 1 / MEMORY)
        self._chooser.probe.advance(self._now, self._is_catching_up)
        return self._chooser.choose(batch, self._batch_seconds)

    @property
    def _chooser(self) -> WidthChooser:
        """The rows that trimmed drafts get depend on the load, so they have a chooser
        for each power of two of the batch size. Padded drafts share one."""
        trims = self.setting.trims
        power = self._batch.bit_length() if trims else 0
        if power not in self._choosers:
            self._choosers[power] = WidthChooser(self.setting.width, trims, self._now)
        return self._choosers[power]

    @property
    def _is_catching_up(self) -> bool:
        """Such rounds say nothing of drafting, unless the drafter never catches up."""
        return 0 < self._catching_up <= _LONGEST_CATCH_UP

    def _observe(self, curve: Curve, rows: int, seconds: float) -> None:
        has_slowed = curve.observe(rows, seconds)
        if has_slowed:
            self._chooser.probe.begin_afresh(self._now)

    def _row_seconds(self, counts: np.ndarray) -> float:
        """By the curve as it is now, which may have changed since the step's prices."""
        if not self.setting.trims:  # The rows are verified with or without a draft.
            return 0.0
        batch, seconds = self._batch, self._batch_seconds
        return seconds(batch + counts.sum()) - seconds(batch)

    def _batch_seconds(self, rows: Any) -> Any:
        """A step's seconds with these rows, less the prompts' share. If the last two
        steps held prompts, a draft's rows cost what they add on top of those."""
        step, prompts = self.step_seconds, min(self._prompt_rows)
        return step(rows + prompts) - step(self._batch + prompts) + step(self._batch)

    def _charge_the_probe(self, seconds: float) -> None:
        self._chooser.probe.charge(seconds / self.step_seconds(self._batch))

    def _wait_seconds(self, rows: int) -> float:
        return self._pass_seconds(rows) + self._round_trip.mean

    def _least_to_read(self, last: np.ndarray | float) -> np.ndarray:
        """The chance of a node whose child might beat a row with this chance."""
        least = _READ_MARGIN * np.maximum(last, self._prices.of_a_row)
        return least / np.maximum(self._prices.acceptance, least + np.finfo(float).eps)

    def _least_to_join(self, drafts: Drafts) -> np.ndarray:
        """The chance with which a new node would displace a row, or repay its own."""
        if not self.setting.trims:
            return drafts.last
        further = self._prices.of_rows[self._rows_that_pay(drafts).sum() :]
        return np.maximum(drafts.last, _cheapest_row(further))

    def _rows_that_pay(self, drafts: Drafts) -> np.ndarray:
        """The whole batch's likeliest rows, as many as gain most over their price."""
        if not (self.setting.trims and self._prices.width):
            return drafts.counts
        chances, prices = drafts.chances, self._prices
        order = (-chances).argsort(axis=None, kind="stable")[: drafts.counts.sum()]
        tokens = np.append(0.0, chances.take(order).cumsum())
        count = (tokens - prices.of_rows[: len(tokens)]).argmax()
        return np.bincount(order[:count] // prices.width, minlength=len(chances))


def _cheapest_row(prices: np.ndarray) -> float:
    """The least price for each of any number of rows after the first of these."""
    each = (prices[1:] - prices[0]) / np.arange(1, len(prices))
    return float(each.min()) if len(each) else 0.0
