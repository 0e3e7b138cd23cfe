"""One run's speed over another's, and how sure that is. See docs/bench.md."""

import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from vllm_ssd.config.options import METHOD
from vllm_ssd.measure.results import DECODING, Run, Timing, Turn, divide

# Below this share of its usual speed, the machine was busy with something else. Threads
# that wait for each other then lose far more than that, so no correction would do.
_BUSY = 0.75
_MOST_BUSY_TURNS = 0.25  # As a share. Fewer only widen the interval.
_STUDENTS_T = (12.71, 4.30, 3.18, 2.78)  # For 95%, by degrees of freedom from 1.


class Ratio(NamedTuple):
    run: Run
    baseline: Run
    speed: float
    per_device: float | None
    per_flop: float | None
    interval: tuple[float, float] | None  # None if there was only one turn.
    was_busy: bool

    @property
    def is_a_tie(self) -> bool:
        if self.was_busy or not self.interval:
            return True
        return self.interval[0] <= 1 <= self.interval[1]

    @property
    def is_a_win(self) -> bool:
        return self.speed > 1 and not self.is_a_tie


class Field(NamedTuple):
    """The fastest run of each kind, in one case."""

    ours: Run | None
    stock: Run | None
    plain: Run | None


def fastest(runs: list[Run], timing: Timing) -> Field:
    def best(candidates: list[Run]) -> Run | None:
        timed = (run for run in candidates if run.speed(timing))
        return max(timed, key=lambda run: run.speed(timing), default=None)

    return Field(
        best([run for run in runs if run.method == METHOD]),
        best([run for run in runs if run.is_stock]),
        best([run for run in runs if run.speculative_config is None]),
    )


class Judge:
    def __init__(self, case: list[Run], everything: list[Run]) -> None:
        """It compares the runs of a case. All the runs show the machine's usual speed.

        One run on a busy machine spoils the case, since it might have been the best.
        """
        self._runs = case
        speeds = [turn.machine for run in everything for turn in run.turns]
        least = _BUSY * float(np.percentile(speeds or [0], 90))
        self.was_busy = any(
            sum(turn.machine < least for turn in run.turns)
            > _MOST_BUSY_TURNS * len(run.turns)
            for run in case
        )

    def ratios(self, timing: Timing) -> Iterator[Ratio]:
        """The best `ssd`, over the best stock method and over plain."""
        ours, *baselines = fastest(self._runs, timing)
        for baseline in baselines:
            if ours and baseline:
                yield self.ratio(ours, baseline, timing)

    def ratio(self, run: Run, baseline: Run, timing: Timing) -> Ratio:
        speed = run.speed(timing) / baseline.speed(timing)
        pairs = _paired_turns(run, baseline, timing)
        # Engines that ran one after the other may have met a machine that had drifted.
        drift = max(
            _drift([(a.machine, b.machine) for a, b in pairs]),
            _drift([(a.memory, b.memory) for a, b in pairs]),
        )
        return Ratio(
            *(run, baseline, speed),
            divide(speed * baseline.devices, run.devices),
            divide(baseline.median(timing.flops), run.median(timing.flops)),
            _interval(pairs, timing, speed, drift) if len(pairs) > 1 else None,
            self.was_busy,
        )


def _drift(speeds: list[tuple[float, float]]) -> float:
    """As a logarithm. A speed that was not measured is 0."""
    return abs(statistics.fmean([math.log(a / b) for a, b in speeds if a and b] or [0]))


def _paired_turns(run: Run, baseline: Run, timing: Timing) -> list[tuple[Turn, Turn]]:
    """Each pair had the same prompts. Older files have only whole repeats."""
    if run.turns and baseline.turns:
        sides = [one.turns for one in (run, baseline)]
    else:
        sides = [
            [
                Turn(0, 1, 1 / speed, 1, 1 / speed)
                for speed in one.values(timing.speed)
                if speed
            ]
            for one in (run, baseline)
        ]
    pairs: list[tuple[Turn, Turn]] = []
    for number in {turn.number for turn in sides[0]}:
        ours, theirs = ([t for t in side if t.number == number] for side in sides)
        pairs += zip(ours, theirs, strict=False)
    return [pair for pair in pairs if all(all(_work(t, timing)) for t in pair)]


def _work(turn: Turn, timing: Timing) -> tuple[float, float]:
    if timing is DECODING:
        return turn.decode_tokens, turn.decode_seconds
    return turn.tokens, turn.seconds


def _interval(
    pairs: list[tuple[Turn, Turn]], timing: Timing, speed: float, drift: float
) -> tuple[float, float]:
    """A jackknife over the pairs, of the logarithm of the ratio of total speeds."""
    work = np.array([(*_work(a, timing), *_work(b, timing)) for a, b in pairs])
    signs, freedom = np.array([1, -1, -1, 1]), len(pairs) - 1
    centre = float(np.log(work.sum(axis=0)) @ signs)
    each_left_out = np.log(work.sum(axis=0) - work) @ signs
    margin = _students_t(freedom) * math.sqrt(freedom * each_left_out.var()) + drift
    low, high = np.exp([centre - margin, centre + margin]).tolist()
    return min(low, speed), max(high, speed)


def _students_t(freedom: int) -> float:
    if freedom <= len(_STUDENTS_T):
        return _STUDENTS_T[freedom - 1]
    return 1.96 + 2.37 / freedom + 3.3 / freedom**2  # Within 0.01 of the table.
