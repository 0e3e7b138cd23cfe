"""Speeds from pass times and a pair's habits. See docs/planning.md."""

from bisect import bisect
from dataclasses import dataclass
from typing import NamedTuple

from vllm_ssd.measure.cost import Round

# Greedy best-first missed at about budget ** -this in replays of SmolLM2, from 8 to 48.
MISS_EXPONENT = 0.75


class Drafting(NamedTuple):
    """For one request, at one draft length and budget."""

    tokens: float  # A round.
    hit_rate: float
    branches: float  # Drafted, a round.
    depth: float | None = None  # A tree's, and so the passes that draft it.


class Curve:
    """Seconds for a pass of any size, through measured points and straight on."""

    def __init__(self, seconds: dict[int, float]) -> None:
        self._points = sorted(seconds.items())
        self.most_rows = self._points[-1][0]  # Past this, times are guesses.

    def __call__(self, rows: float) -> float:
        points = self._points
        if len(points) == 1 or rows <= points[0][0]:
            return points[0][1]
        after = min(bisect(points, (rows,)), len(points) - 1)
        (x0, y0), (x1, y1) = points[after - 1 : after + 1]
        return max(min(y0, y1), y0 + (y1 - y0) * (rows - x0) / (x1 - x0))


@dataclass
class Forecast:
    """Each speed is tokens a second for one request of the batch, after its first."""

    target: Curve
    draft: Curve
    # The share of its speed that the target keeps while the drafter works.
    share: float = 1.0
    replicas: int = 1  # That one drafter feeds, each with the same batch.

    def plain(self, batch: float) -> float:
        return 1 / self.target(batch)

    def stock(self, batch: float, draft_len: int, tokens: float) -> float:
        rows = batch * (draft_len + 1)
        drafting = self.draft(rows) + (draft_len - 1) * self.draft(batch)
        return tokens / (self.target(rows) + drafting)

    def ssd(self, batch: int, draft_len: int, drafting: Drafting) -> tuple[float, bool]:
        """The speed, and whether a miss then waits for its draft."""
        tokens, p, branches, depth = drafting
        rows, depth = batch * (draft_len + 1), depth or draft_len
        reading = self.replicas * batch * branches
        table = self.draft(self.replicas * rows) + depth * self.draft(reading)
        verify = self.target(rows) + table * (1 - self.share)
        if self.share:
            verify = min(verify, self.target(rows) / self.share)
        misses = batch * (1 - p) / (1 - p**batch) if p < 1 else 1.0
        # The passes that answer a miss also read the other replicas' nodes.
        others = reading - batch * branches
        answer = depth * self.draft(misses * draft_len / depth + others)
        patient = Round(p, tokens, tokens, table / verify, answer / verify)
        hasty = patient._replace(tokens_on_a_miss=1.0, fallback_time=0.0)
        # The formula ends a round at its first miss, so a table too slow to finish
        # would seem to cost nothing in a large batch.
        hasty_speed = hasty.tokens / max(1.0, hasty.table_time)
        patient_speed = min(patient.speed(batch), tokens / max(1.0, patient.table_time))
        return max(patient_speed, hasty_speed) / verify, patient_speed >= hasty_speed
