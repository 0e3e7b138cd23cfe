"""What the drafter knows of a request and of its branches."""

from dataclasses import dataclass, field

import numpy as np

from vllm_ssd.link.messages import Sampling
from vllm_ssd.link.table import Outcome


@dataclass(eq=False)
class Branch:
    """The draft that would follow one outcome."""

    request: "Request"
    outcome: Outcome
    row: int  # In the request's slot of the table.
    predicted: bool
    limit: int  # Draft tokens to make.
    # The branch's own KV starts at offset `shared_len % block_size` of these, as it
    # would in a sequence that continued the request's full blocks with them.
    blocks: list[int]
    draft: list[int] = field(default_factory=list)
    notes: list[np.ndarray] = field(default_factory=list)
    outcome_log_prob: float = 0.0
    log_prob: float = 0.0  # That the whole draft is accepted.
    cut_short: bool = False  # By the threshold.

    def text(self, window: int) -> list[int]:
        """About this many tokens of what the branch continues, and its own."""
        first = max(0, self.outcome.start - window)
        shared = self.request.tokens[first:] + (self.request.draft or [])
        return [*shared[: self.shared_len - first], self.outcome.token, *self.draft]

    @property
    def shared_len(self) -> int:
        """Positions read from the request's KV; the outcome's token is next."""
        return self.outcome.start + self.outcome.accepted

    @property
    def remaining(self) -> int:
        return self.limit - len(self.draft)

    @property
    def last_token(self) -> int:
        return self.draft[-1] if self.draft else self.outcome.token


@dataclass(eq=False)
class Request:
    slot: int
    generation: int
    tokens: list[int]  # Committed, as the worker reports them.
    sampling: Sampling
    scope: bytes = b""  # Of prefix reuse.
    # What the target is verifying: empty for filler, None while the worker waits.
    draft: list[int] | None = field(default_factory=list)
    outcome: Outcome | None = None  # The last one.
    branches: list[Branch] = field(default_factory=list)
    draft_len: int = 0  # What vLLM schedules for it now.
    needs_table: bool = True
    cut_short: bool = False  # The threshold ended `draft`.

    # Set for a round by the options that use them, and otherwise empty.
    caps: list[int] = field(default_factory=list)  # Branches at each end of `draft`.
    hints: list[int] = field(default_factory=list)  # A likely token at each, or -1.
    fan_outs: list[int] = field(default_factory=list)  # The caps of a whole draft.

    admitted: bool = False  # It has its share of the KV pool.
    followed: bool = False  # It is nearly up to date, so the worker may wait for it.
    blocks: list[int] = field(default_factory=list)
    cached: int = 0  # Leading positions of `tokens + draft` whose KV is in `blocks`.
    hashes: list[bytes] = field(default_factory=list)  # Of blocks offered for reuse.

    @property
    def backlog(self) -> int:
        """Tokens to read before the last one, whose pass is the first to draft."""
        return max(0, len(self.tokens) - 1 - self.cached)

    def draft_within(self, max_len: int) -> list[int]:
        """As much of the served draft as fits in a context of this length."""
        return (self.draft or [])[: max_len - len(self.tokens)]

    @property
    def wants_table(self) -> bool:
        """It has none, and the drafter knows all that it needs to make one."""
        noise_known = self.sampling.seed is not None or self.sampling.temperature == 0
        return (
            self.needs_table and self.draft_len > 0 and noise_known and not self.backlog
        )
