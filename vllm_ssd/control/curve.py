"""Seconds by rows, learnt from noisy times on a machine whose speed drifts.

A Kalman filter holds the logarithm of the time at a few row counts. Nearly all drift is
common to them, so the curve is a shape times a scale, and a slow minute at one width
says nothing against that width. Its last state is the `drag`: what a busy drafter
adds to the logarithm of a target's time.
"""

import math
from typing import Any

import numpy as np

_KNOTS = np.array(
    [*range(1, 17), 20, 24, 28, 32, 40, 48, 64, 96, 128, 192, 256, 512, 1024, 16384.0]
)
_DOUBLINGS = np.log2(_KNOTS)
# How the shape may differ from the first guess: near row counts differ alike.
_SHAPE = 0.2**2 * np.minimum.outer(_DOUBLINGS, _DOUBLINGS)
_SHAPE += 0.04**2 * np.eye(len(_KNOTS))
_NOISE = 0.06**2
# With each time observed, the scale may move by 2%, and the shape by far less.
_DRIFT = 0.02**2 + _SHAPE / 3000
_SURPRISE = 2.5**2  # A time this many deviations off means that the scale has jumped.


class Curve:
    def __init__(self, knee: float, drag: float = 0.0) -> None:
        """At first, `knee` rows are taken to last twice as long as one."""
        logs = np.log1p(_KNOTS / knee)
        self._logs = np.append(logs, drag)
        self._covariance = np.pad(_SHAPE + 100, (0, 1))
        self._covariance[-1, -1] = (drag / 2) ** 2
        self._drift = np.pad(_DRIFT, (0, 1))
        self._drift[-1, -1] = (drag / 100) ** 2
        self._usual = np.eye(len(_KNOTS))[0]  # The weight of each knot in recent times.
        self._seconds = self._hoped = np.exp(logs)

    @property
    def drag(self) -> float:
        return float(self._logs[-1])

    def __call__(self, rows: Any) -> Any:
        return np.interp(rows, _KNOTS, self._seconds)

    def hoped(self, rows: Any) -> Any:
        """Less where the time is unsure, so that a width is tried if it might win."""
        return np.interp(rows, _KNOTS, self._hoped)

    def feared(self, rows: float) -> float:
        """More where the time is unsure, by the factor that `hoped` is less."""
        return float(self(rows) ** 2 / self.hoped(rows))

    def observe(self, rows: int, seconds: float, busy: float = 0.0) -> None:
        """`busy` is the share of that time in which the drafter worked."""
        place = np.interp(math.log2(rows), _DOUBLINGS, range(len(_KNOTS)))
        weights = np.maximum(0, 1 - abs(np.arange(len(_KNOTS) + 1) - place))
        weights[-1] = busy
        error = math.log(max(seconds, 1e-6)) - weights @ self._logs
        covariance = self._covariance + self._drift
        if error**2 > _SURPRISE * (weights @ covariance @ weights + _NOISE):
            covariance[:-1, :-1] += error**2
        shared = covariance @ weights
        gain = shared / (weights @ shared + _NOISE)
        self._logs += gain * error
        self._covariance = covariance - np.outer(gain, shared)

        # More rows take no less time, and no more than in proportion.
        times = np.minimum.accumulate(np.exp(self._logs[-2::-1]))[::-1]
        self._seconds = np.minimum.accumulate(times / _KNOTS) * _KNOTS
        self._usual += 0.2 * (weights[:-1] - self._usual)
        covariance = self._covariance[:-1, :-1]
        shared = covariance @ self._usual
        doubt = covariance.diagonal() - 2 * shared + self._usual @ shared
        self._hoped = self._seconds * np.exp(-np.sqrt(doubt.clip(0, 0.1)))
