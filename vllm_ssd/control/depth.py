"""How deep a head drafts, where each further token costs it a pass."""

import numpy as np


class DepthChooser:
    """A pass is made if the tokens that it adds a second beat the batch's rate."""

    def __init__(self, most: int) -> None:
        self.depth = self._most = most
        self._begin()

    def observe(
        self, accepted: np.ndarray, width: int, verifying: float, drafting: float
    ) -> None:
        """A step: each request's accepted tokens, the next width, and its seconds."""
        np.add.at(self._endings, accepted.clip(max=self.depth + 2), 1)
        self._tokens += int(accepted.sum()) + len(accepted)
        self._seconds += verifying + drafting
        # The rest of drafting, such as matching and merging, costs about one pass.
        self._pass_seconds += drafting / (min(width, self.depth) + 1)

    def choose(self) -> int:
        """From the steps since the last call. It may go one deeper than they did."""
        if drafts := self._endings.sum():
            price = self._tokens * self._pass_seconds / self._seconds
            # Only a match runs past the head. About as many paths of a match end at
            # each depth as just past it, and those owe the head nothing.
            own = self._endings[1 : self.depth + 1] - self._endings[self.depth + 1]
            gains = own[::-1].cumsum()[::-1].clip(min=0)  # Tokens, by depth from 1.
            deeper = gains[-1] * (gains[-1] / drafts) ** (1 / self.depth)
            paying = np.append(gains, deeper)[1:] >= price
            self.depth = min(self._most, 1 + int(paying.cumprod().sum()))
        self._begin()
        return self.depth

    def _begin(self) -> None:
        # How many drafts had each number of tokens accepted. The last is for any more.
        self._endings = np.zeros(self.depth + 3)
        self._tokens, self._seconds, self._pass_seconds = 0, 0.0, 0.0
