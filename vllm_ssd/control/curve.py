"""Seconds by rows, learnt from noisy times on a machine whose speed drifts.

A Kalman filter holds the logarithm of the time at a few row counts. Nearly all drift is
common to them, so the curve is a shape times a scale, and a slow minute at one width
says nothing against that width.
"""

import math
from typing import Any

import numpy as np

# Kernels work in tiles, so small row counts each have a time of their own.
_KNOTS = np.array(
    [*range(1, 17), 20, 24, 28, 32, 40, 48, 64, 96, 128, 192, 256, 512, 1024, 16384.0]
)
# These four are standard deviations of a time's logarithm.
_NOISE = 0.06  # Steps on a busy CPU vary by about this much.
# Doubling the rows may add up to 0.7, which must not look like an outlier.
_SHAPE_DOUBT = 0.3
_SCALE_DRIFT = 0.02  # In a step. Contexts grow, and other programs come and go.
_SHAPE_DRIFT = 0.004  # In a step. A probe then outweighs what the last probe found.
_OUTLIER = 2.5  # Noise alone is this many deviations off once in eighty steps.
# What is thought too slow is no longer done, or timed. So two stalls in a row may raise
# the estimate only this many times.
_LARGEST_RISE = 2

_DOUBLINGS = np.log2(_KNOTS)
_NEARNESS = np.minimum.outer(_DOUBLINGS, _DOUBLINGS)  # Near row counts differ alike.
_DRIFT = _SCALE_DRIFT**2 + _SHAPE_DRIFT**2 * _NEARNESS


class Curve:
    def __init__(self, knee: float, seconds: float) -> None:
        """At first a call takes these `seconds`, and `knee` rows double that."""
        self._seconds = seconds * (1 + _KNOTS / knee)
        self._logs = np.log(self._seconds)
        self._covariance: np.ndarray | None = None  # None until the first time.
        self.least_rows = math.inf  # That were timed. Below them the curve is a guess.
        self._outlier = 0.0  # The last time's error, if that time was left out.

    def __call__(self, rows: Any) -> Any:
        return np.interp(rows, _KNOTS, self._seconds)

    def observe(self, rows: int, seconds: float) -> bool:
        """A lone outlier is left out. Two in a row mean that the machine has changed,
        so the shape is in doubt again. Gives whether it has become slower."""
        place = np.interp(math.log2(rows), _DOUBLINGS, range(len(_KNOTS)))
        weights = np.maximum(0, 1 - abs(np.arange(len(_KNOTS)) - place))
        error = math.log(max(seconds, np.finfo(float).eps)) - weights @ self._logs
        covariance, last_outlier, self._outlier = self._covariance, self._outlier, 0.0
        is_slower = False
        if covariance is not None:
            covariance = covariance + _DRIFT
            if error**2 > _OUTLIER**2 * (weights @ covariance @ weights + _NOISE**2):
                if error * last_outlier <= 0:
                    self._outlier = error
                    return False
                covariance, error = None, min(error, math.log(_LARGEST_RISE))
                is_slower = error > 0
        if covariance is None:
            # The whole error goes to the scale, which is then known at these rows.
            self._logs += error
            # The doubt is that of a random walk in log2(rows), pinned at these rows.
            apart = _NEARNESS - (_NEARNESS @ weights)[:, None] - _NEARNESS @ weights
            apart += weights @ _NEARNESS @ weights
            self._covariance = _SHAPE_DOUBT**2 * apart + _NOISE**2
        else:
            shared = covariance @ weights
            gain = shared / (weights @ shared + _NOISE**2)
            self._logs += gain * error
            self._covariance = covariance - np.outer(gain, shared)

        self.least_rows = min(self.least_rows, rows)
        # More rows take no less time, and no more than in proportion.
        times = np.minimum.accumulate(np.exp(self._logs[::-1]))[::-1]
        self._seconds = np.minimum.accumulate(times / _KNOTS) * _KNOTS
        return is_slower
