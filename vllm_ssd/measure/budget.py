"""How many outcomes `plan` takes a request to have drafts for, at `budget: "auto"`."""

import math
from typing import NamedTuple

MAX_AUTO_BUDGET = 32
# Branches in one pass, shared by the batch. A GPU's pass takes about as long for all
# of them as for one. A CPU's grows with each, so there a branch must also be likely
# enough to repay its cost: about a hundredth of a miss's.
_GPU_BRANCHES, _CPU_BRANCHES = 256, 8
_CPU_MIN_PROBABILITY = 0.01
_GPU_BUDGETS = (MAX_AUTO_BUDGET, 8, 2)


class Budget(NamedTuple):
    branches: int
    min_log_prob: float = -math.inf  # Of an outcome that gets one.


def auto_budget(requests: int, on_cpu: bool) -> Budget:
    if on_cpu:
        return Budget(max(1, _CPU_BRANCHES // requests), math.log(_CPU_MIN_PROBABILITY))
    fitting = (n for n in _GPU_BUDGETS if n * requests <= _GPU_BRANCHES)
    return Budget(next(fitting, 1))
