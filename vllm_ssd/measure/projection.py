"""Compares the methods' projected speeds at a load. See docs/planning.md."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple, Protocol

from vllm_ssd.config.options import METHOD
from vllm_ssd.measure.costs import Costs


class Speed(NamedTuple):
    """Of `ssd` with one config."""

    each: float  # Tokens a second, for one request of the batch.
    tokens: float  # A round.
    hit_rate: float
    waits: bool  # The target waits for the drafter after a miss.
    rows: float  # Of a pass, on average.


class Projector(Protocol):
    """A budget of None is "auto"."""

    costs: Costs

    def ssd(self, load: int, k: int, budget: int | None, replicas: int) -> Speed: ...

    def stock(self, load: float, k: int) -> dict[str, float]:
        """By method, the tokens a second for one request of the batch."""


class Choice(NamedTuple):
    speed: Speed
    k: int
    budget: int | None


@dataclass
class Projection:
    projector: Projector
    stock_lengths: Sequence[int]
    lengths: Sequence[int]
    budgets: Sequence[int | None]
    has_spare_gpu: bool  # The drafter has it, and another replica could.

    def best(self, load: int, replicas: int = 1) -> Choice:
        choices = [
            Choice(self.projector.ssd(load, k, budget, replicas), k, budget)
            for k, budget in product(self.lengths, self.budgets)
        ]
        # A fixed budget does not follow the load, so it has to win by a margin.
        return max(
            choices, key=lambda one: one.speed.each * (0.98 if one.budget else 1)
        )

    def at(self, load: int, baseline: float | None) -> dict[str, Any]:
        costs, best = self.projector.costs, self.best(load)
        stock, method, k = self._stock(load)
        speeds = {
            "plain": 1 / costs.step(load),
            "stock": stock,
            METHOD: best.speed.each,
        }
        if self.has_spare_gpu:
            # As part of another replica, the GPU takes its share of the requests.
            batch = max(1.0, load * costs.gpus / (costs.gpus + 1))
            speeds["replica"] = self._without_ssd(batch)
        totals = {name: load * speed for name, speed in speeds.items()}
        if baseline:
            totals["baseline"] = baseline
        is_timed = load <= min(costs.step.most_rows, costs.draft_pass.most_rows)
        return {
            "concurrency": load,
            "tokens_per_second": totals,
            "num_speculative_tokens": best.k,
            "budget": best.budget or "auto",
            "a_miss_waits": best.speed.waits,
            "fastest": max(totals, key=totals.__getitem__) if is_timed else None,
            "stock": {"method": method, "num_speculative_tokens": k},
        }

    def fleet(self, load: int, replicas: int) -> dict[str, Any]:
        """The replicas with one drafter, against stock on as many devices in all."""
        costs, speed = self.projector.costs, self.best(load, replicas).speed
        each = costs.gpus or 1
        return {
            "replicas": replicas,
            "concurrency": load,
            "tokens_per_second": load * speed.each,
            "of_a_drafter_each": speed.each / self.best(load).speed.each,
            "per_device": replicas * load * speed.each / (replicas * each + 1),
            "stock_per_device": load * self._without_ssd(load) / each,
            "is_timed": speed.rows <= costs.draft_pass.most_rows,
        }

    def _stock(self, load: float) -> tuple[float, str, int]:
        return max(
            (speed, method, k)
            for k in self.stock_lengths
            for method, speed in self.projector.stock(load, k).items()
        )

    def _without_ssd(self, load: float) -> float:
        return max(1 / self.projector.costs.step(load), self._stock(load)[0])
