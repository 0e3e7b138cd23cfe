"""What the worker knows of one request, and how much of it the drafter knows."""

from dataclasses import dataclass, field

import numpy as np

from vllm_ssd.link.messages import Constraints, Sampling, Scope
from vllm_ssd.tree.copy import TreeCopy
from vllm_ssd.tree.drafts import ROW
from vllm_ssd.tree.priorities import Aim


@dataclass(eq=False)
class Request:
    tokens: list[int]
    sampling: Sampling
    scope: Scope = field(default_factory=Scope)
    started: bool = False  # Its first token is out, perhaps before a preemption.
    branches: bool = False  # The target can verify a tree for it, and not just a chain.
    constraints: Constraints | None = None
    cap: int = 2**31 - 1  # The most draft tokens that it wants in a step.
    end: int = 2**31 - 1  # Its length at `max_tokens`, or 0 if no draft can help it.
    # The rows being verified, without the root.
    draft: np.ndarray = field(default_factory=lambda: np.zeros(0, ROW))
    tree: TreeCopy = field(default_factory=lambda: TreeCopy(0))
    aim: Aim = field(default_factory=Aim)  # What the drafter should read for it.
    number: int = -1  # The drafter's name for it, or -1 if it has none.
    backlog: int = 0  # Committed tokens that the drafter has to read, unless few.
    is_behind: bool = False  # The drafter has no room for it, or is catching up.
    sent: int = 0  # Tokens that the drafter has been told.
    added_at: int = 0  # The count of messages, with the one that added it.
    arrival: tuple[int, int] = (0, 0)  # The engine's steps by then, and its own tokens.
    last_round: int = 0  # The last that it was in, or 0 before its first.

    @property
    def room(self) -> int:
        """The most tokens of its next draft. The target adds one of its own."""
        return max(0, min(self.cap, self.end - len(self.tokens) - 1))
