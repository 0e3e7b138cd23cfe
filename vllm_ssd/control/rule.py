"""One rule for every choice: do it if its tokens a second beat the batch's rate.

A row to verify, a pass to wait for and a pass on the target's own hardware each take
time and add expected tokens. The times come from two measured curves.
"""

import math
from typing import NamedTuple

import numpy as np

from vllm_ssd.control.curve import Curve
from vllm_ssd.control.ema import Rate
from vllm_ssd.control.pass_time import PassTime
from vllm_ssd.control.width import Width
from vllm_ssd.tree.drafts import Drafts
from vllm_ssd.tree.terms import Terms, Timing

_MEMORY = 16  # In steps.
# The speed-up over a longer time: a first guess, then its memory and weight in steps.
_HOPED_SPEED_UP, _LASTING = 1.2, (128, 8)
_FADING = 0.98  # With each step.
_DEFERRED_STEPS = 6
_LEAST_SHARE = 0.05
_LEAST_MARGIN = 0.5  # A further node adds little to a pass, so doubtful ones are read.
_UNNEEDED = 0.5  # The chance that a request has no further node for a pass to read.
_USUAL_LAST = 0.5  # Over a draft's rows, this is about the chance of its last node.


class Setting(NamedTuple):
    width: int  # K
    trims: bool  # Each request has as many rows as it is served, so none is filler.
    share: float  # Of a pass's time, what a verification is first thought to lose.
    overlap: bool
    # The rows at which a step or a pass is first thought twice as long as with one.
    target_knee: float
    drafter_knee: float
    ratio: bool = False
    is_shared: bool = False  # The drafter serves others too, perhaps from another host.


