"""The totals behind `vllm_ssd.stats`. See docs/metrics.md."""

from dataclasses import asdict, dataclass

MISS_CAUSES = ("not_predicted", "not_followed", "drafter_down")


@dataclass
class Counters:
    lookups: int = 0
    hits: int = 0
    late: int = 0
    misses_not_predicted: int = 0
    misses_not_followed: int = 0
    misses_drafter_down: int = 0
    timeouts: int = 0
    wait_seconds: float = 0.0
    drafts: int = 0
    drafted_tokens: int = 0
    side_tokens: int = 0
    accepted_tokens: int = 0
    drafter_rounds: int = 0
    drafter_round_seconds: float = 0.0
    drafter_tokens: int = 0
    drafter_passes: int = 0
    # These count only steps with no prompt in them.
    steps: int = 0
    resting_steps: int = 0
    verify_seconds: float = 0.0
    step_seconds: float = 0.0
    plain_seconds: float = 0.0

    def reset(self) -> None:
        vars(self).update(asdict(Counters()))
