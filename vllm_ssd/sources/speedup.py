"""The estimated speed-up over plain decoding. See docs/metrics.md."""

from typing import TYPE_CHECKING, NamedTuple

from vllm_ssd.control.curve import Curve
from vllm_ssd.control.ema import EMA
from vllm_ssd.link.counters import Counters

if TYPE_CHECKING:
    from vllm_ssd.compat.runner import InputBatch

_MEMORY = 200  # In steps.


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
    def __init__(self, step_seconds: Curve, counters: Counters) -> None:
        self._step_seconds, self._counters = step_seconds, counters
        self._plain, self._spent = EMA(0.0, _MEMORY), EMA(0.0, _MEMORY)

    @property
    def estimate(self) -> float | None:
        spent = self._spent.mean
        return float(self._plain.mean / spent) if spent else None

    def observe(self, plain: float, spent: float) -> None:
        """The seconds that plain decoding would have taken, and those that we took."""
        self._plain.observe(plain)
        self._spent.observe(spent)

    def count_step(
        self, size: StepSize, accepted: int, verifying: float, drafting: float
    ) -> None:
        step, counters = self._step_seconds, self._counters
        # Plain decoding would have spent as long on the prompts.
        prompts = step(size.rows + size.prompt_rows) - step(size.rows)
        plain = float(step(size.decoding) * (1 + accepted / size.decoding) + prompts)
        self.observe(plain, verifying + drafting)
        if not size.prompt_rows:
            counters.steps += 1
            counters.verify_seconds += float(verifying)
            counters.step_seconds += float(verifying + drafting)
            counters.plain_seconds += plain
