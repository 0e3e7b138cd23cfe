"""The messages on the channel. Drafts travel in the table instead.

A request is named by its `slot`, vLLM's fixed row for it, and its `generation`, which
is new each time a slot is filled.
"""

from typing import Any

from msgspec import Struct

# The most passes of prefill that the drafter lets the worker wait for.
CATCH_UP_PASSES = 4


class Message(Struct, tag=True):
    pass


# From the worker.


class Load(Message):
    """The first message: everything that the drafter is to know of the engine."""

    engine_args: dict[str, Any]  # For vLLM's EngineArgs.
    options: dict[str, Any]
    num_slots: int
    draft_len: int  # K
    max_budget: int
    max_kv_bytes: int | None  # None on a GPU of its own, which it may fill.
    vocab_size: int  # The target's.
    use_fp64_gumbel: bool
    reuse_prefixes: bool
    note_words: int = 0  # Of each draft token's note that the worker wants.

    @property
    def table_shape(self) -> tuple[int, int, int, int]:
        return self.num_slots, self.max_budget, self.draft_len, self.note_words


class Sampling(Struct, frozen=True):
    temperature: float = 0.0
    seed: int | None = None  # vLLM draws one only after it has added the request.
    top_k: int = 0  # 0 is no limit.
    top_p: float = 1.0
    min_p: float = 0.0

    @property
    def truncates(self) -> bool:
        return bool(self.temperature and (self.top_k or self.top_p < 1 or self.min_p))


class Add(Message):
    slot: int
    generation: int
    tokens: list[int]
    sampling: Sampling
    scope: bytes = b""  # Requests share cached prefixes only if this is the same.


class Remove(Message):
    slot: int


class Progress(Struct, frozen=True):
    """One request after a verification."""

    slot: int
    tokens: list[int]  # Newly committed.
    seed: int
    # What the target verifies next: empty for filler, None while the worker waits.
    draft: list[int] | None


class Step(Message):
    number: int
    requests: list[Progress]
    draft_len: int  # What vLLM now schedules: from 0 to K.


# From the drafter.


class Ready(Message):
    memory: str  # For the log.
    slowest_pass: float  # Seconds; the deadlines are multiples of it.


class Failed(Message):
    error: str


class Answered(Message):
    """The table has all that it will get for those who wait in this step."""

    step: int


class Report(Message):
    """Totals since this drafter started, and the share of its KV pool in use."""

    rounds: int = 0
    round_seconds: float = 0.0
    tokens: int = 0  # Through the draft model, wasted branches included.
    kv_usage: float = 0.0
    slowest_pass: float = 0.0  # Seconds, of late.


ToDrafter = Load | Add | Remove | Step
ToWorker = Ready | Failed | Answered | Report
