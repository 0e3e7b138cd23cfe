"""How often the draft model's first choice is the target's token."""

from vllm_ssd.control.ema import EMA

FIRST_GUESS = 0.75  # A good pair's rate, so that a new engine begins by drafting.
# Both are in tokens. A request's rate changes from one paragraph to the next, and the
# engine's with its traffic.
_REQUEST_MEMORY, _ENGINE_MEMORY = 24, 128


class Acceptance:
    """Each request has a rate of its own, and the engine's counts as one more sample.

    A request's samples fade even while the drafter rests. So a request that was given
    up on is tried again, if others do well.
    """

    def __init__(self) -> None:
        self._engine = EMA(FIRST_GUESS, _ENGINE_MEMORY)
        self._requests: dict[int, EMA] = {}  # By slot.

    def __getitem__(self, slot: int) -> float:
        if not (own := self._requests.get(slot)):
            return self._engine.mean
        return (own.mean * own.weight + self._engine.mean) / (own.weight + 1)

    def forget(self, slot: int) -> None:
        self._requests.pop(slot, None)

    def observe(self, slot: int, tokens: int, chosen: list[bool]) -> None:
        """`chosen` covers those of the new tokens that the draft had guessed at."""
        if slot not in self._requests:
            self._requests[slot] = EMA(0.0, _REQUEST_MEMORY, weight=0.0)
        self._requests[slot].fade(tokens)
        if chosen:
            self._requests[slot].add(sum(chosen), len(chosen))
            self._engine.observe(sum(chosen), len(chosen))
