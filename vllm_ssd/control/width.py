"""Between steps: the width with the most tokens a second."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from vllm_ssd.control.acceptance import FIRST_GUESS
from vllm_ssd.control.ema import EMA, MEMORY, TINY
from vllm_ssd.control.probe import Probe

_MARGIN = 1.03  # Another width must be this much faster, or noise would switch them.
# The most rows of a step whose width the rule chooses. Their logits take 1.2 GiB at a
# vocabulary of 152,000, and a step is bound by arithmetic long before.
MOST_ROWS = 4096

Seconds = Callable[[Any], Any]  # Of a step, by its rows.


def ladder(width: int) -> list[int]:
    """Few widths, since each needs its own CUDA graphs: 0, 1, 3, 7 and so on, and K."""
    return sorted({min(2**n - 1, width) for n in range(width.bit_length() + 1)})


def widest(width: int, batch: int, rows: int) -> int:
    """The last of the ladder up to `width` that gives the batch at most `rows`."""
    return max(w for w in ladder(width) if not w or batch * (w + 1) <= rows)


class SchedulerFeedback(NamedTuple):
    """What the worker asks of the scheduler."""

    width: int
    batch: int  # The size that the width was chosen for.
    rows: Mapping[str, int] = {}  # By request, the draft tokens that are not filler.
    parents: Mapping[str, list[int]] = {}  # Of those rows, if a request has a grammar.

    def width_for(self, batch: int) -> int:
        """Less if the load has jumped, so that the rows at most double."""
        return widest(self.width, batch, 2 * self.batch * (self.width + 1))


class Round(NamedTuple):
    """What a step's drafts gain and cost."""

    tokens: np.ndarray  # [width]: each row's mean chance, with 0 where it is not served
    wait_seconds: float
    # In plain steps, so that it holds when the machine's speed changes: the look-up,
    # what the drafter took from the target, and any trimmed drafts' rows.
    other_time: float


class WidthChooser:
    """Learns what each width gains and costs, and chooses the fastest.

    Rows are served in order of chance, so a round also shows what each smaller width
    would have gained.
    """

    def __init__(self, most: int, trims: bool, now: int) -> None:
        # Where each request gets just the rows that pay, a limit on them gains nothing.
        self._widths, self._trims = [0, most] if trims else ladder(most), trims
        self.width, self.probe, self._observed_at = most, Probe(now), now
        # Rows are priced at the rate that this gives. If a guess made that too high,
        # trimmed drafts would get no rows, so they begin from plain decoding's rate.
        guess = np.zeros(most) if trims else FIRST_GUESS ** np.arange(1, most + 1)
        self._tokens = EMA(guess, MEMORY)
        self._wait_per_token, self._other = EMA(0.0, MEMORY), EMA(0.0, MEMORY)

    def observe(self, now: int, seen: Round) -> None:
        for average in (self._tokens, self._wait_per_token, self._other):
            average.fade(now - self._observed_at)
        self._observed_at = now
        tokens, is_seen = np.zeros((2, self._widths[-1]))
        width = len(seen.tokens)
        tokens[:width], is_seen[:width] = seen.tokens, 1
        before = self._tokens.mean[width - 1]
        self._tokens.add(tokens, is_seen)
        if width and before > TINY:  # Unseen rows follow the last that was seen.
            self._tokens.mean[width:] *= self._tokens.mean[width - 1] / before
        self._wait_per_token.add(seen.wait_seconds, tokens.sum())
        self._other.add(seen.other_time)

    def speeds(self, batch: int, step: Seconds) -> np.ndarray:
        """The batch's tokens a second, at each width from 0 to K."""
        gained = np.minimum.accumulate(self._tokens.mean).cumsum()
        rows = batch if self._trims else batch * (2 + np.arange(len(gained)))
        seconds = step(rows) + self._wait_per_token.mean * gained
        seconds += self._other.mean * step(batch)
        return batch * np.append(1 / step(batch), (1 + gained) / seconds)

    def choose(self, batch: int, step: Seconds) -> int:
        """The fastest width, or its neighbour during a probe."""
        speeds = self.speeds(batch, step)
        best = self._widths[speeds[self._widths].argmax()]
        if speeds[best] > _MARGIN * speeds[self.width]:
            self.width = best
            self.probe.hasten()  # The next width along may be faster still.
        # A probe narrows trimmed drafts through their rows, and not to width 0.
        direction = max(self.probe.direction, 0 if self._trims else -1)
        place = self._widths.index(self.width) + direction
        width = self._widths[min(max(place, 0), len(self._widths) - 1)]
        self.probe.charge(max(0.0, 1 - speeds[width] / speeds[self.width]))
        return width
