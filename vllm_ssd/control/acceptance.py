"""How often the draft model's first choice is the target's token."""

from vllm_ssd.control.ema import EMA, MEMORY

FIRST_GUESS = 0.75  # A good pair's rate, so that a new engine begins by drafting.
_REQUEST_MEMORY = 24  # In tokens. The rate changes from one paragraph to the next.
# The engine's rate counts as this many of a request's own samples. With fewer, a run of
# bad luck rests a request that drafts well.
_PRIOR_SAMPLES = 6


class Acceptance:
    """Each request has a rate of its own, which begins as the engine's.

    A request's samples fade even while the drafter rests. So a request that was given
    up on is tried again, if others do well.
    """

    def __init__(self) -> None:
        self._engine = EMA(FIRST_GUESS, MEMORY)
        self._requests: dict[int, EMA] = {}  # By slot.

    def __getitem__(self, slot: int) -> float:
        if not (own := self._requests.get(slot)):
            return self._engine.mean
        prior = _PRIOR_SAMPLES * self._engine.mean
        return (own.mean * own.weight + prior) / (own.weight + _PRIOR_SAMPLES)

    def forget(self, slot: int) -> None:
        self._requests.pop(slot, None)

    def observe(self, slot: int, tokens: int, right: int, tried: int) -> None:
        """Of the new tokens, the draft had guessed at `tried`."""
        if slot not in self._requests:
            self._requests[slot] = EMA(0.0, _REQUEST_MEMORY, weight=0.0)
        self._requests[slot].fade(tokens)
        if tried:
            self._requests[slot].add(right, tried)
            self._engine.observe(right, tried)
