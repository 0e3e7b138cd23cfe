"""When to try a setting that is not in use, since nothing else would measure it."""

# In steps. Unless probes are expensive, a change is found within the longest.
_FIRST_INTERVAL, _LONGEST_INTERVAL = 16, 256
# Each way. Of four steps at width 0 two can be timed, and the curve needs two.
_STEPS = 4
_TIME_SHARE = 0.02  # The most that probes may lose.


class Probe:
    """A probe is a few steps that are narrower than the rule would choose, and then a
    few that are wider. All times here are counts of steps."""

    def __init__(self, now: int) -> None:
        self._ended, self._interval = now, _FIRST_INTERVAL
        self._steps_left, self._lost = 0, 0.0

    @property
    def direction(self) -> int:
        """1 for wider, -1 for narrower, and 0 between probes."""
        if not self._steps_left:
            return 0
        return -1 if self._steps_left > _STEPS else 1

    def hasten(self) -> None:
        """The intervals begin again from the first."""
        self._interval = _FIRST_INTERVAL

    def begin_afresh(self, now: int) -> None:
        """The machine has slowed. That often passes, and only a probe would then time
        what has come to look too slow. One that is under way is still to be repaid."""
        if not self._steps_left:
            self._ended, self._interval, self._lost = now, _FIRST_INTERVAL, 0.0

    def charge(self, lost: float) -> None:
        self._lost += lost

    def advance(self, now: int, is_catching_up: bool) -> None:
        """Wider steps show nothing while the drafter catches up, so they go on for as
        long as that is affordable."""
        repaid_after = self._lost / _TIME_SHARE
        if not self._steps_left:
            if now - self._ended >= max(self._interval, repaid_after):
                self._steps_left, self._lost = 2 * _STEPS, 0.0
                self._interval = min(2 * self._interval, _LONGEST_INTERVAL)
            return
        self._ended = now
        if repaid_after > _LONGEST_INTERVAL:
            self._steps_left = 0
        elif not (is_catching_up and self.direction > 0):
            self._steps_left -= 1
