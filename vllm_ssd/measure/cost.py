"""What a round is worth, and how long it takes. See docs/planning.md."""

from typing import NamedTuple


def tokens_a_round(acceptance: float, draft_len: int) -> float:
    """If each draft token is accepted at this rate, with the target's own token."""
    return sum(acceptance**k for k in range(draft_len + 1))


class Round(NamedTuple):
    """Times are in verification passes, and tokens are for one request."""

    hit_rate: float
    tokens_on_a_hit: float
    tokens_on_a_miss: float
    table_time: float
    fallback_time: float

    @property
    def tokens(self) -> float:
        p = self.hit_rate
        return p * self.tokens_on_a_hit + (1 - p) * self.tokens_on_a_miss

    def speed(self, batch: int = 1) -> float:
        """Tokens a verification pass. One miss holds up the whole batch."""
        all_hit = self.hit_rate**batch
        on_hits, on_a_miss = max(1.0, self.table_time), 1 + self.fallback_time
        return self.tokens / (all_hit * on_hits + (1 - all_hit) * on_a_miss)
