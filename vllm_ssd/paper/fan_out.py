"""The paper's fan-outs, which give each position of a draft a share of the budget."""

import heapq
import math

from vllm_ssd.control.ema import EMA


def geometric_shares(draft_len: int, acceptance: float, exponent: float) -> list[float]:
    """Saguaro's optimum, if a fan-out of F misses at a rate of F ** -exponent."""
    ends = [acceptance**k * (1 - acceptance) for k in range(draft_len)]
    return [end ** (1 / (1 + exponent)) for end in (*ends, acceptance**draft_len)]


def apportion(budget: int, shares: list[float]) -> list[int]:
    """Whole numbers in these proportions, by Webster's method."""
    claims = [(s / (n + 0.5), -k) for k, s in enumerate(shares) for n in range(budget)]
    winners = [-k for _, k in heapq.nlargest(budget, claims)]
    return [winners.count(k) for k in range(len(shares))]


class Shares:
    """Geometric or uniform fan-out, with the two rates that the first needs."""

    def __init__(self, uniform: bool) -> None:
        self._uniform = uniform
        self.acceptance = EMA(0.75, memory=500, weight=20)
        self.exponent = EMA(0.6, memory=100, weight=10)

    def split(self, budget: int, draft_len: int) -> list[int]:
        """Outcomes for each of the `draft_len + 1` places where a draft can end."""
        if self._uniform:
            return apportion(budget, [1.0] * (draft_len + 1))
        acceptance = min(max(self.acceptance.mean, 0.01), 0.99)
        shares = geometric_shares(draft_len, acceptance, self.exponent.mean)
        return apportion(budget, shares)

    def observe(
        self, drafted: int, accepted: int, guesses: list[int], token: int
    ) -> None:
        """An outcome, and the tokens that were read at its position, best first."""
        self.acceptance.observe(min(accepted, drafted), min(accepted + 1, drafted))
        # The likeliest exponent of a power law, from ranks seen only up to the fan-out.
        if token in guesses[1:]:
            rank = guesses.index(token)
            self.exponent.observe(1, math.log(rank * (rank + 1)) / 2)
        elif len(guesses) > 1 and token != guesses[0]:
            self.exponent.observe(0, math.log(len(guesses)))
