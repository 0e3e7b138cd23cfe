"""Means that follow what has been seen of late."""


class Rate:
    def __init__(self, prior: float, memory: float, weight: float = 1.0) -> None:
        """`prior` counts as `weight` observations. Each fades over `memory` more."""
        self._total, self.weight, self._keep = prior * weight, weight, 1 - 1 / memory

    def observe(self, total: float, weight: float = 1.0) -> None:
        """`total` is the sum of `weight` observations."""
        kept = self._keep**weight
        self._total = kept * self._total + total
        self.weight = kept * self.weight + weight

    @property
    def mean(self) -> float:
        return self._total / self.weight


class Trust:
    """How often the draft's choice is the target's, for one request.

    The record fades with every token, judged or not. So a request that was given up
    on is tried again.
    """

    _HOPE, _HOPE_WEIGHT, _KEEP = 0.65, 0.5, 0.94

    def __init__(self) -> None:
        self._judged = 4.0
        self._right = self._HOPE * self._judged

    def observe(self, right: bool | None) -> None:
        """None for a token that the draft had no choice for."""
        self._right = self._KEEP * self._right + bool(right)
        self._judged = self._KEEP * self._judged + (right is not None)

    @property
    def mean(self) -> float:
        right = self._right + self._HOPE * self._HOPE_WEIGHT
        return right / (self._judged + self._HOPE_WEIGHT)
