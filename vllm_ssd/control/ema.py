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

    HOPE = 0.65  # What is expected of a request once its record has faded.
    _FIRST_WEIGHT, _HOPE_WEIGHT, _KEEP = 4.0, 0.5, 0.94

    def __init__(self) -> None:
        self._right, self._judged, self._newness = 0.0, 0.0, self._FIRST_WEIGHT

    def observe(self, right: bool | None) -> None:
        """None for a token that the draft had no choice for."""
        self._right = self._KEEP * self._right + bool(right)
        self._judged = self._KEEP * self._judged + (right is not None)
        self._newness *= self._KEEP

    def mean(self, usual: float) -> float:
        """`usual` is the same share for the engine's recent requests."""
        hope = max(usual, self.HOPE) * self._HOPE_WEIGHT
        right = self._right + usual * self._newness + hope
        return right / (self._judged + self._newness + self._HOPE_WEIGHT)
