"""An exponential moving average, of numbers or of arrays.

It is the ratio of two sums that fade alike: the totals, and their counts. So seconds
over tokens is one too, with the tokens as the count.
"""

from typing import Any

import numpy as np

# The memory of an average over the whole engine, in the steps or tokens that it counts.
# Matches come in bursts, and this spans a few.
MEMORY = 96
# No weight fades below this, or dividing by it would leave only rounding errors.
TINY = float(np.finfo(np.float32).eps)


class EMA:
    def __init__(self, prior: Any, memory: float, weight: float = 1.0) -> None:
        """`prior` counts as `weight` observations. The weight of each observation falls
        to about a third over the next `memory`."""
        self.mean, self.weight, self._keep = prior, weight, 1 - 1 / memory

    def observe(self, total: Any, count: float = 1.0) -> None:
        """`total` is the sum of `count` observations."""
        self.fade(count)
        self.add(total, count)

    def fade(self, count: float = 1.0) -> None:
        """The mean stays, but the next observations will count for more."""
        self.weight = np.maximum(self.weight * self._keep**count, TINY)

    def add(self, total: Any, count: Any = 1.0) -> None:
        self.weight = self.weight + count
        error = total - self.mean * count
        self.mean = self.mean + error / self.weight
