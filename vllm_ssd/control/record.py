"""How often the draft's choice is the target's, over all of an engine's requests."""

from vllm_ssd.control.ema import Rate, Trust

_MEMORY = 500  # In tokens.
_LUCK = 3  # A draft that has been right no more often than this is thought useless.
# The tokens on which it is judged before its first rest, and before each later one.
_FIRST_TRIAL, _TRIAL = 32, 8
_FIRST_REST, _LONGEST_REST = 256, 4096  # In tokens.


class Record:
    """Each request is normally given a trial, for which the drafter must read all of
    its text. A useless draft is tried less and less often instead."""

    def __init__(self) -> None:
        self._recent, self._right = Rate(Trust.HOPE, _MEMORY, 10), 0
        self._trial, self._rest, self._next_rest = _FIRST_TRIAL, 0, _FIRST_REST

    def observe(self, right: bool | None) -> None:
        """None for a token that the draft had no choice for."""
        if right is not None:
            self._recent.observe(right)
            self._right += right
        if self._rest:
            self._rest -= 1
        elif right is not None and self._right <= _LUCK:
            self._trial -= 1
            if not self._trial:
                self._trial, self._rest = _TRIAL, self._next_rest
                self._next_rest = min(2 * self._rest, _LONGEST_REST)

    @property
    def mean(self) -> float:
        return self._recent.mean

    @property
    def is_resting(self) -> bool:
        return self._rest > 0
