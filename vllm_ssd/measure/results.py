"""From answers to figures. See docs/bench.md."""

import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from vllm_ssd.advice import signs
from vllm_ssd.config.options import METHOD
from vllm_ssd.measure.contenders import EQUAL, HARDWARE
from vllm_ssd.measure.records import Answer, Machine

Figures = dict[str, float | None]


class Timing(NamedTuple):
    """Which of an answer's time is counted, and the figures that count it."""

    name: str
    speed: str
    flops: str


DECODING = Timing("Decoding", "decode_tokens_per_second", "flops_per_token")
WITH_PROMPT = Timing(
    "With the prompt", "tokens_per_second", "flops_per_token_with_prompt"
)


@dataclass(frozen=True)
class Turn:
    """Some prompts of one repeat. Its number gives every engine the same ones."""

    number: int
    tokens: float
    seconds: float
    decode_tokens: float
    decode_seconds: float
    # The host's `machine_speeds` around the turn.
    machine: float = 0.0
    memory: float = 0.0


@dataclass
class Run:
    """One engine on one set of prompts, at one load and temperature."""

    method: str  # The runs of a method compete for its best.
    label: str
    speculative_config: dict[str, Any] | None
    concurrency: int
    temperature: float
    device: str = ""
    devices: int = 0
    shares_gpu: bool = False
    repeats: list[Figures] = field(default_factory=list)
    error: str | None = None
    hardware: list[str] = field(default_factory=lambda: [EQUAL])
    prompts: str = ""
    prompts_digest: str = ""
    target_cores: int | None = None  # Those that a CPU target was to keep to.
    turns: list[Turn] = field(default_factory=list)  # Of all its repeats.

    def values(self, name: str) -> list[float]:
        return [value for one in self.repeats if (value := one.get(name)) is not None]

    def median(self, name: str) -> float | None:
        return statistics.median(values) if (values := self.values(name)) else None

    def speed(self, timing: Timing = WITH_PROMPT) -> float:
        return self.median(timing.speed) or 0.0

    @property
    def spread(self) -> float | None:
        speeds = self.values(WITH_PROMPT.speed)
        return divide(max(speeds) - min(speeds), self.speed()) if speeds[1:] else None

    @property
    def is_stock(self) -> bool:
        """It speculates with one of vLLM's own methods."""
        return bool(self.speculative_config) and self.method.split(" ")[0] != METHOD


class Case(NamedTuple):
    """The runs of a case can be compared with each other."""

    prompts: str
    temperature: float
    concurrency: int
    hardware: str

    @property
    def load(self) -> str:
        sampling = f"temperature {self.temperature:g}"
        return f"{self.prompts}, {sampling}, {self.concurrency} at once"


def figures(
    answers: list[Answer],
    counters: Counter,
    prompt_tokens: int,
    machine: Machine,
    plain: dict[int, list[int]] | None,
) -> Figures:
    """Decoding leaves out the prompt, and the first token that it gives."""
    tokens = sum(len(answer.tokens) for answer in answers)
    decoded = tokens - len(answers)
    gaps = [b - a for answer in answers for a, b in pairwise(answer.arrivals)]
    firsts = [answer.arrivals[0] for answer in answers]
    rows = len(gaps) + counters["verified_drafts"]
    # vLLM's drafters read the target's rows, and then one more for each draft token.
    draft_rows = rows + counters["verified_drafts"]
    if "ssd_drafter_tokens" in counters:
        draft_rows = max(0, counters["ssd_drafter_tokens"] - prompt_tokens)
    work = rows * machine.target_flops + draft_rows * machine.draft_flops
    prompt_work = prompt_tokens * (machine.target_flops + machine.draft_flops)
    same = sum(a.tokens == plain[a.prompt] for a in answers) if plain else None
    speed = tokens / counters["seconds"]
    ours = Counter({k[4:]: n for k, n in counters.items() if k.startswith("ssd_")})
    found = signs(ours)
    if counters["guessed_estimates"]:
        found["estimated_speedup"] = None
    return found | {
        "tokens": tokens,
        "tokens_per_second": speed,
        "tokens_per_second_per_device": speed / machine.devices,
        "decode_tokens_per_second": divide(
            counters["decode_tokens"], counters["decode_seconds"]
        ),
        "flops_per_token": divide(work, decoded),
        "flops_per_token_with_prompt": divide(work + prompt_work, tokens),
        "drafter_tokens_per_token": divide(draft_rows, machine.draft_flops and decoded),
        "target_cores_used": counters["target_cpu_seconds"] / counters["seconds"]
        or None,
        "ttft_ms_median": _percentile(firsts, 50),
        "ttft_ms_p99": _percentile(firsts, 99),
        "itl_ms_median": _percentile(gaps, 50),
        "itl_ms_p99": _percentile(gaps, 99),
        "ms_per_token": divide(1000 * sum(gaps), decoded),
        "tokens_per_round": divide(decoded, len(gaps)),
        "answers": len(answers),
        "same_as_plain": same,
        "drafter_down": counters["ssd_misses_drafter_down"],
        "interpreted_kernels": counters["interpreted"],
    }


def cases(runs: list[Run]) -> list[tuple[Case, list[Run]]]:
    """The measured runs by case, with the sets of prompts in the order given."""
    by_prompts: dict[str, dict[Case, list[Run]]] = defaultdict(dict)
    names: dict[str, str] = {}  # A file may have been renamed between two runs.
    measured = list(filter(Run.speed, runs))
    # A baseline that counts in both settings is shown only where something else ran.
    used = {run.hardware[0] for run in measured if len(run.hardware) == 1} or {EQUAL}
    for run in measured:
        name = names.setdefault(run.prompts_digest or run.prompts, run.prompts)
        for hardware in used & HARDWARE.keys() & set(run.hardware):
            case = Case(name, run.temperature, run.concurrency, hardware)
            by_prompts[run.prompts_digest or name].setdefault(case, []).append(run)
    return [
        (case, found[case]) for found in by_prompts.values() for case in sorted(found)
    ]


def best_of_each_method(runs: list[Run]) -> list[Run]:
    """Among the runs of one case, by the speed of decoding where that is known."""
    timing = main_timing(runs)
    ranked = sorted(runs, key=lambda run: run.speed(timing))
    best = {run.method: run for run in ranked}
    return [run for run in runs if best[run.method] is run]


def main_timing(runs: list[Run]) -> Timing:
    return DECODING if all(run.speed(DECODING) for run in runs) else WITH_PROMPT


def divide(a: float | None, b: float | None) -> float | None:
    return a / b if a is not None and b else None


def _percentile(seconds: list[float], rank: int) -> float | None:
    return 1000 * float(np.percentile(seconds, rank)) if seconds else None