class Rule:
    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        # The ratio test is biased if a token's row depends on that token, as it would
        # in a choice among all rows at once.
        self._chooses_rows = setting.trims and not setting.ratio
        # On one device the two take turns, so the target keeps half of its speed.
        drag = -math.log(1 - min(setting.share, 0.5))
        self.target = Curve(setting.target_knee, drag)
        self._pass = PassTime(setting.drafter_knee, setting.share, self.target)
        self._width = Width(setting.width, self._chooses_rows)
        self._forget()
        self._lasting = Rate(_HOPED_SPEED_UP, *_LASTING)
        self._batch = self._usual_batch = 1
        self._rate = self._row_price = self._own_row_price = 0.0
        self._round_trip, self._since_a_wait = Rate(0.0, _MEMORY, 0.01), 0

    def observe_pass(self, timing: Timing) -> None:
        self._pass.observe(timing)

    def observe_round_trip(self, seconds: float) -> None:
        """What a wait took besides its passes: the network, and others' turns."""
        self._round_trip.observe(seconds)
        self._since_a_wait = 0

    def observe_step(self, rows: int, seconds: float, busy: float = 0.0) -> float:
        """A step with no prompt in it, for a share of which the drafter was `busy`.

        Gives the seconds that it lost to the drafter.
        """
        self.target.observe(rows, seconds, busy)
        return seconds * -math.expm1(-max(0.0, self.target.drag) * busy)

    def observe_round(
        self, accepted: list[list[int]], rows: int, width: int, drafting: float
    ) -> None:
        """`accepted` has the rows of each request's draft that the target followed.

        `drafting` is all the time that the round took besides its verification.
        """
        batch = len(accepted)
        plain = self.target.hoped(batch)
        drafting = min(drafting / plain, 3.0)  # A longer wait is a fault, not a price.
        tokens = 1 + sum(map(len, accepted)) / batch
        time = self.target.hoped(rows) / plain + drafting
        self._tokens.observe(tokens)
        self._time.observe(time)
        self._lasting.observe(tokens, time)
        self._width.observe(accepted, width, drafting)

    def arrive(self) -> None:
        self._width.arrive(self._batch)

    def try_again(self) -> None:
        """The drafter is back, so the next step drafts."""
        self._width.arrive(1)

    def begin(self, batch: int, width: int) -> None:
        """Fix this step's prices, before any draft is looked at."""
        self._batch = batch = max(1, batch)
        if not self._usual_batch / 2 <= batch <= 2 * self._usual_batch:
            # Rounds at another load are a poor guide to this one.
            self._usual_batch = batch
            self._forget(self._tokens.mean, self._time.mean)
            self._lasting = Rate(min(self._lasting.mean, _HOPED_SPEED_UP), *_LASTING)
        times = self.target.hoped(batch + np.arange(batch * max(width, 1) + 1))
        self._rate = max(1.0, self._speed_up) * batch / times[0]
        cheapest = ((times[1:] - times[0]) / np.arange(1, len(times))).min()
        self._row_price = max(0.0, self._rate * cheapest) * self._setting.trims
        own = (times[0] - self.target(batch / 2)) / (batch / 2)
        further = (self.target.feared(2 * batch) - times[0]) / batch
        self._own_row_price = self._rate * min(own, further) * self._setting.trims

    def rows(self, drafts: Drafts) -> np.ndarray:
        """How many of each draft's tokens the target should verify."""
        chances = drafts.chances
        if not self._chooses_rows:
            return ((chances > 0) & (drafts.parent_chances > self._row_price)).sum(1)
        best = (-chances).argsort(axis=None, kind="stable")
        count = self._values(chances).argmax()
        return np.bincount(best[:count] // chances.shape[1], minlength=len(chances))

    def waits_for(self, drafts: Drafts, trust: np.ndarray) -> np.ndarray:
        """The requests that one more pass should serve before the target goes on."""
        if not drafts.open_chances.any():
            return np.zeros(0, dtype=np.int64)
        matched = drafts.matched()
        added = (drafts.open_chances - matched) * trust[:, None]
        pays = matched + added > np.maximum(drafts.last, self._row_price)[:, None]
        pays &= added > self._node_price
        better = drafts.after_a_pass(added * pays)
        tokens = better.sum() - drafts.chances.sum()
        if self._chooses_rows:
            tokens = self._values(better).max() - self._values(drafts.chances).max()
        repays = tokens > self._rate * self._wait(int(pays.sum()))
        return np.flatnonzero(pays.any(axis=1) & repays)

    def least_chances(
        self, drafts: Drafts, trust: np.ndarray, waiting: bool
    ) -> np.ndarray:
        """Under the root of the next draft, the least chance of a node that is worth
        reading, since the draft might hold its likeliest child."""
        # The next draft's last node is unknown, and is taken to be an ordinary one.
        last = np.full(len(trust), _USUAL_LAST / drafts.rows.shape[1])
        if waiting:
            last = np.maximum(drafts.last, self._node_price)
        return _LEAST_MARGIN * np.maximum(last, self._row_price) / trust

    def gains(self, trust: np.ndarray) -> np.ndarray:
        """Tokens gained by reading a node of chance 1; 0 if the drafter should rest."""
        # The far end of the curve is seldom timed, so it stays hopeful. Following a
        # batch is too dear to do on hope alone, so further rows are taken to cost as
        # much as the second half of the batch's own, unless they are known to be cheap.
        gains = trust - max(self._row_price, self._own_row_price)
        share = self._overlap_cost if self._setting.overlap else 1
        return gains * (gains > share * self._wait_price * self._pass.rest_discount)

    def defers(self, prompt: int) -> bool:
        """Whether the drafter should leave a prompt until the first token is out.

        On shared hardware it would delay that token. A prompt that can be read within
        the step after is left until then, which costs that step its draft. At batch 1,
        where no other request is slowed, it may take a few steps.
        """
        if not (self._setting.share and self._pass.is_timed):
            return False
        steps = _DEFERRED_STEPS if self._batch == 1 else 1
        seconds = self._pass(prompt) * self._pass.slowdown
        return seconds < steps * self.target(self._batch)

    def terms(self, waiting: bool) -> Terms:
        rows = self._batch
        seconds, row = self._pass(rows), (self._pass(rows + 8) - self._pass(rows)) / 8
        rate = self._rate * (1.0 if waiting else self._overlap_cost)
        first = max(seconds - row * (rows - 1), self._pass(1) / 2)
        # While the worker waits, a pass that it may not want must cost it nothing.
        unasked = self._setting.overlap and not (waiting and self._setting.share)
        saved = self._wait_price
        if self._setting.share and not waiting:
            # Reading ahead spares a whole pass only if no other node needs that pass.
            saved = min(saved, self._rate * (row + first * _UNNEEDED**rows))
        return Terms(float(rate), first, row, unasked, float(saved))

    def width(self, batch: int) -> int:
        """The width to ask the scheduler for. Call it once in each step."""
        self._pass.age()
        self._since_a_wait += 1
        width = self._width.choose(
            batch, self.target, self._speed_up, self._lasting.mean
        )
        if not width:
            self._forget()
        return width

    def _wait(self, rows: int) -> float:
        """Once the rule stops waiting, it stops measuring the round trip. So the
        estimate fades, until a wait is tried again."""
        return self._pass(rows) + self._round_trip.mean * _FADING**self._since_a_wait

    def _forget(self, tokens: float = 1.0, time: float = 1.0) -> None:
        """Begin again from a guess at a request's tokens in a step, and at that step's
        time in plain steps."""
        self._tokens, self._time = Rate(tokens, _MEMORY, 2), Rate(time, _MEMORY, 2)

    @property
    def _overlap_cost(self) -> float:
        """What a pass costs during a verification, against one that is waited for."""
        if self._setting.share in (0, 1):
            return self._setting.share
        lost = max(_LEAST_SHARE, -math.expm1(-self.target.drag))
        return min(1.0, lost * self._pass.slowdown)

    @property
    def _wait_price(self) -> float:
        """Tokens that each request forgoes while all of them wait for a pass."""
        return float(self._rate * self._wait(self._batch) / self._batch)

    @property
    def _node_price(self) -> float:
        """Tokens forgone for each further node in a pass that the worker waits for."""
        terms = self.terms(waiting=True)
        return terms.rate * terms.row_seconds

    @property
    def _speed_up(self) -> float:
        return self._tokens.mean / self._time.mean

    def _values(self, chances: np.ndarray) -> np.ndarray:
        """For each n, the tokens of the n likeliest rows less those of their time."""
        likeliest = -np.sort(-chances[chances > 0])
        tokens = np.concatenate(([0.0], likeliest.cumsum()))
        rows = len(chances) + np.arange(len(tokens))
        return tokens - self._rate * self.target.hoped(rows)


class FixedRule(Rule):
    """For a `fallback` other than "auto": whole drafts, whatever they cost."""

    def __init__(self, setting: Setting, waits: bool) -> None:
        super().__init__(setting._replace(share=0.0, trims=False))
        self._waits = waits

    def waits_for(self, drafts: Drafts, trust: np.ndarray) -> np.ndarray:
        return np.flatnonzero(drafts.can_grow & self._waits)

    def gains(self, trust: np.ndarray) -> np.ndarray:
        return np.ones_like(trust)

    def terms(self, waiting: bool) -> Terms:
        return super().terms(waiting)._replace(rate=0.0, wait_price=math.inf)
