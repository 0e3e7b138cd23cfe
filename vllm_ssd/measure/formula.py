"""The SSD paper's formula, for chains and a table of outcomes. See docs/planning.md."""

from dataclasses import dataclass
from typing import NamedTuple

from vllm_ssd.measure.costs import Costs
from vllm_ssd.measure.projection import Speed

GIVEN_BUDGET = 16  # The one at which the given hit rate holds.
# Greedy best-first missed at about budget ** -this in replays of SmolLM2, from 8 to 48.
_MISS_EXPONENT = 0.75
# Outcomes in one pass, shared by the batch. A GPU's pass takes about as long for all of
# them as for one, while a CPU's grows with each.
_GPU_OUTCOMES, _CPU_OUTCOMES = 256, 8
_GPU_BUDGETS = (32, 8, 2)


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


@dataclass
class Formula:
    """The drafter has hardware of its own."""

    costs: Costs
    acceptance: float
    hit_rate: float

    def stock(self, load: float, k: int) -> dict[str, float]:
        tokens = tokens_a_round(self.acceptance, k)
        return {"draft_model": tokens / self.costs.stock_round(load, k)}

    def ssd(self, load: int, k: int, budget: int | None, replicas: int) -> Speed:
        budget, draft = budget or self._auto_budget(load), self.costs.our_pass
        p = max(
            0.0, 1 - (1 - self.hit_rate) * (budget / GIVEN_BUDGET) ** -_MISS_EXPONENT
        )
        tokens, rows = tokens_a_round(self.acceptance, k), load * (k + 1)
        reading, verify = replicas * load * budget, self.costs.step(rows)
        table = draft(replicas * rows) + k * draft(reading)
        misses = load * (1 - p) / (1 - p**load) if p < 1 else 1.0
        # The passes that answer a miss also read the other replicas' nodes.
        answer = k * draft(misses + reading - load * budget)
        patient = Round(p, tokens, tokens, table / verify, answer / verify)
        hasty = patient._replace(tokens_on_a_miss=1.0, fallback_time=0.0)
        # The formula ends a round at its first miss, so a table too slow to finish
        # would seem to cost nothing in a large batch.
        slowest = max(1.0, patient.table_time)
        waiting = min(patient.speed(load), tokens / slowest)
        going_on = hasty.tokens / slowest
        speed = max(waiting, going_on) / verify
        return Speed(speed, tokens, p, waiting >= going_on, reading)

    def _auto_budget(self, load: int) -> int:
        if not self.costs.gpus:
            return max(1, _CPU_OUTCOMES // load)
        return next((n for n in _GPU_BUDGETS if n * load <= _GPU_OUTCOMES), 1)
