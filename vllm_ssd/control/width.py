"""The width that the scheduler gives a whole batch, which is chosen steps ahead."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from vllm_ssd.control.curve import Curve
from vllm_ssd.control.ema import Rate

# At width 0 nothing shows how good drafts would be. So after this many steps, drafting
# is tried for a few rounds, if a hopeful acceptance rate would repay the rows.
_REST_STEPS, _TRIAL_ROUNDS, _HOPE = 40, 4, 0.85
_KEEP = 0.95  # Of the counts, with each round.
# Drafting ends below the least speed-up. Matches come in bursts, so after a long and
# clear gain it goes on through rounds that are no worse than the poor one.
_LEAST_SPEED_UP, _CLEAR_SPEED_UP, _POOR_SPEED_UP = 0.97, 1.08, 0.85
# The most rows of a step whose width the rule chooses. Their logits take 1.2 GiB at a
# vocabulary of 152,000, and a step is bound by arithmetic long before.
MOST_ROWS = 4096


def ladder(width: int) -> list[int]:
    """Few widths, since each needs its own CUDA graphs: 0, 1, 3, 7 and so on, and K."""
    return sorted({min(2**n - 1, width) for n in range(width.bit_length() + 1)})


def widest(width: int, batch: int, rows: int) -> int:
    """The last of the ladder up to `width` that gives the batch at most `rows`."""
    return max(w for w in ladder(width) if not w or batch * (w + 1) <= rows)


class Wish(NamedTuple):
    """What the worker asks of the scheduler."""

    width: int
    batch: int  # The size that the width was chosen for.
    rows: dict[str, int]  # By request, the draft tokens that are not filler.
    parents: Mapping[str, list[int]] = {}  # Of those rows, if a request has a grammar.

    def width_for(self, batch: int) -> int:
        """Less if the load has jumped, so that the rows at most double."""
        return widest(self.width, batch, 2 * self.batch * (self.width + 1))


class Width:
    def __init__(self, width: int, ragged: bool) -> None:
        """In a ragged batch each request has its own rows, up to the width."""
        self._widths, self._ragged = np.array(ladder(width)), ragged
        self._depths = np.arange(width)
        # For each row, the share of requests that had it accepted, and the next one.
        self._reached, self._passed = np.zeros((2, width))
        self._drafting, self._gained = Rate(0.0, 20, 0.1), Rate(1.0, 20, 0.1)
        self._choice, self._trial, self._rested = width, _TRIAL_ROUNDS, 0.0

    def observe(self, accepted: list[list[int]], width: int, drafting: float) -> None:
        """`drafting` is the round's time besides its verification, in plain steps.

        Rows are in order of chance, so this shows what each smaller width would gain.
        """
        rows = [row for path in accepted for row in (0, *path)]
        shares = np.bincount(rows, minlength=len(self._depths) + 1) / len(accepted)
        verified = self._depths < width
        self._reached = _KEEP * self._reached + shares[:-1] * verified
        self._passed = _KEEP * self._passed + shares[1:] * verified
        self._drafting.observe(drafting)
        self._gained.observe(float(shares[1:].sum()))
        self._trial = max(0, self._trial - 1)

    def arrive(self, batch: int) -> None:
        """A new request may be one that drafts well, so the next trial comes sooner."""
        self._rested += _REST_STEPS / batch

    def choose(self, batch: int, target: Curve, speed_up: float, lasting: float) -> int:
        """`speed_up` is that of the last few rounds, and `lasting` that of many."""
        times = target.hoped(batch * (self._widths + 1))
        hoped = self._tokens(np.full(len(self._depths), _HOPE)) / times
        may_pay = hoped.argmax() > 0
        if not self._choice:
            self._rested += 1
            if may_pay and self._rested >= _REST_STEPS:
                self._begin_trial()
        elif not self._ragged:
            # Drafting is taken to cost in proportion to the tokens that it gains.
            tokens = self._tokens(self._acceptance())
            cost = self._drafting.mean / max(self._gained.mean, 0.05) * (tokens - 1)
            best = self._widths[(tokens / (times + cost * times[0])).argmax()]
            self._choice, self._rested = max(int(best), int(self._trial > 0)), 0
        elif not self._trial:
            least = _POOR_SPEED_UP if lasting >= _CLEAR_SPEED_UP else _LEAST_SPEED_UP
            if speed_up < (least if may_pay else 1.02):
                self._choice, self._rested = 0, 0
        return self._choice

    def _begin_trial(self) -> None:
        self._choice = int(self._widths[-1 if self._ragged else 1])
        self._trial = _TRIAL_ROUNDS
        self._reached[:] = self._passed[:] = 0
        self._drafting, self._gained = Rate(0.0, 20, 0.1), Rate(1.0, 20, 0.1)

    def _acceptance(self) -> np.ndarray:
        """How likely each row is against the one before. Where that is seldom seen, it
        is taken to be like the earlier rows.

        The first row counts for little in that, since hopeless requests end there.
        """
        passed, reached = self._passed, self._reached
        first = (passed[0] + 0.35) / (reached[0] + 0.5)
        above = passed.cumsum() - passed[0] + first
        above /= reached.cumsum() - reached[0] + 1
        return np.minimum((passed + 4 * above) / (reached + 4), 1)

    def _tokens(self, acceptance: np.ndarray) -> np.ndarray:
        """For each width of the ladder, a request's tokens in a step."""
        return np.concatenate(([1.0], acceptance.cumprod())).cumsum()[self._widths]
