"""The estimated speed-up over plain decoding. See docs/metrics.md."""

from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

from vllm_ssd.control.curve import Curve
from vllm_ssd.control.ema import EMA
from vllm_ssd.link.counters import Counters

if TYPE_CHECKING:
    from vllm_ssd.compat.runner import InputBatch

_MEMORY = 200  # In steps.
# The steps to wait for a narrow one to come by itself, and the most to ask for then.
_WAIT_STEPS, _PLAIN_STEPS = 8, 8


class StepSize(NamedTuple):
    decoding: int  # Requests that were past their prompts.
    rows: int  # Theirs, with drafts and filler.
    prompt_rows: int = 0
    ended_prompts: int = 0  # Requests that got their first token, and will go on.

    @classmethod
    def of(cls, batch: "InputBatch") -> "StepSize":
        if not batch.has_prefill:
            return cls(batch.num_reqs, batch.num_tokens)
        is_decoding = batch.num_computed_prefill_tokens_np >= batch.prefill_len_np
        rows = int(batch.num_scheduled_tokens[is_decoding].sum())
        return cls(int(is_decoding.sum()), rows, batch.num_tokens - rows)


class Speedup:
    """A plain step's time is the measured step's, scaled by the curve's shape. So the
    machine's drift cancels, and a step with no draft rows counts as it was."""

    def __init__(self, step_seconds: Curve, counters: Counters) -> None:
        self._step_seconds, self._counters = step_seconds, counters
        self._plain, self._spent = EMA(0.0, _MEMORY), EMA(0.0, _MEMORY)
        # For each power of two of the batch size, the steps that had no plain step to
        # be compared with.
        self._guessed = Counter[int]()
        self._unknown: int | None = None  # That power, if the last step was such a one.
        self._had_prompts = False  # In the last step.

    @property
    def estimate(self) -> float | None:
        spent = self._spent.mean
        is_known = spent and self._unknown is None
        return float(self._plain.mean / spent) if is_known else None

    def asks_for_a_plain_step(self) -> bool:
        """While wide drafts pay, the rule never times one. So a few are asked for, for
        each size of batch. Call this once in each step."""
        # Beside a prompt, a step would have too many rows to stand for a plain one.
        if self._unknown is None or self._had_prompts:
            return False
        guessed = self._guessed[self._unknown]
        self._guessed[self._unknown] += 1
        if guessed < _WAIT_STEPS:
            return False
        # A batch may end before its plain step comes, so each doubling asks again.
        return guessed - 2 ** (guessed.bit_length() - 1) < _PLAIN_STEPS

    def observe(self, plain: float, spent: float) -> None:
        """The seconds that plain decoding would have taken, and those that we took."""
        self._plain.observe(plain)
        self._spent.observe(spent)

    def count_step(
        self,
        size: StepSize,
        accepted: int,
        verifying: float,
        drafting: float,
        lost: float = 0.0,  # Of `verifying`, what the drafter took.
    ) -> None:
        step, counters = self._step_seconds, self._counters
        # Plain decoding would have spent as long on the prompts.
        whole = step(size.rows + size.prompt_rows)
        plain = step(size.decoding) * (1 + accepted / size.decoding)
        plain = float((plain + whole - step(size.rows)) * (verifying - lost) / whole)
        is_known = size.rows == size.decoding or step.least_rows <= 2 * size.decoding
        self._unknown = None if is_known else size.decoding.bit_length()
        self._had_prompts = size.prompt_rows > 0
        if is_known:
            self.observe(plain, verifying + drafting)
        if not size.prompt_rows:
            counters.steps += 1
            counters.verify_seconds += float(verifying)
            counters.step_seconds += float(verifying + drafting)
            counters.plain_seconds += plain
