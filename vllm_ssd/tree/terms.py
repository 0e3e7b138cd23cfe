"""What the worker's rule and the drafter's trees agree on."""

import math
from typing import NamedTuple

CHILDREN = 8  # That a read node lists.
WAITING = -1  # In place of the tokens served, while the worker waits for more.


class Timing(NamedTuple):
    """One pass, as the drafter timed it."""

    rows: int
    seconds: float
    awaited: bool


class Terms(NamedTuple):
    """What a pass costs, as the rule has measured it."""

    rate: float = 0.0  # Tokens that the target forgoes for each second of a pass.
    pass_seconds: float = 1.0
    row_seconds: float = 0.0
    overlap: bool = True  # Whether the drafter may make passes that nobody waits for.
    wait_price: float = math.inf  # Tokens that a request forgoes to wait for a pass.
