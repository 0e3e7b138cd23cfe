"""What a machine's passes cost, as `plan` and the replay take them."""

from bisect import bisect
from typing import NamedTuple

from vllm_ssd.measure.contenders import EQUAL, OWN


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


def milliseconds(points: dict[int, float]) -> Curve:
    return Curve({rows: ms / 1000 for rows, ms in points.items()})


# From `benchmarks/host_work`: the worker's time in a step that drafts, by requests, and
# the drafter's in a pass, by rows.
GPU_LOOK_UP = milliseconds({1: 0.38, 8: 0.56, 32: 1.12})
DRAFTER_HOST = milliseconds({32: 0.37, 1024: 4.15})
CPU_LOOK_UP = milliseconds({1: 3, 16: 6})  # The model has just emptied the caches.


class Costs(NamedTuple):
    """In one hardware setting. The curves are by rows."""

    step: Curve  # The target's.
    draft_pass: Curve  # The draft model's, on the drafter's own part of the machine.
    stock_pass: Curve  # The same, as vLLM's `draft_model` runs it.
    gpus: int  # The target's, or 0 on a CPU.
    share: float = 0.0  # Of the target's speed, what a pass beside it takes.
    drafter_host: Curve = DRAFTER_HOST  # Only our drafter has this cost.

    def our_pass(self, rows: float) -> float:
        return self.draft_pass(rows) + self.drafter_host(rows)

    def stock_round(self, batch: float, draft_len: int) -> float:
        """Its first pass reads the target's rows, and each later one a token."""
        rows = batch * (draft_len + 1)
        drafting = self.stock_pass(rows) + (draft_len - 1) * self.stock_pass(batch)
        return self.step(rows) + drafting


def on_gpus(own: Costs) -> dict[str, Costs]:
    """On equal hardware, the drafter and the target take turns on one GPU."""
    return {OWN: own, EQUAL: own._replace(share=1.0)}
