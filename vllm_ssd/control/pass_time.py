"""How long a draft pass takes, if the worker waits for it.

A pass that is thought too slow is not made, and so is not timed again. One bad moment
could then end drafting, so every doubt here is settled in the drafter's favour.
"""

import math

from vllm_ssd.control.curve import Curve
from vllm_ssd.tree.terms import Timing

_MOST_SURPRISE = 1.5  # One pass counts as at most this many times its expected time.
# After this many steps with no pass, a pass is thought quicker with each further step.
_QUIET_STEPS, _QUICKER = 16, 0.9


class PassTime:
    def __init__(self, knee: float, share: float, target: Curve) -> None:
        """`share` is the drafter's part of any hardware that it shares."""
        # A pass that the target waits for has its cores too. Its speed is first taken
        # to grow with the square root of their number.
        self._curve, self._target = Curve(knee, -math.log(share or 1) / 2), target
        self.is_timed, self._quiet, self._recovery = False, 0, 1.0
        self._slowest_step = 0.0  # The target's, since the last pass.

    def __call__(self, rows: int) -> float:
        """Until a pass has been timed, one is taken to be cheap enough to wait for."""
        if not self.is_timed:
            return float(self._target(1) / 100)
        return float(self._curve(rows) * self._recovery)

    @property
    def slowdown(self) -> float:
        """How many times as long a pass takes if the target works meanwhile."""
        return math.exp(self._curve.drag)

    @property
    def rest_discount(self) -> float:
        """A factor that falls in a long rest, until the drafter is left to catch up."""
        return _QUICKER ** min(max(0, self._quiet - _QUIET_STEPS), 1000)

    def observe(self, timing: Timing) -> None:
        rows, seconds, awaited = timing
        # Slowness that has outlasted a long rest is no accident.
        if self.is_timed and self._quiet <= _QUIET_STEPS:
            expected = self._curve(rows) * (1 if awaited else self.slowdown)
            seconds = min(seconds, _MOST_SURPRISE * expected)
        self._curve.observe(rows, seconds, busy=not awaited)
        self.is_timed, self._quiet, self._recovery = True, 0, 1.0
        self._slowest_step = float(self._target(1))

    def age(self) -> None:
        """Call it once in each step. A machine that has recovered for the target is
        taken to have recovered for the drafter."""
        self._quiet += 1
        step = float(self._target(1))
        self._slowest_step = max(self._slowest_step, step)
        self._recovery = step / self._slowest_step
